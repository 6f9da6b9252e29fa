"""Parameters without a gradient: counts their streaks, investigates them, and carries out the `on_dead` policy."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from torch.optim import LBFGS

from lightning_gradguard import policies
from lightning_gradguard.detect.lifecycle import Stage
from lightning_gradguard.engine.readings import GradientReading
from lightning_gradguard.engine.replays import Gathered
from lightning_gradguard.engine.symptoms.base import Parts, Recording
from lightning_gradguard.engine.symptoms.cuts import CutDetector, agreed
from lightning_gradguard.explain.dead import Circumstances, Idle, explain_dead, unused
from lightning_gradguard.findings import Finding, Symptom
from lightning_gradguard.record.recorder import Recorder
from lightning_gradguard.replay.proofs import prove_dead
from lightning_gradguard.replay.runner import NoReplay, Outcome, Replay
from lightning_gradguard.report import text
from lightning_gradguard.report.drafts import DraftFinding
from lightning_gradguard.verdicts import MISSING, SYMPTOMS, ZERO
from lightning_gradguard.weights import find_copies, fingerprints

# Steps are recorded until the suspects' optimizer takes its turn, but not for ever.
_LONGEST_WAIT = 32
_WAITING = (Stage.SUSPECT, Stage.RECORDED)


class DeadGradients(CutDetector):
    """A streak makes a parameter a suspect, the next real step is recorded for it, and a replay proves the cause."""

    subject = "dead gradients"

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._lives = self.state.lifecycle
        self._last_counted = -1

    @property
    def is_busy(self) -> bool:
        return bool(self._lives.in_streak())

    def start(self) -> None:
        parameters, lives = self.index.by_name, self._lives
        prints = {} if self.host.can.flat_parameters else fingerprints(parameters, parameters)
        # Between two fits the user may have loaded other weights, whereas a resume goes on from the same ones.
        is_resumed = self.host.position.step > 0
        lives.note_fingerprints(
            {
                name: at
                for name, at in prints.items()
                if not lives[name].was_live and not (is_resumed and lives[name].streak)
            }
        )
        if self.state.copies is None:
            self.state.copies = find_copies(parameters, prints)
        # What ended the last fit, or was found under another policy, is looked at again.
        policy, earlier = self.options.on_dead.to_plain(), self.state.policies.get("on_dead")
        open_actions = (*policies.ENDING, *([] if policy == earlier else [None]))
        reopened = [f for f in self.state.log.findings if f.severity == "warning" and f.action in open_actions]
        lives.restart(
            name
            for finding in reopened
            if finding.symptom in ("zero", "missing")
            for name in finding.parameters
            if lives[name].streak
        )
        self.state.policies = self.state.policies | {"on_dead": policy}

    def before_step(self) -> Recording:
        if self.host.is_accumulating():
            return Recording.NONE
        suspects = self._lives.at(*_WAITING)
        self.progress.waited = self.progress.waited + 1 if suspects else 0
        if self.progress.waited > _LONGEST_WAIT:
            self._lives.back_off(suspects)
            return Recording.NONE
        self._lives.move(suspects, Stage.RECORDED)
        return Recording.FLOW if suspects else Recording.NONE

    def check(self, reading: GradientReading) -> bool:
        if not self._counts_as_step(reading):
            return False
        self.repairer.review(reading)
        lives, every, checks = self._lives, self.options.every_n_steps, self.state.checks
        dead = {
            name: verdict for name, verdict in reading.with_verdict(MISSING, ZERO).items() if name in self.index.by_name
        }
        trained, waiting = reading.trained(), lives.at(*_WAITING)
        recorded = [name for name in reading.names if lives[name].stage is Stage.RECORDED] if waiting else []
        self._announce_revival([name for name in trained if name not in dead and lives[name].stage is Stage.REPORTED])
        lives.count(trained, dead, checks * every, 1 if waiting or checks == 1 else every)
        if recorded:
            self.progress.waited = 0
            lives.move([name for name in recorded if lives[name].stage is Stage.RECORDED], Stage.STREAK)
            if suspects := [name for name in recorded if name in dead]:
                self._investigate(dead, suspects)
        elif suspects := self.reporter.reportable(lives.due(dead)):
            self._suspect(suspects, dead)
        return False

    def examine(self, recorder: Recorder, outcome: Outcome, replay: Replay | NoReplay) -> list[DraftFinding]:
        trained = [name for name, tensor in self.index.requiring_grad().items() if tensor.numel()]
        dead = {name: outcome.verdicts[name] for name in trained if outcome.verdicts[name] in (MISSING, ZERO)}
        return _explained(recorder, dead, self._circumstances(dead), replay, is_only_step=True) if dead else []

    def finish(self, completed: bool) -> None:
        """Note the parameters that have not been looked at."""
        lives, untrained = self._lives, self.index.untrained()
        known = self.state.log.mentioned().union(lives.at(Stage.MEANT), self.state.trained_elsewhere)
        late = {name for name in lives.in_streak() if lives[name].streak >= self.options.patience} - known
        outside = {name for name in untrained - known if self.index.by_name[name].requires_grad}
        for chosen, why in ((late, "not traced, since the fit ended first"), (outside, "in no optimizer")):
            names = self.reporter.reportable(name for name in self.index.by_name if name in chosen)
            if names and not self.state.poisoned:
                symptom = SYMPTOMS.get(lives[names[0]].verdict, "missing")
                self.reporter.publish(self.reporter.placed(DraftFinding.untraced(symptom, "note", names, why), None))

    def drafts(self, dead: Mapping[str, int], gathered: Gathered, at_backward: bool = False) -> list[DraftFinding]:
        """This rank's warnings and notes on the current step, each with the repair that its policy asks for."""
        step = self.window.current

        def work() -> list[DraftFinding]:
            replay = self.replayer.of(step, gathered, at_backward=at_backward)
            known, recorder = self._circumstances(dead), step.recorder
            if recorder is None:
                recorded = replay if isinstance(replay, NoReplay) else replay.recorded()
                if isinstance(recorded, NoReplay):
                    why = f"not traced, since {recorded.reason}"
                    note = replace(DraftFinding.untraced(_symptom(dead), "note", dead, why), lacks_replay=True)
                    return [self.reporter.placed(note, step)]
                recorder, outcome = recorded
                known.live_when_eager = set(outcome.live(dead)) if self.replayer.is_compiled else ()
            placed = [self.reporter.placed(draft, step) for draft in _explained(recorder, dead, known, replay)]
            return self.repairer.planned([draft for draft in placed if draft.parameters], self.policy_of, replay)

        return self.contained(work, "missing", "note", dead) if dead else []

    def after_action(self, draft: DraftFinding) -> None:
        if draft.repair:
            self._lives.restart(draft.parameters, Stage.REPAIRED)
        else:
            self._lives.move(draft.parameters, Stage.MEANT if draft.is_meant else Stage.REPORTED)

    def _counts_as_step(self, reading: GradientReading) -> bool:
        """LBFGS comes here many times in one step, and a step without a loss says nothing."""
        if self.host.can.manual_optimization:
            return True
        if isinstance(reading.optimizer, LBFGS):
            last, self._last_counted = self._last_counted, self.host.position.step
            if last == self._last_counted:
                return False
        return reading.all_live or any(step.losses for step in self.window.steps)

    def _announce_revival(self, names: list[str]) -> None:
        if names:
            subject = text.subject(names, list(self.index.by_name))
            self.reporter.say_once(
                f"the gradient of {subject} is back; if a schedule had cut it, use `ignore`", logging.INFO
            )

    def _suspect(self, suspects: list[str], dead: Mapping[str, int]) -> None:
        if self.index.refresh():
            self._lives.restart(dead)
            return
        self._lives.move(suspects, Stage.SUSPECT)
        once_live = [name for name in dead if self._lives[name].was_live]
        self._lives.note_fingerprints(fingerprints(self.index.by_name, once_live))

    def _investigate(self, dead: dict[str, int], suspects: list[str]) -> None:
        self._lives.back_off(suspects)
        if self.state.poisoned:
            return
        lasting = {name for name in dead if self._lives[name].streak > self.options.patience} | set(suspects)
        drafts = [
            replace(draft, lasted=max(self._lives[name].streak for name in draft.parameters) - 1)
            for draft in agreed(self.host.ranks.gather(self.drafts(dead, self.replayer.gather())))
            if lasting.intersection(draft.parameters)
        ]
        if (
            any(draft.lacks_replay for draft in drafts)
            and self.replayer.refusal is None
            and not self.progress.replay_failed
        ):
            # Compiled code was left to a replay. Now the next real step is recorded, as with `replay=False`.
            self.progress.replay_failed = True
            self._lives.move(suspects, Stage.SUSPECT)
            return
        self.act([draft for draft in drafts if draft.is_warning])
        for note in (draft for draft in drafts if not draft.is_warning):
            if note.is_untraced:
                self.reporter.could_not_check("why some parameters get no gradient", note.proof)
            fresh = lasting - self.state.log.mentioned()
            if names := tuple(name for name in note.parameters if name in fresh):
                self.reporter.publish(note.amended(parameters=names))
            if note.is_untraced and not self.replayer.untraceable:
                self.reporter.say_once(f"parameters without a gradient could not be examined: {note.proof}")

    def _circumstances(self, dead: Mapping[str, int]) -> Circumstances:
        before = {name: at for name in dead if (at := self._lives[name].fingerprint) is not None}
        # An optimizer leaves a parameter without a gradient alone, whereas momentum and decay move one with zeros.
        missing = [name for name in dead if dead[name] == MISSING and name in before]
        moved = [name for name, now in fingerprints(self.index.by_name, missing).items() if now != before[name]]
        known = self.circumstances(list(dead))
        known.excused = dict.fromkeys(moved, "updated by something other than the optimizer") | dict(known.excused)
        return known


