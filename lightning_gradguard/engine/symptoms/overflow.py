"""Tells the overflow with which a GradScaler finds its scale from a NaN that no scale cures."""

import torch

from lightning_gradguard.engine.gradients import loss_scale
from lightning_gradguard.engine.symptoms.base import Parts
from lightning_gradguard.explain.nonfinite import explain_nonfinite, touches_nonfinite
from lightning_gradguard.record.graph import Call

# A healthy scale hovers within a few halvings of the highest that has worked.
_SUSPICIOUS_FALL = 16
# Far enough below 1 that no healthy gradient overflows, and not so far that all of them underflow.
_TEST_SCALE = 2.0**-6
# A step is recorded after this many overflows in a row. A scaler that starts too high needs about a dozen.
_RECORDED_AFTER = (2, 4, 8)


class Overflows:
    """A healthy model overflows too and must not be replayed, so a replay needs a sign that this is something else."""

    def __init__(self, parts: Parts) -> None:
        self._host, self._window, self._may_replay = parts.host, parts.window, parts.options.replay
        self._progress = parts.state.progress
        #: Whether the last step may be mere overflow, so that a replay which is finite at a small scale clears it.
        self.is_in_doubt = False

    @property
    def wants_record(self) -> bool:
        return self._progress.overflows in _RECORDED_AFTER and not self._progress.overflow_is_fault

    def all_finite(self) -> None:
        self._progress.overflows, self._progress.overflow_is_fault = 0, False
        self._progress.has_had_finite_step = True

    def count(self, names: list[str]) -> float | None:
        """Count a step that is not finite, on every rank.

        Returns the loss scale at which to look for the fault, or None to leave the step to the scaler.
        """
        host, self.is_in_doubt = self._host, False
        if host.scaler is None and not host.can.hides_loss_scale:
            return 1.0
        scale = loss_scale(host)
        # Reading the scale is a host transfer, so the highest good one is taken from the overflow that ends its run.
        if self._progress.has_had_finite_step and not self._progress.overflows:
            self._progress.best_scale = max(self._progress.best_scale, scale)
        self._progress.overflows += 1
        losses = [loss for step in self._window.steps for loss in step.losses]
        is_certain = not all(loss.isfinite().all() for loss in losses) or self._record_shows_fault(names)
        is_certain = bool(host.ranks.highest([is_certain])[0])
        if is_certain or self._progress.overflow_is_fault:
            # The fault of the step before may be gone, and this step overflow like any other.
            self._progress.overflow_is_fault, self.is_in_doubt = True, not is_certain
            return min(scale, 1.0)
        if host.can.hides_loss_scale or (scale > 1 and scale * _SUSPICIOUS_FALL > self._progress.best_scale):
            return None
        self._progress.best_scale, self.is_in_doubt = scale, True
        return min(scale, 1.0) * _TEST_SCALE if self._may_replay or scale <= 1 else None

    def _record_shows_fault(self, names: list[str]) -> bool:
        """Whether a NaN came from a zero gradient, or from an operation in float32, which a scale cannot overflow."""
        recorder = self._window.current.recorder
        if recorder is None or not recorder.record().locates_nonfinite or recorder.record().failure:
            return False
        try:
            found = explain_nonfinite(recorder.record(), names)
        except Exception:
            return False
        return any(
            any(map(_can_leak, fault.leaks))
            or all(
                value.dtype != torch.float16
                for call in fault.culprits
                for value in (*call.outputs, *(e.value for e in call.inputs))
            )
            for fault in found
        )


def _can_leak(call: Call) -> bool:
    """A product or a cast of finite values has a finite slope, so what it sends back can only have overflowed."""
    is_linear = call.op.multiplies or call.op.adds or call.op.casts or call.op.moves
    return not is_linear or touches_nonfinite(call)
