"""A NaN that never reaches a gradient: the loss alone is not finite, or the step raises on it or swaps it for a
constant.
"""

import math

from torch import Tensor

from lightning_gradguard.engine.readings import GradientReading
from lightning_gradguard.engine.steps import Step
from lightning_gradguard.engine.symptoms.base import Detector, Parts
from lightning_gradguard.engine.symptoms.divergence import Divergence
from lightning_gradguard.engine.symptoms.keep import save_first_bad_step
from lightning_gradguard.engine.symptoms.without_record import held_nonfinite
from lightning_gradguard.explain.nonfinite import explain_nonfinite_loss
from lightning_gradguard.record.recorder import Recorder
from lightning_gradguard.replay.proofs import Proof
from lightning_gradguard.replay.runner import NoReplay, Outcome, Replay
from lightning_gradguard.report.drafts import DraftFinding
from lightning_gradguard.verdicts import NONFINITE

_READ_FROM_RECORD = Proof("suspected", "it is the first value on the way to the loss that is not finite")


class NonFiniteLoss(Detector):
    """It only ever warns. A run may have such a loss on every other step, so looks at them back off."""

    observes = True

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._events = 0

    def observe(self, reading: GradientReading) -> None:
        if reading.loss is None:
            return
        if not math.isfinite(reading.loss):
            if NONFINITE not in reading.verdicts and not self.state.poisoned and self._is_due():
                bad = [step for step in self.window.steps if not all(loss.isfinite().all() for loss in step.losses)]
                self._post(next(iter(bad), self.window.current), is_certain=True)
        elif not reading.all_live and any(map(_is_constant, self.window.current.losses)) and self._is_due():
            self._post(self.window.current, is_certain=False)

    def explain_step(self) -> bool:
        """Look for a NaN behind an error of the step, or behind a loss without a graph.

        Returns whether there is one.
        """
        return not self.state.poisoned and self._post(self.window.current, is_certain=False)

    def examine(self, recorder: Recorder, outcome: Outcome, replay: Replay | NoReplay) -> list[DraftFinding]:
        return [] if outcome.nonfinite(outcome.verdicts) else self._explained(recorder)

    def _is_due(self) -> bool:
        self._events += 1
        return self._events.bit_count() == 1

    def _post(self, step: Step, is_certain: bool) -> bool:
        if (divergence := self.parts.detectors[Divergence].explain_overflow("divergence")) is not None:
            self.outbox.post(divergence, self.options.on_divergence)
            return True
        drafts = self.contained(
            lambda: self._drafts(step, is_certain), "nonfinite_loss", "warning", self.index.requiring_grad()
        )
        drafts = [draft for draft in drafts if draft.finding.cause is not None or is_certain]
        for draft in drafts:
            self.outbox.post(draft)
            if not draft.is_meant:
                save_first_bad_step(self.parts, draft.finding, 1.0)
        return bool(drafts)

    def _drafts(self, step: Step, is_certain: bool) -> list[DraftFinding]:
        recorder, names = step.recorder, list(self.index.requiring_grad())
        why = "no recorded operation made it"
        if recorder is None or not recorder.record().locates_nonfinite:
            replay = self.replayer.of(step, self.replayer.alone())
            replayed = replay if isinstance(replay, NoReplay) else replay.recorded_up_to_error()
            recorder, why = (recorder, replayed.reason) if isinstance(replayed, NoReplay) else (replayed, why)
        if recorder is not None:
            drafts = self._explained(recorder)
        else:
            # Without a record nothing shows that an error was about a NaN, which a batch may well hold on purpose.
            drafts = [
                draft for _, draft in held_nonfinite("nonfinite_loss", names, self.index, [step], why)[:is_certain]
            ]
        if is_certain and not drafts:
            drafts = [DraftFinding.untraced("nonfinite_loss", "warning", names, why)]
        return [self.reporter.placed(draft, step) for draft in drafts]

    def _explained(self, recorder: Recorder) -> list[DraftFinding]:
        trained = list(self.index.requiring_grad())
        fault = None if recorder.record().failure else explain_nonfinite_loss(recorder.record(), trained)
        if fault is None:
            return []
        return [DraftFinding.of("nonfinite_loss", fault.parameters or trained, fault, _READ_FROM_RECORD, recorder)]


def _is_constant(loss: Tensor) -> bool:
    """A step that finds its loss to be NaN often returns a new zero that requires grad."""
    return loss.requires_grad and loss.grad_fn is None
