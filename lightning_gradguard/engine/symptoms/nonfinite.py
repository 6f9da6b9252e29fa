"""NaN and inf in the gradients: finds their source, and carries out the `on_nonfinite` policy."""

from collections.abc import Callable
from dataclasses import replace

from torch.optim import LBFGS

from lightning_gradguard import policies
from lightning_gradguard.engine import gradients
from lightning_gradguard.engine.host import key_of
from lightning_gradguard.engine.readings import GradientReading
from lightning_gradguard.engine.replays import Gathered
from lightning_gradguard.engine.symptoms.base import Detector, Parts, Recording
from lightning_gradguard.engine.symptoms.divergence import Divergence
from lightning_gradguard.engine.symptoms.keep import save_first_bad_step
from lightning_gradguard.engine.symptoms.overflow import Overflows
from lightning_gradguard.engine.symptoms.redo import true_gradients
from lightning_gradguard.engine.symptoms.without_record import blame_update, held_nonfinite
from lightning_gradguard.explain.fault import Fault
from lightning_gradguard.explain.nonfinite import explain_nonfinite
from lightning_gradguard.findings import Finding
from lightning_gradguard.record.recorder import Recorder
from lightning_gradguard.repair.active import Repair
from lightning_gradguard.repair.patcher import SAFE_BACKWARD
from lightning_gradguard.replay.proofs import CURED, prove_nonfinite
from lightning_gradguard.replay.runner import NoReplay, Outcome, Replay, holds_nan
from lightning_gradguard.report import text
from lightning_gradguard.report.drafts import DraftFinding
from lightning_gradguard.verdicts import NONFINITE

# Without a replay, this many steps after a fault are recorded in case it comes again.
_STEPS_ON_ALERT = 25
_SKIPPED = "skipped: this step changes no weight, optimizer state or buffer"
_LET_THROUGH = "not skipped: NaN reaches the weights with this step, so later checkpoints are spoilt"
_LBFGS = "LBFGS moves the weights between the gradients of one step, so a step cannot be skipped"


