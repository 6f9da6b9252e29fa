"""The cause of a NaN that needs no record: it was in a parameter or in the batch already."""

from collections.abc import Iterable

from torch import Tensor

from lightning_gradguard.explain.fault import Fault
from lightning_gradguard.explain.nonfinite import in_rows
from lightning_gradguard.findings import Cause, Kind
from lightning_gradguard.record.graph import Positions
from lightning_gradguard.verdicts import elements
from lightning_gradguard.weights import is_nonfinite


def held_nonfinite(parameters: Iterable[tuple[str, Tensor]], entries: Iterable[tuple[str, Tensor]]) -> Fault | None:
    """The first parameter or entry of the batch that holds NaN or inf, if any does."""
    for name, tensor in parameters:
        if is_nonfinite(tensor):
            return _held("nonfinite_parameter", f"the parameter `{name}`", "")
    for name, tensor in entries:
        if is_nonfinite(tensor):
            return _held("nonfinite_input", f"`{name}`", in_rows(Positions(elements(tensor))))
    return None


def _held(kind: Kind, holder: str, rows: str) -> Fault:
    evidence = f"{holder} held NaN or inf{rows} before the step used it"
    return Fault(Cause(kind, None, None, None, None, (), evidence), holder=holder)
