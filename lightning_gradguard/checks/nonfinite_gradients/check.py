"""A step with NaN or inf in its gradients cannot wait for the next one, so it is recorded in a replay at once."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

from lightning_gradguard.checks.base import Check
from lightning_gradguard.checks.base.results import Draft, NonFiniteStep, Results, Traced, tracing_failed
from lightning_gradguard.checks.base.schedule import Need
from lightning_gradguard.checks.base.view import Batch, Gradients, Replayed, View
from lightning_gradguard.checks.nonfinite_gradients.overflow import Overflows
from lightning_gradguard.checks.nonfinite_gradients.updates import blame_updates
from lightning_gradguard.explain import nonfinite
from lightning_gradguard.record.graph import Record
from lightning_gradguard.replay.proofs import prove_nonfinite
from lightning_gradguard.replay.runner import NoReplay, holds_nan
from lightning_gradguard.verdicts import NONFINITE

# Without a replay, this many steps after a fault are recorded in case it comes again.
_STEPS_AFTER_FAULT = 25
_HEADLINE = "has NaN or inf gradients", "have NaN or inf gradients"
_HELPFUL = {"masked_nonfinite": 'on_nonfinite="safe_backward"', "nonfinite_input": 'on_nonfinite="skip"'}


@dataclass
class State:
    """The steps that are still to be recorded in case a NaN that could not be replayed comes again."""

    steps_to_record: int = 0
    overflows: Overflows = field(default_factory=Overflows)


class NonFiniteGradients(Check[State]):
    """Every bad step is traced, in case its cause is new."""

    name = "nonfinite_gradients"
    subject = "NaN or inf"
    symptoms = {"nonfinite": "on_nonfinite"}
    kinds = (*nonfinite.KINDS, "custom_backward", "nonfinite_update")
    state_type = State
    sees_nonfinite = True

    def __init__(self, state: State) -> None:
        super().__init__(state)
        #: The optimizers that have stepped on finite gradients in this fit.
        self._have_stepped: set[str] = set()

    def needs(self, view: View) -> Need:
        if self.state.steps_to_record:
            return Need.RECORD | Need.NONFINITE | Need.EVEN_IF_COMPILED
        return Need.RECORD | Need.NONFINITE if self.state.overflows.wants_record else Need.NOTHING

    def on_gradients(self, view: View, gradients: Gradients) -> Results:
        if gradients.all_live or not (affected := list(gradients.with_verdict(NONFINITE))):
            self.state.steps_to_record = max(self.state.steps_to_record - 1, 0)
            self.state.overflows.end()
            self._have_stepped.add(gradients.key)
            return
        if (suspicion := self.state.overflows.count(view, affected)) is None:
            return
        names, drafts = view.reportable(affected), list[Draft]()
        if names:
            try:
                drafts = self._drafts(view, gradients, names, suspicion.loss_scale)
            except Exception as error:
                drafts = [_unexplained(names, tracing_failed(error), view.batch())]
            if not drafts and suspicion.may_be_overflow:
                return
            # On several ranks, this gives way to the cause that another has found.
            drafts = drafts or [_unexplained(names, "a replay of the step did not reproduce it", view.batch())]
        yield NonFiniteStep(tuple(affected), suspicion.loss_scale)
        yield from (_worded(draft) for draft in drafts)

    def after_action(self, draft: Draft, is_repaired: bool) -> None:
        if is_repaired:
            self.state.overflows.end()

    def diagnose(self, view: View, step: Replayed) -> Results:
        drafts = _explained(step.record, view.batch(), step.with_verdict(NONFINITE, view.parameters()))
        return [_worded(draft) for draft in drafts]

    def _drafts(self, view: View, gradients: Gradients, names: list[str], loss_scale: float) -> list[Draft]:
        """This rank's own causes: none if its batches give finite gradients."""
        earlier = [each for each in view.warnings() if each.symptom in ("nonfinite", "divergence") and not each.action]
        weights = {name: tensor for name, tensor in view.parameters().items() if name in names}
        if earlier and view.step() and (fault := nonfinite.held_nonfinite(weights, ())):
            draft = _unexplained(names, f"it follows from the warning at step {earlier[0].step}", view.batch())
            return [draft.blaming(fault).amended(fix="resume from a checkpoint from before that step")]
        # The step may have put NaN into running statistics, so a buffer is blamed only if the fault needs it.
        drafts = self._traced(view, gradients, names, loss_scale, heals=True)
        if not drafts and any(map(holds_nan, view.model.buffers())):
            drafts = self._traced(view, gradients, names, loss_scale, heals=False)
        kinds = {draft.finding.cause.kind for draft in drafts if draft.finding.cause is not None}
        # The optimizer's step comes before any operation that reads the weights which it has spoilt.
        if "nonfinite_parameter" in kinds and "nonfinite_input" not in kinds and view.sees_every_nonfinite_step:
            stepped = [each for each in view.optimizers() if each.key in self._have_stepped]
            return list(islice(blame_updates(view, stepped), 1)) or drafts
        return drafts

    def _traced(self, view: View, gradients: Gradients, names: list[str], scale: float, heals: bool) -> list[Draft]:
        drafts: list[Draft] = []
        no_replay = None
        for batch in view.batches():
            step = view.replayed(batch, scale, heals, nonfinite=True)
            if not isinstance(step, NoReplay):
                # Clipping may have spread one NaN over every gradient, so the replay knows better which are affected.
                drafts += _explained(step.record, batch, step.with_verdict(NONFINITE, gradients.names))
                continue
            no_replay = step
            if (record := batch.record()) is not None and record.locates_nonfinite:
                drafts += _explained(record, batch, names)
        drafts = [draft for draft in drafts if view.reportable(draft.parameters)]
        if no_replay is not None:
            self.state.steps_to_record = _STEPS_AFTER_FAULT
            if not any(draft.finding.cause for draft in drafts):
                return [_without_record(view, names, no_replay.reason)]
        return drafts


def _explained(record: Record, batch: Batch, names: list[str]) -> Iterator[Draft]:
    """One warning for each cause of the non-finite gradients of `names`."""
    faults = nonfinite.explain_nonfinite(record, names) if names and not record.failure else []
    for fault in faults:
        traced = Traced(fault, record, batch, prove_nonfinite)
        yield Draft.of("nonfinite", fault.parameters, traced, batch_idx=batch.position.batch_idx)
    if names and not faults:
        why = "no recorded operation made it, so it came from a gradient hook or from outside the step"
        yield _unexplained(names, record.failure or why, batch)


def _without_record(view: View, names: list[str], why: str) -> Draft:
    for batch in view.batches():
        if fault := nonfinite.held_nonfinite(view.parameters(), batch.entries()):
            return _unexplained(names, why, batch).blaming(fault)
    return _unexplained(names, f"the batch and the weights are finite, and {why}", view.batch())


def _unexplained(names: list[str], why: str, batch: Batch) -> Draft:
    return Draft.warning("nonfinite", names, why, batch_idx=batch.position.batch_idx)


def _worded(draft: Draft) -> Draft:
    kind = draft.finding.cause.kind if draft.finding.cause else ""
    is_input = kind == "nonfinite_input"
    return replace(draft, headline=_HEADLINE, helpful_policy=_HELPFUL.get(kind), is_from_outside=is_input)
