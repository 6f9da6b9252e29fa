"""Tells the overflow with which a GradScaler finds its scale from a NaN that no scale cures."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from lightning_gradguard.checks.base.view import View
from lightning_gradguard.explain.nonfinite import explain_nonfinite, touches_nonfinite
from lightning_gradguard.record.graph import Call, Record

# A healthy scale hovers within a few halvings of the highest that has worked.
_SUSPICIOUS_FALL = 16
# Far enough below 1 that no healthy gradient overflows, and not so far that all of them underflow.
_TEST_SCALE = 2.0**-6
# A step is recorded after this many overflows in a row. A scaler that starts too high needs about a dozen.
_RECORDED_AFTER = (2, 4, 8)


class Suspicion(NamedTuple):
    """The loss scale at which to look for the fault, and whether a replay that is finite there clears the step."""

    loss_scale: float
    may_be_overflow: bool = False


@dataclass
class Overflows:
    """A healthy model overflows too and must not be replayed, so a replay needs a sign that this is something else."""

    in_a_row: int = 0
    has_had_finite_step: bool = False
    #: The highest scale that has worked.
    best_scale: float = 0.0
    #: Whether the present overflows are known to be a fault.
    are_a_fault: bool = False

    @property
    def wants_record(self) -> bool:
        return self.in_a_row in _RECORDED_AFTER and not self.are_a_fault

    def end(self) -> None:
        self.in_a_row = 0
        self.are_a_fault = False
        self.has_had_finite_step = True

    def count(self, view: View, names: list[str]) -> Suspicion | None:
        """Count a step that is not finite. None leaves it to the scaler."""
        if not (view.has_scaler or view.can.hides_loss_scale):
            return Suspicion(1.0)
        scale = view.loss_scale()
        # Reading the scale is a host transfer, so the highest good one is taken from the overflow that ends its run.
        if self.has_had_finite_step and not self.in_a_row:
            self.best_scale = max(self.best_scale, scale)
        self.in_a_row += 1
        losses = [loss for batch in view.batches() for loss in batch.losses]
        is_certain = not all(loss.isfinite().all() for loss in losses) or _shows_fault(view.batch().record(), names)
        if is_certain or self.are_a_fault:
            self.are_a_fault = True
            # The fault of the step before may be gone, and this step overflow like any other.
            return Suspicion(min(scale, 1.0), may_be_overflow=not is_certain)
        if view.can.hides_loss_scale or (scale > 1 and scale * _SUSPICIOUS_FALL > self.best_scale):
            return None
        self.best_scale = scale
        return Suspicion(min(scale, 1.0) * _TEST_SCALE, may_be_overflow=True) if view.may_replay or scale <= 1 else None


def _shows_fault(record: Record | None, names: list[str]) -> bool:
    """Whether a NaN came from a zero gradient, or from an operation in float32, which a scale cannot overflow."""
    if record is None or not record.locates_nonfinite or record.failure:
        return False
    faults = explain_nonfinite(record, names)
    return any(any(map(_can_leak, fault.leaks)) or not any(map(_uses_float16, fault.culprits)) for fault in faults)


def _uses_float16(call: Call) -> bool:
    return any(value.dtype == torch.float16 for value in (*call.outputs, *(edge.value for edge in call.inputs)))


def _can_leak(call: Call) -> bool:
    """A product or a cast of finite values has a finite slope, so what it sends back can only have overflowed."""
    is_linear = call.op.multiplies or call.op.adds or call.op.casts or call.op.moves
    return not is_linear or touches_nonfinite(call)
