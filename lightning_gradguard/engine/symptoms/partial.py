"""Cuts that another gradient hides. They have no symptom, so real steps are recorded on a schedule."""

from collections.abc import Collection
from dataclasses import replace

from lightning_gradguard import policies
from lightning_gradguard.engine.replays import Gathered
from lightning_gradguard.engine.steps import Step
from lightning_gradguard.engine.symptoms.base import Parts, Recording
from lightning_gradguard.engine.symptoms.cuts import CutDetector
from lightning_gradguard.explain.fault import Fault
from lightning_gradguard.explain.flow import STRUCTURAL
from lightning_gradguard.explain.partial import explain_partial
from lightning_gradguard.findings import CauseKey, Symptom, cause_key
from lightning_gradguard.record.graph import Value
from lightning_gradguard.record.recorder import Recorder
from lightning_gradguard.replay.proofs import prove_dead
from lightning_gradguard.replay.runner import NoReplay, Outcome, Replay
from lightning_gradguard.report.drafts import DraftFinding


class HiddenCuts(CutDetector):
    """Looks at each step that the schedule records. Only a step with a witness is ever replayed."""

    subject = "hidden cuts"

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._policy_is_new = self._is_looking = False
        self.subject = self.subject if self.options.on_partial.is_on else ""

    @property
    def is_busy(self) -> bool:
        return bool(self.progress.sightings)

    def start(self) -> None:
        policy = self.options.on_partial.to_plain()
        self._policy_is_new = policy != self.state.policies.get("on_partial", policy)
        self.state.policies = self.state.policies | {"on_partial": policy}
        if self._policy_is_new or any(
            f.symptom == "partial" and f.action in policies.ENDING for f in self.state.log.findings
        ):
            self.progress.next_probe = self.progress.calls

    def before_step(self) -> Recording:
        self._is_looking = self.window.current.is_probe or (self.is_busy and not self.host.is_accumulating())
        return Recording.FLOW if self._is_looking else Recording.NONE

    def after_step(self) -> None:
        if not self._is_looking:
            return
        self._is_looking, step, faults = False, self.window.current, list[Fault]()
        if step.recorder is not None and not self.state.poisoned:
            faults = self._new_faults(step, step.recorder)
        # A flat region may be this batch's alone, so it has to show in several steps in a row.
        lasting = [
            fault for fault in faults if _is_structural(fault) or self.progress.sightings + 1 >= self.options.patience
        ]
        has_fault, is_waiting = self.host.ranks.highest([bool(lasting), len(lasting) < len(faults)])
        self.progress.sightings = self.progress.sightings + 1 if is_waiting else 0
        if has_fault:
            recorder, gathered = step.recorder, self.replayer.gather()
            own = self.contained(
                lambda: self._drafts(lasting, recorder, gathered) if recorder else [], "partial", "note", ()
            )
            by_cause: dict[CauseKey, DraftFinding] = {}
            for draft in (draft for drafts in self.host.ranks.gather(own) for draft in drafts):
                if draft.finding.cause is None:
                    self.reporter.could_not_check(self.subject, draft.proof)
                else:
                    by_cause.setdefault(cause_key(draft.finding.cause), draft)
            self._policy_is_new = False
            self.act(list(by_cause.values()))

    def finish(self, completed: bool) -> None:
        if not self.progress.probes:
            self.reporter.could_not_check(self.subject, "the fit ended before a step was recorded")

    def examine(self, recorder: Recorder, outcome: Outcome, replay: Replay | NoReplay) -> list[DraftFinding]:
        return self._proved(self._faults(recorder, {}), recorder, replay)

    def _faults(self, recorder: Recorder, held: dict[Value, Collection[str]]) -> list[Fault]:
        untrained = self.index.untrained()
        trained = [name for name in self.index.by_name if name not in untrained]
        known = self.circumstances(trained)
        # Which of two equal modules is the copy cannot be told here, and the one behind a `detach` is taken to be.
        known.copies = {name: bool(twins) for name, twins in (self.state.copies or {}).items()}
        faults = [fault for fault in explain_partial(recorder.record(), trained, known, held) if not fault.is_meant]
        for fault in faults:
            names, option = (
                set(self.reporter.reportable(fault.parameters + fault.consequences)),
                self.options.on_partial,
            )
            is_off = {name for name in names if option.of(name) == "off" and _symptom(fault) == "partial"}
            fault.parameters, fault.consequences = [name for name in trained if name in names - is_off], []
        return [fault for fault in faults if fault.parameters]

    def _new_faults(self, step: Step, recorder: Recorder) -> list[Fault]:
        faults: list[Fault] = []

        def work() -> list[DraftFinding]:
            faults.extend(fault for fault in self._faults(recorder, self._held(step, recorder)) if self._is_new(fault))
            return []

        failures = [draft.proof for draft in self.contained(work, "partial", "note", ())]
        if failure := next(iter(failures), recorder.record().failure):
            self.reporter.could_not_check(self.subject, failure)
        else:
            self.progress.probes += 1
        return faults

    def _is_new(self, fault: Fault) -> bool:
        known = self.state.log.warning_for(fault.key, "partial")
        return known is None or known.action in policies.ENDING or (known.action is None and self._policy_is_new)

    def _held(self, step: Step, recorder: Recorder) -> dict[Value, Collection[str]]:
        """A loss is for the optimizers that step after it, up to the next backward pass that follows such a step."""
        held: dict[Value, Collection[str]] = {}
        for index, loss in enumerate(recorder.record().losses):
            later = [(losses, optimizer) for losses, optimizer in step.optimizer_steps if losses > index]
            if later and len(self.host.optimizers) > 1:
                mine = [optimizer for losses, optimizer in later if losses == later[0][0]]
                # One that does not step in this batch may be gathering gradients for a later one.
                mine += [
                    each for each in self.host.optimizers if all(each is not other for _, other in step.optimizer_steps)
                ]
                held[loss] = [name for optimizer in mine for name in self.index.held_by(optimizer).names]
        return held

    def _drafts(self, faults: list[Fault], recorder: Recorder, gathered: Gathered) -> list[DraftFinding]:
        step = self.window.current
        replay = self.replayer.of(step, gathered)
        placed = [
            self.reporter.placed(draft, step).amended(step=step.position.step)
            for draft in self._proved(faults, recorder, replay)
        ]
        return self.repairer.planned(placed, self.policy_of, replay)

    def _proved(self, faults: list[Fault], recorder: Recorder, replay: Replay | NoReplay) -> list[DraftFinding]:
        return [
            replace(
                DraftFinding.of(_symptom(fault), fault.parameters, fault, proof, recorder),
                hidden=fault.hidden and replace(fault.hidden, calls=[]),
            )
            for fault, proof in prove_dead(faults, replay).items()
        ]


def _symptom(fault: Fault) -> Symptom:
    return "zero" if fault.hidden and fault.hidden.is_noise else "partial"


def _is_structural(fault: Fault) -> bool:
    hops = fault.paths[0][0].hops
    return fault.cause.kind in STRUCTURAL and not any(hop.call.op.selects and hop.edge.linked for hop in hops)
