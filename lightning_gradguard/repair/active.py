"""The repairs that are in force, and the mode that each calls for at a point of the run."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from lightning_gradguard.findings import Finding
from lightning_gradguard.nn import Discretizer
from lightning_gradguard.repair.patcher import SAFE_BACKWARD, SOFT, STRAIGHT_THROUGH, Patcher


@dataclass
class Repair:
    """One change to the model, in plain data that a checkpoint can hold."""

    #: `"straight_through"`, `"warmup"` or `"safe_backward"`.
    action: str
    parameters: list[str]
    layers: list[str]
    sites: list[str]
    #: `file.py:line`, for messages.
    where: str
    #: The end of a warmup that is still running.
    until_epoch: int | None = None
    until_step: int | None = None
    #: Whether a replay or a real step has shown that it works.
    verified: bool = False
    #: The real steps in which it has failed to show that.
    failed_checks: int = 0
    #: Whether `on_partial` asked for it, rather than `on_dead`.
    is_partial: bool = False

    def treats(self, finding: Finding) -> bool:
        return finding.action == self.action and not set(self.parameters).isdisjoint(finding.parameters)

    @property
    def treatment(self) -> str:
        if self.action == SAFE_BACKWARD:
            return SAFE_BACKWARD
        return STRAIGHT_THROUGH if self.until_epoch is None and self.until_step is None else SOFT


def applied(repairs: list[Repair], patcher: Patcher) -> Patcher:
    """Set the patcher's sites and its model's layers."""
    patcher.treat((site, repair.treatment) for repair in repairs for site in repair.sites)
    for repair in repairs:
        set_modes(patcher.locator.modules, repair.layers, repair.treatment)
    return patcher


def set_modes(modules: Mapping[str, nn.Module], names: list[str], mode: str) -> None:
    for layer in map(modules.get, names):
        if isinstance(layer, Discretizer) and layer.mode != mode:
            layer.mode = mode
