"""A hidden cut has no symptom, so it is looked for in the steps that the schedule records."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from lightning_gradguard.checks.base import Check
from lightning_gradguard.checks.base.results import Draft, Recovered, Results, Traced, Unchecked
from lightning_gradguard.checks.base.schedule import Need
from lightning_gradguard.checks.base.view import Replayed, View
from lightning_gradguard.checks.hidden_cuts.witnesses import explain_partial
from lightning_gradguard.explain import paths
from lightning_gradguard.explain.fault import Fault
from lightning_gradguard.explain.flow import STRUCTURAL
from lightning_gradguard.findings import CauseKey, cause_key
from lightning_gradguard.record.graph import Record, Value
from lightning_gradguard.replay.proofs import prove_dead

_TERMS_SHOWN = 2
# A term may be there only in some steps, so a cut is taken to be gone once this many scheduled steps in a row lack it.
_GONE_AFTER = 3
_ONLY_NOISE = "gets only rounding noise for a gradient", "get only rounding noise for a gradient"


@dataclass
class State:
    """The steps that have been examined, and in how many in a row a cut has shown that may be the batch's alone."""

    examined_steps: int = 0
    steps_with_cut: int = 0


class HiddenCuts(Check[State]):
    """Only a step with a witness is ever replayed. A gradient that is only rounding noise counts as zero."""

    name = "hidden_cuts"
    subject = "hidden cuts"
    symptoms = {"partial": "on_partial", "zero": "on_dead"}
    kinds = paths.KINDS
    state_type = State

    def __init__(self, state: State) -> None:
        super().__init__(state)
        #: The causes that an earlier fit reported, until this one has looked for them.
        self._reported_earlier: set[CauseKey] = set()
        #: For each reported cause, the scheduled steps in a row that have not shown it.
        self._absences = Counter[CauseKey]()

    def start(self, view: View) -> Results:
        earlier = [each.cause for each in view.warnings() if each.cause and each.symptom in self.symptoms]
        self._reported_earlier = {key for key in map(cause_key, earlier) if not view.is_reported(key, "partial")}
        return ()

    def needs(self, view: View) -> Need:
        return Need.RECORD if self.state.steps_with_cut or self._reported_earlier else Need.NOTHING

    def on_look(self, view: View, scheduled: Need) -> Results:
        is_due = bool(Need.RECORD in scheduled or self.state.steps_with_cut)
        if not (view.batch().wants_record and (is_due or self._reported_earlier)):
            return
        earlier, self._reported_earlier = self._reported_earlier, set()
        steps_with_cut, self.state.steps_with_cut = self.state.steps_with_cut + 1, 0
        record = view.batch().record()
        if record is None or record.failure:
            yield Unchecked((record.failure if record else view.why_unrecorded()) or "the step was not recorded")
            return
        faults = self._faults(view, record, _parameters_by_loss(view, record))
        self.state.examined_steps += is_due
        if Need.RECORD in scheduled:
            yield from self._recovered(view, {fault.key for fault in faults})
        for fault in faults:
            if view.is_reported(fault.key, "partial") or not (is_due or fault.key in earlier):
                continue
            # A flat region may be this batch's alone, so it has to show in several steps in a row.
            if _is_structural(fault) or fault.key in earlier or steps_with_cut >= view.patience:
                yield replace(_draft(view, record, fault), step=view.batch().position.step)
            else:
                self.state.steps_with_cut = steps_with_cut

    def finish(self, view: View, completed: bool) -> Results:
        if not self.state.examined_steps:
            yield Unchecked(view.why_unrecorded() or "the fit ended before a step was recorded")

    def diagnose(self, view: View, step: Replayed) -> Results:
        return [_draft(view, step.record, fault) for fault in self._faults(view, step.record, {})]

    def _recovered(self, view: View, present: set[CauseKey]) -> Results:
        for finding in view.warnings():
            if finding.symptom == "partial" and finding.cause and not finding.action:
                key = cause_key(finding.cause)
                self._absences[key] = 0 if key in present else self._absences[key] + 1
                if self._absences[key] == _GONE_AFTER:
                    yield Recovered("partial", finding.parameters)

    def _faults(self, view: View, record: Record, held: dict[Value, Collection[str]]) -> list[Fault]:
        untrained = view.untrained()
        trained = [name for name in view.parameters() if name not in untrained]
        # Which of two equal modules is the copy cannot be told here, and the one behind a `detach` is taken to be.
        known = view.circumstances(())
        faults = []
        for fault in explain_partial(record, trained, known, held):
            option = "on_dead" if fault.hidden and fault.hidden.is_noise else "on_partial"
            names = set(view.reportable(fault.parameters + fault.consequences, option))
            if names and not fault.is_meant:
                faults.append(replace(fault, parameters=[name for name in trained if name in names], consequences=[]))
        return faults


def _parameters_by_loss(view: View, record: Record) -> dict[Value, Collection[str]]:
    """A loss is for the optimizers that step after it, up to the next backward pass that follows such a step."""
    steps, optimizers = view.batch().optimizer_steps, view.optimizers()
    held: dict[Value, Collection[str]] = {}
    for index, loss in enumerate(record.losses):
        turn = next((losses for losses, _ in steps if losses > index), None)
        if turn is not None and len(optimizers) > 1:
            # One that does not step in this batch may be gathering gradients for a later one.
            others = {id(each) for _, each in steps} - {id(each) for losses, each in steps if losses == turn}
            held[loss] = [name for each in optimizers if id(each.optimizer) not in others for name in each.parameters]
    return held


def _draft(view: View, record: Record, fault: Fault) -> Draft:
    traced, hidden = Traced(fault, record, view.batch(), prove_dead), fault.hidden
    assert hidden is not None
    if hidden.is_noise:
        return Draft.of("zero", fault.parameters, traced, headline=_ONLY_NOISE, exempt_by="ignore")
    term = f"the term {_listed(hidden.cut_terms)}" if hidden.cut_terms else "a term of the loss"
    state = f"a gradient only through a scale from {term}" if hidden.has_scale else f"no gradient from {term}"
    teachers = [_listed(hidden.other_terms)] if hidden.other_terms else []
    teachers += ["the scale of the quantizer"] if hidden.has_scale else []
    they_learn = "it learns" if len(fault.parameters) == 1 else "they learn"
    detail = f"instead: {they_learn} from {' and '.join(teachers) or 'the other terms'} alone"
    headline = f"gets {state}", f"get {state}"
    return Draft.of("partial", fault.parameters, traced, headline=headline, detail=detail, exempt_by="comment")


def _listed(sources: Sequence[str]) -> str:
    more = f" and {len(sources) - _TERMS_SHOWN} more" if len(sources) > _TERMS_SHOWN else ""
    return ", ".join(f"`{source}`" for source in sources[:_TERMS_SHOWN]) + more


def _is_structural(fault: Fault) -> bool:
    hops = fault.paths[0][0].hops
    return fault.cause.kind in STRUCTURAL and not any(hop.call.op.selects and hop.edge.linked for hop in hops)