def _explained(
    recorder: Recorder,
    dead: Mapping[str, int],
    known: Circumstances,
    replay: Replay | NoReplay,
    is_only_step: bool = False,
) -> list[DraftFinding]:
    """A warning for each cause with a witness, then a note for each reason to be idle."""
    if failure := recorder.record().failure:
        return [DraftFinding.untraced(_symptom(dead), "note", dead, failure)]
    faults, idle = explain_dead(recorder.record(), dead, known)
    proofs, order = prove_dead(faults, replay), {name: index for index, name in enumerate(dead)}
    drafts = []
    for fault in faults:
        names = sorted(fault.parameters + fault.consequences, key=order.__getitem__)
        if fault in proofs:
            symptom = _symptom({name: dead[name] for name in names})
            drafts.append(DraftFinding.of(symptom, names, fault, proofs[fault], recorder))
        else:
            idle.update(dict.fromkeys(names, unused(read=True)))
    notes: dict[tuple[Idle, Symptom], list[str]] = defaultdict(list)
    for name in sorted(idle, key=order.__getitem__):
        # In a fit, the streak has shown that it did not end.
        if not (is_only_step and idle[name].ends_soon):
            notes[idle[name], SYMPTOMS[dead[name]]].append(name)
    for (why, symptom), names in notes.items():
        note = Finding(
            symptom, "note", tuple(names), cause=why.cause, certainty="suspected" if why.cause else "unexplained"
        )
        drafts.append(DraftFinding(note, why.reason))
    return drafts


def _symptom(verdicts: Mapping[str, int]) -> Symptom:
    return SYMPTOMS[max(verdicts.values())]
