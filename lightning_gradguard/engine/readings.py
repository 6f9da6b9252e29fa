"""Reads one optimizer's gradients, and agrees on the verdicts with the other ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.engine.host import Host
from lightning_gradguard.engine.parameters import ParameterIndex
from lightning_gradguard.report.console import say
from lightning_gradguard.verdicts import LIVE, Reading

# The vote of a rank that cannot read its gradients, which loses to any verdict of another.
_UNREADABLE = -1


@dataclass(slots=True)
class GradientReading:
    """The verdicts on one optimizer's gradients, the same on every rank. The norms are this rank's own."""

    optimizer: Optimizer
    names: list[str]
    parameters: list[Tensor]
    verdicts: list[int]
    norms: list[float]
    all_live: bool
    #: Whether any rank has something to tell the others.
    has_news: bool = False
    #: This rank's mean loss since the last optimizer step.
    loss: float | None = None

    def with_verdict(self, *wanted: int) -> dict[str, int]:
        """The parameters that are being trained and have one of these verdicts."""
        found = [index for index, verdict in enumerate(self.verdicts) if verdict in wanted]
        return {self.names[i]: self.verdicts[i] for i in found if self.parameters[i].requires_grad}

    def trained(self) -> list[str]:
        return [name for name, tensor in zip(self.names, self.parameters, strict=True) if tensor.requires_grad]

    def renamed(self, index: ParameterIndex) -> "GradientReading":
        """The reading under the names that the index has now."""
        names = {id(tensor): name for name, tensor in index.by_name.items()}
        return replace(self, names=[names.get(id(p), old) for p, old in zip(self.parameters, self.names, strict=True)])


class GradientReader:
    """Takes the readings of one fit."""

    def __init__(self, host: Host, index: ParameterIndex) -> None:
        self._host, self._index = host, index
        self._has_failed = False

    def read(
        self, optimizer: Optimizer, losses: Sequence[Tensor] = (), vote: bool = True, has_news: bool = False
    ) -> GradientReading | None:
        """Read the gradients, with at most one collective. None when there are none to read."""
        _, names, parameters = self._index.held_by(optimizer)
        try:
            own = self._host.read_gradients(parameters, losses)
        except (RuntimeError, TypeError) as error:
            if not self._has_failed:
                say(f"GradGuard: the gradients cannot be read, so such steps go unchecked ({error!r})")
            self._has_failed = True
            own = Reading([_UNREADABLE] * len(parameters), [0.0] * len(parameters), False)
        if own is None:
            return None
        verdicts, all_live = own.verdicts, own.all_live
        if vote and self._host.ranks.size > 1:
            *verdicts, flag = self._host.ranks.highest([*verdicts, has_news])
            has_news = bool(flag)
            all_live = verdicts.count(LIVE) == len(verdicts)
        if self._has_failed and _UNREADABLE in verdicts:
            return None
        return GradientReading(optimizer, names, parameters, verdicts, own.norms, all_live, has_news, own.loss)