class NonFiniteGradients(Detector):
    """A bad step is recorded in a replay at once, before its update, and a second replay proves the cause."""

    subject = "NaN or inf"

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._overflows = Overflows(parts)
        self._findings: list[Finding] = []

    @property
    def is_busy(self) -> bool:
        return self.progress.alert > 0 or self._overflows.wants_record

    def start(self) -> None:
        if not any(isinstance(optimizer, LBFGS) for optimizer in self.host.optimizers):
            return
        if self.options.on_nonfinite == "skip":
            raise ValueError(f"`on_nonfinite='skip'` cannot work here: {_LBFGS}. Use 'stop' or 'raise'.")
        if self.options.on_nonfinite == SAFE_BACKWARD:
            self.reporter.say_once(f"{_LBFGS}; a NaN that safe_backward cannot cure will raise GradientError")

    def before_step(self) -> Recording:
        return Recording.NONFINITE if self.is_busy else Recording.NONE

    def check(self, reading: GradientReading) -> bool:
        if not reading.all_live and NONFINITE in reading.verdicts:
            self.index.refresh()
            return self._handle(reading.renamed(self.index))
        self.progress.skips_in_a_row.pop(key_of(self.host, reading.optimizer), None)
        self.progress.alert = max(self.progress.alert - 1, 0)
        self._overflows.all_finite()
        self.state.poisoned = self._is_poisoned()
        return False

    def examine(self, recorder: Recorder, outcome: Outcome, replay: Replay | NoReplay) -> list[DraftFinding]:
        return _explained(recorder, outcome.nonfinite(self.index.by_name), replay)

    def _is_poisoned(self) -> bool:
        """Whether a NaN that was let through is still in the weights. Every rank must call it."""
        return self.state.poisoned and self.index.any_is_nonfinite(self.reporter.reportable(self.index.by_name))

    def _handle(self, reading: GradientReading) -> bool:
        """Deal with a bad step. One that is bad only in ignored parameters is left for the other detectors to see."""
        policy, affected = self.options.on_nonfinite, list(reading.with_verdict(NONFINITE))
        if not self.host.can.skips_steps:
            policy = "raise" if policy in policies.ENDING else "warn"
        scale, reported = self._overflows.count(affected), self.reporter.reportable(affected)
        if scale is None:
            return bool(reported)
        drafts: list[DraftFinding] = []
        is_redone = is_meant = False
        if reported and not self._is_poisoned():
            gathered = self.replayer.gather()
            own = self.contained(
                lambda: self._drafts(reading, reported, gathered, scale), "nonfinite", "warning", reported
            )
            drafts = self._agreed(self.host.ranks.gather(own), reported)
            if not drafts:
                return True
            # A cause on a marked line is treated like an ignored parameter.
            drafts = [draft for draft in drafts if not draft.is_meant]
            is_meant = not drafts
            if any(draft.lacks_replay for draft in drafts):
                self.progress.alert = _STEPS_ON_ALERT
            if drafts:
                save_first_bad_step(self.parts, drafts[0].finding, scale)
            if policy == SAFE_BACKWARD and drafts:
                drafts, is_redone = self._made_safe(reading, drafts, gathered)

        if any(map(_is_divergence, drafts)) and self.options.on_divergence in policies.ENDING and policy != "raise":
            policy = self.options.on_divergence if self.host.can.skips_steps else "raise"
        if policy == SAFE_BACKWARD and not is_redone and isinstance(reading.optimizer, LBFGS):
            policy = "raise"
        action = None if policy == "warn" else policy if policy in policies.ENDING else "skip"
        if drafts:
            self._findings = [
                self.reporter.publish(_with_action(draft, action, is_redone, self.host.scaler is None))
                for draft in drafts
            ]
        if is_redone:
            self._overflows.all_finite()
            self.progress.redone_steps += 1
            self.progress.skips_in_a_row.pop(key_of(self.host, reading.optimizer), None)
        elif policy != "warn":
            self._skip(reading, policy, affected, bool(reported) and not is_meant)
        elif reported:
            self.state.poisoned = self.host.scaler is None
        return bool(reported)

    def _skip(self, reading: GradientReading, policy: str, affected: list[str], is_reported: bool) -> None:
        gradients.drop(self.host, reading)
        if self.window.backup is not None:
            self.window.backup.restore()
        self.state.skipped_steps += 1
        key = key_of(self.host, reading.optimizer)
        skips = self.progress.skips_in_a_row[key] = self.progress.skips_in_a_row.get(key, 0) + 1
        if policy in policies.ENDING and is_reported:
            self.reporter.end_fit(policy, self._findings)
        elif skips >= self.options.max_skips:
            why = "The cause:" if is_reported else f"`{affected[0]}`, which is ignored, has NaN or inf gradients."
            headline = f"GradGuard skipped {skips} steps in a row, which is `max_skips`. {why}"
            self.reporter.end_fit("raise", self._findings if is_reported else [], headline)

    def _drafts(
        self, reading: GradientReading, names: list[str], gathered: Gathered, scale: float
    ) -> list[DraftFinding]:
        """This rank's own causes: none if its batches give finite gradients."""
        # The step may have put NaN into running statistics, so a buffer is blamed only if the fault needs it.
        drafts = self._traced(reading, names, gathered, scale, heals_buffers=True)
        if not drafts and any(map(holds_nan, self.host.model.buffers())):
            drafts = self._traced(reading, names, gathered, scale, heals_buffers=False)
        return self._blamed_on_updates(reading, drafts) if drafts else drafts

    def _traced(
        self, reading: GradientReading, names: list[str], gathered: Gathered, scale: float, heals_buffers: bool
    ) -> list[DraftFinding]:
        drafts, failure = [], None
        for step in self.window.steps:
            replay = self.replayer.of(step, gathered, scale)
            if isinstance(replay, Replay):
                replay.heals_buffers = heals_buffers
            recorded = replay if isinstance(replay, NoReplay) else replay.recorded(nonfinite=True)
            if not isinstance(recorded, NoReplay):
                # Clipping may have spread one NaN over every gradient, so the replay knows better which are affected.
                found = _explained(recorded[0], recorded[1].nonfinite(reading.names), replay, self._is_proved)
            else:
                failure, is_recorded = recorded, step.recorder is not None and step.recorder.record().locates_nonfinite
                found = _explained(step.recorder, names, failure) if step.recorder and is_recorded else []
            drafts += [self.reporter.placed(draft, step) for draft in found]
        drafts = [draft for draft in drafts if draft.parameters]
        if failure is not None and not any(draft.finding.cause for draft in drafts):
            drafts = [self._without_tracing(names, failure)]
        return [replace(draft, lacks_replay=failure is not None) for draft in drafts]

    def _is_proved(self, fault: Fault) -> bool:
        """Every bad step is traced, in case its cause is new. A known cause is not proved again."""
        known = self.state.log.warning_for(fault.key, "nonfinite")
        return known is not None and known.certainty == "confirmed"

    def _without_tracing(self, names: list[str], why: NoReplay) -> DraftFinding:
        for step, draft in held_nonfinite("nonfinite", names, self.index, list(self.window.steps), why.reason):
            return self.reporter.placed(draft, step)
        return self._unexplained(names, f"the batch and the weights are finite, and {why.reason}")

    def _blamed_on_updates(self, reading: GradientReading, drafts: list[DraftFinding]) -> list[DraftFinding]:
        """The optimizer's steps come before any operation in which their result overflows."""
        kinds = {draft.finding.cause.kind for draft in drafts if draft.finding.cause is not None}
        if "nonfinite_input" in kinds:
            return drafts
        if (divergence := self.parts.detectors[Divergence].explain_overflow("nonfinite")) is not None:
            return [divergence]
        saw_every_step = self.options.every_n_steps == 1 or self.options.on_nonfinite != "warn"
        for optimizer in self.host.optimizers if "nonfinite_parameter" in kinds and saw_every_step else ():
            held = self.index.held_by(optimizer)
            parameters = {
                name: self.index.by_name[name]
                for name in self.reporter.reportable(held.names)
                if name in self.index.by_name
            }
            has_stepped = self.window.steps_of(optimizer) > (optimizer is reading.optimizer)
            if has_stepped and (update := blame_update(optimizer, parameters, self.host.terms.mixed_precision)):
                return [self.reporter.placed(update, self.window.current)]
        return drafts

    def _unexplained(self, names: list[str], why: str) -> DraftFinding:
        return self.reporter.placed(DraftFinding.untraced("nonfinite", "warning", names, why), self.window.current)

    def _agreed(self, by_rank: list[list[DraftFinding]], names: list[str]) -> list[DraftFinding]:
        drafts = [draft for drafts in by_rank for draft in drafts]
        explained = [draft for draft in drafts if draft.finding.cause is not None]
        explained = [draft for draft in explained if _is_divergence(draft)][:1] or explained
        if drafts or self._overflows.is_in_doubt:
            return explained or drafts[:1]
        return [self._unexplained(names, "a replay of the step did not reproduce it").amended(rank=0)]

    def _made_safe(
        self, reading: GradientReading, drafts: list[DraftFinding], gathered: Gathered
    ) -> tuple[list[DraftFinding], bool]:
        """The drafts, with their repairs if those cure the step; and whether the step itself was saved."""
        if not all(draft.plan.sites for draft in drafts):
            return drafts, False
        repairs = [
            Repair(
                SAFE_BACKWARD, list(draft.parameters), [], draft.plan.sites, text.short_location(cause), verified=True
            )
            for draft in drafts
            if (cause := draft.finding.cause) is not None
        ]
        redone = true_gradients(self.parts, reading, repairs, gathered)
        grads = None if isinstance(redone, NoReplay) else redone
        is_cured = not self.host.ranks.highest([grads is None])[0]
        # Without a replay this step is lost, but the later ones need not be. A site that still leaks is skipped.
        known = {site for repair in self.state.repairs.repairs for site in repair.sites}
        is_untested = self.host.ranks.highest([isinstance(redone, NoReplay)])[0]
        if is_cured or (is_untested and not all(known.issuperset(repair.sites) for repair in repairs)):
            drafts = [replace(draft, repair=repair) for draft, repair in zip(drafts, repairs, strict=True)]
            for repair in repairs:
                self.repairer.adopt(repair)
        if grads is None or not is_cured or not self.window.holds_all_of(reading.optimizer):
            return drafts, False
        gradients.overwrite(self.host, reading, grads)
        return drafts, True


