"""A missing gradient that is about to crash the run, and so is explained at once, with no patience.

The other ranks may never get here. So a rank first keeps its step alive on its own, and tells them in the step's vote.
"""

from dataclasses import replace

from torch import Tensor

from lightning_gradguard import policies
from lightning_gradguard.engine import gradients
from lightning_gradguard.engine.readings import GradientReading
from lightning_gradguard.engine.symptoms.cuts import agreed
from lightning_gradguard.engine.symptoms.dead import DeadGradients
from lightning_gradguard.engine.symptoms.nonfinite_loss import NonFiniteLoss
from lightning_gradguard.replay.runner import NoReplay
from lightning_gradguard.replay.signals import deferred_signals
from lightning_gradguard.report.drafts import DraftFinding
from lightning_gradguard.verdicts import MISSING, ZERO

_DDP_RAISES = 'DDP will raise on the next batch for lack of this gradient; "ddp_find_unused_parameters_true" would not'
_BACKWARD_RAISES = "the loss has no gradient, so the backward pass will raise"


class ImminentCrashes:
    """Explains a loss without a gradient and an unfinished DDP reduction, and saves the step if the policy can."""

    def __init__(self, dead: DeadGradients) -> None:
        self._dead, self._host, self._replayer = dead, dead.host, dead.replayer
        self._waiting: list[DraftFinding] = []
        self._drops_step = False

    @property
    def has_news(self) -> bool:
        """Whether this rank has something for `settle`."""
        return self._drops_step or bool(self._waiting)

    def rescue_loss(self, loss: Tensor) -> None:
        """Explain a loss whose backward pass is about to fail."""
        if loss.grad_fn is None and self._dead.parts.detectors[NonFiniteLoss].explain_step():
            return
        drafts, trained = _drafts_of_failing_loss(self._dead), self._dead.index.requiring_grad()
        is_ending, is_repaired = any(map(self._ends_fit, drafts)), any(draft.repair for draft in drafts)
        # A sharded backward pass is full of collectives, so the ranks can only leave it out together.
        if not (is_ending or is_repaired) or (self._host.can.sharded and not self._host.ranks.all_reach(self._event)):
            self._report_alone(drafts)
            return
        self._act_or_wait(drafts)
        grads = self._repaired_gradients(drafts) if not is_ending else None
        gradients.deliver(self._host, loss, trained, grads or {})
        self._drops_step |= grads is None

    def rescue_reduction(self, reading: GradientReading) -> bool:
        """Name what plain DDP is missing before it raises, and say whether the step can go on."""
        trained = self._dead.index.requiring_grad()
        missing = [name for name, tensor in trained.items() if tensor.grad is None]
        found = self._dead.drafts(reading.with_verdict(ZERO) | dict.fromkeys(missing, MISSING), self._replayer.alone())
        drafts = [
            draft if draft.repair else as_warning(draft, _DDP_RAISES)
            for draft in found
            if set(draft.parameters).intersection(missing)
        ]
        if not (any(map(self._ends_fit, drafts)) or (drafts and all(draft.repair for draft in drafts))):
            self._report_alone(drafts)
            return False
        self._act_or_wait(drafts)
        gradients.finish_reduction(trained.values())
        return True

    def settle(self, reading: GradientReading) -> bool:
        """Carry out on every rank what any has found, and say whether the step is dropped. Every rank must call it."""
        news = self._host.ranks.gather((self._waiting, self._drops_step))
        self._waiting, self._drops_step = [], False
        if is_dropped := any(drops_step for _, drops_step in news):
            gradients.drop(self._host, reading)
        self._dead.act(agreed([drafts for drafts, _ in news]))
        return is_dropped

    def explain_failed_backward(self) -> None:
        """A backward pass has met something without a derivative, which could not be seen coming."""
        for draft in _drafts_of_failing_loss(self._dead):
            if not draft.is_meant:
                self._dead.reporter.publish(replace(draft, repair=None, outcome=None), self._host.ranks.rank)

    @property
    def _event(self) -> str:
        return "/".join(map(str, self._host.position))

    def _ends_fit(self, draft: DraftFinding) -> bool:
        return draft.repair is None and not draft.is_meant and self._dead.policy_of(draft) in policies.ENDING

    def _act_or_wait(self, drafts: list[DraftFinding]) -> None:
        if self._host.ranks.size == 1:
            self._dead.act(drafts)
        else:
            self._waiting += drafts

    def _report_alone(self, drafts: list[DraftFinding]) -> None:
        """The run is going to crash. Whichever rank gets here first speaks for those that follow."""
        speaker = self._host.ranks.first_to(self._event)
        unrepaired = [replace(draft, repair=None, outcome=None) if draft.repair else draft for draft in drafts]
        self._dead.act([draft.amended(rank=speaker) for draft in unrepaired], speaker)

    def _repaired_gradients(self, drafts: list[DraftFinding]) -> dict[str, Tensor | None] | None:
        repairs = [draft.repair for draft in drafts if draft.repair and draft.repair.verified]
        replay = self._replayer.of(self._dead.window.current, self._replayer.alone(), at_backward=True)
        if not repairs or isinstance(replay, NoReplay):
            return None
        # The true gradients, though without the user's hooks, which the real backward pass is about to run.
        replay.for_use = True
        with deferred_signals():
            outcome = replay.attempt(lambda: self._replayer.with_repairs(*repairs))
        return None if isinstance(outcome, NoReplay) else outcome.grads


def _drafts_of_failing_loss(dead: DeadGradients) -> list[DraftFinding]:
    names = dead.index.requiring_grad()
    drafts = dead.drafts(dict.fromkeys(names, MISSING), dead.replayer.alone(), at_backward=True)
    if not names:
        dead.reporter.say_once(f"every parameter is frozen: {_BACKWARD_RAISES}")
    return [draft for draft in drafts if draft.is_warning] or [as_warning(draft, _BACKWARD_RAISES) for draft in drafts]


def as_warning(draft: DraftFinding, consequence: str) -> DraftFinding:
    warning = draft.amended(severity="warning")
    if not draft.is_warning and draft.finding.cause is not None:
        return replace(warning, proof=consequence)
    return replace(warning, outcome="\n  ".join(filter(None, [draft.outcome, consequence])))