def _explained(
    recorder: Recorder,
    names: list[str],
    replay: Replay | NoReplay,
    is_proved: Callable[[Fault], bool] = lambda fault: False,
) -> list[DraftFinding]:
    """One warning for each cause of the non-finite gradients of `names`."""
    if not names:
        return []
    failure = recorder.record().failure
    faults = [] if failure else explain_nonfinite(recorder.record(), names)
    if not faults:
        why = failure or "no recorded operation made it, so it came from a gradient hook or from outside the step"
        return [DraftFinding.untraced("nonfinite", "warning", names, why)]
    proofs = dict.fromkeys(faults, CURED) if all(map(is_proved, faults)) else prove_nonfinite(faults, replay)
    return [DraftFinding.of("nonfinite", fault.parameters, fault, proofs[fault], recorder) for fault in faults]


def _is_divergence(draft: DraftFinding) -> bool:
    return draft.finding.cause is not None and draft.finding.cause.kind == "divergence"


def _with_action(draft: DraftFinding, action: str | None, is_redone: bool, is_applied: bool) -> DraftFinding:
    outcome = _SKIPPED if action == "skip" else _LET_THROUGH if action is None and is_applied else None
    if draft.repair is not None and action == "skip":
        action, fate = SAFE_BACKWARD, "was redone" if is_redone else "could not be redone, so it was skipped"
        outcome = f"repaired: unused elements now add exactly zero to the gradient here, and this step {fate}"
    return replace(draft.amended(action=action), outcome=outcome)
