"""Puts repairs in force, checks that they work, and takes them back if they do not."""

import logging
from dataclasses import replace

from lightning_gradguard import policies
from lightning_gradguard.checks.base.view import Gradients
from lightning_gradguard.compat import compiler
from lightning_gradguard.engine.host import Host
from lightning_gradguard.engine.options import Options
from lightning_gradguard.engine.reporter import Reporter
from lightning_gradguard.findings import Finding
from lightning_gradguard.nn import Discretizer
from lightning_gradguard.record.places import module_of_site
from lightning_gradguard.repair.active import Repair, applied, end_warmups, set_modes
from lightning_gradguard.repair.patcher import SAFE_BACKWARD, STRAIGHT_THROUGH, Patcher
from lightning_gradguard.replay.runner import NoReplay, Replay
from lightning_gradguard.report import text
from lightning_gradguard.report.drafts import PlannedDraft
from lightning_gradguard.verdicts import LIVE


class Repairer:
    """Applies the state's repairs to the model of one fit."""

    def __init__(self, host: Host, options: Options, repairs: list[Repair], reporter: Reporter) -> None:
        self._host, self._options, self._repairs, self._reporter = host, options, repairs, reporter
        self.patcher = Patcher(host.model)
        repairs[:] = [repair for repair in repairs if self._still_wanted(repair)]
        #: The repairs from an earlier fit whose sites have yet to run, with the checks that they have had.
        self._inherited = [(repair, 0) for repair in repairs if repair.verified and repair.sites]
        #: Whether any repair is on trial. It changes only when all ranks meet, and so is the same on all.
        self.has_trials = bool(self._inherited) or not all(repair.verified for repair in repairs)
        self.before_step()

    def is_in_force(self, finding: Finding) -> bool:
        return any(repair.treats(finding) for repair in self._repairs)

    def before_step(self) -> None:
        now = self._host.position
        for repair in end_warmups(self._repairs, now.epoch, now.step):
            message = f"the warmup at {repair.where} is over; it is straight-through from now on"
            self._reporter.say_once(message, logging.INFO)
        applied(self._repairs, self.patcher)

    def tried(self, drafts: list[PlannedDraft], replay: Replay | NoReplay) -> list[PlannedDraft]:
        """The drafts with the repairs that their policies ask for, tried in a replay, or with the reasons against."""
        drafts, repairs = list(drafts), {}
        for index, draft in enumerate(drafts):
            plan, cause = draft.plan, draft.finding.cause
            if draft.is_meant or cause is None or not self._options.can_repair(draft.option):
                continue
            if not policies.repairs(self._options.policy(draft.option, draft.parameters)):
                if plan.sites or plan.layers:
                    drafts[index] = replace(draft, helpful_policy=f'{draft.option}="straight_through"')
            elif refusal := plan.refusal or self._refusal_of_host(draft):
                drafts[index] = replace(draft, outcome=f"not repaired: {refusal}")
            else:
                repairs[index] = Repair(
                    STRAIGHT_THROUGH,
                    list(draft.parameters),
                    plan.layers,
                    plan.sites,
                    text.short_location(cause),
                    is_partial=draft.option == "on_partial",
                )
        is_tested = bool(repairs) and isinstance(replay, Replay) and not isinstance(replay.baseline(), NoReplay)
        failures = self._failures(repairs, replay) if is_tested and isinstance(replay, Replay) else {}
        for index, repair in repairs.items():
            draft = drafts[index]
            if index in failures:
                outcome = f"not repaired: a straight-through gradient was tried and undone, since {failures[index]}"
                drafts[index] = replace(draft, outcome=outcome)
            else:
                policy = self._options.policy(draft.option, draft.parameters)
                drafts[index] = _with_repair(draft, replace(repair, verified=is_tested), policy)
        return drafts

    def adopt(self, repair: Repair) -> None:
        self._repairs.append(repair)
        self.has_trials |= not repair.verified
        if repair.sites and compiler.is_compiled(self._host.model):
            self._reporter.say_once(
                "the training step runs uncompiled while a call site is repaired; edit the source to compile it"
            )
        # In the middle of a step a change of sites would make a checkpoint recompute something else.
        if not self._host.can.manual_optimization:
            applied(self._repairs, self.patcher)

    def count(self, gradients: Gradients) -> None:
        """Judge the repairs on trial by a real step."""
        verdicts = dict(zip(gradients.names, gradients.verdicts, strict=True))
        self._inherited = [(each, n + any(map(verdicts.__contains__, each.parameters))) for each, n in self._inherited]
        for repair in self._repairs:
            if not repair.verified and (own := [verdicts[name] for name in repair.parameters if name in verdicts]):
                repair.verified = LIVE in own
                repair.failed_checks += not repair.verified

    def review(self) -> list[Repair]:
        """Undo the repairs that have failed their trial, and return them. Every rank must call it."""
        # A site may run on some ranks only, and all must come to the same decision.
        own = self.patcher.reached, [checks for _, checks in self._inherited], self._repairs
        reached, counts, repairs = zip(*self._host.ranks.gather(own), strict=True)
        inherited, self._inherited = self._inherited, []
        for (repair, _), checks in zip(inherited, map(max, zip(*counts, strict=True)), strict=True):
            if set().union(*reached).issuperset(repair.sites):
                continue
            if checks <= self._options.patience + 1:
                self._inherited.append((repair, checks))
            else:
                self._reporter.say_once(
                    f"the call that was repaired at {repair.where} has not run since the fit resumed. "
                    "If it was edited or removed, that repair is void; it is applied nowhere else"
                )
        failed = []
        for repair, copies in zip(list(self._repairs), zip(*repairs, strict=True), strict=True):
            repair.verified = any(copy.verified for copy in copies)
            if not repair.verified and max(copy.failed_checks for copy in copies) > self._options.patience + 1:
                failed.append(repair)
                self._repairs.remove(repair)
                set_modes(self.patcher.locator.modules, repair.layers, "hard")
        applied(self._repairs, self.patcher)
        self.has_trials = bool(self._inherited) or not all(repair.verified for repair in self._repairs)
        return failed

    def warn_if_repair_may_have_crashed(self, error: Exception) -> None:
        """The fit is ending with an error of the model's own, to which a new gradient may have led."""
        if repairs := [repair.where for repair in self._repairs if repair.action != SAFE_BACKWARD]:
            self._reporter.say_once(
                f"the fit ends with {type(error).__name__} "
                f"while the repair at {', '.join(dict.fromkeys(repairs))} is in force. "
                "The repair may be why, since it moves parameters that stood still before"
            )

    def close(self) -> None:
        """A layer that is still warming up must not stay soft when the model is trained by other means."""
        for repair in self._repairs:
            set_modes(self.patcher.locator.modules, repair.layers, STRAIGHT_THROUGH)

    def _refusal_of_host(self, draft: PlannedDraft) -> str | None:
        if self._host.can.fixed_graph and draft.finding.symptom == "missing":
            return "`static_graph=True` does not let DDP take a gradient that its first step lacked"
        return None

    def _failures(self, repairs: dict[int, Repair], replay: Replay) -> dict[int, str]:
        """Why each repair that does not work fails. One replay tries them all, and is halved only if it breaks."""
        patchers: list[Patcher] = []

        def with_trial() -> list[Patcher]:
            patchers.append(applied([*self._repairs, *repairs.values()], Patcher(replay.model)))
            return patchers[-1:]

        outcome, pairs = replay.attempt(with_trial), list(repairs.items())
        if isinstance(outcome, NoReplay) or any(outcome.nonfinite(repair.parameters) for _, repair in pairs):
            if len(pairs) > 1:
                halves = dict(pairs[: len(pairs) // 2]), dict(pairs[len(pairs) // 2 :])
                return self._failures(halves[0], replay) | self._failures(halves[1], replay)
            return dict.fromkeys(
                repairs, outcome.reason if isinstance(outcome, NoReplay) else "the gradient was then not finite"
            )
        errors, baseline = patchers[-1].failures, replay.baseline()
        return {
            index: next((errors[site] for site in repair.sites if site in errors), "it did not bring the gradient back")
            for index, repair in pairs
            if isinstance(baseline, NoReplay) or not outcome.gained(repair.parameters, baseline)
        }

    def _still_wanted(self, repair: Repair) -> bool:
        modules = self.patcher.locator.modules
        if repair.action == SAFE_BACKWARD:
            is_wanted = self._options.on_nonfinite == SAFE_BACKWARD
        else:
            option = self._options.on_partial if repair.is_partial else self._options.on_dead
            is_wanted = policies.repairs(option.strongest(repair.parameters))
        gone = [name for name in repair.layers if not isinstance(modules.get(name), Discretizer)]
        gone += [name for name in map(module_of_site, repair.sites) if name not in modules]
        if gone or not is_wanted:
            why = f"`{gone[0]}` no longer exists in this form" if gone else "this guard's policy does not ask for it"
            self._reporter.say_once(f"the repair at {repair.where} is dropped, since {why}")
        return is_wanted and not gone


def _with_repair(draft: PlannedDraft, repair: Repair, policy: str | policies.Warmup) -> PlannedDraft:
    subject = ", ".join(f"`{name}`" for name in repair.layers) if not repair.sites else "this call"
    state = "has a straight-through gradient from now on, and the same forward value"
    if isinstance(policy, policies.Warmup) and not policies.is_over(
        policy, draft.finding.epoch, draft.finding.step + 1
    ):
        repair = replace(repair, action="warmup", until_epoch=policy.until_epoch, until_step=policy.until_step)
        state = (
            f"is soft in training until {policies.end_of(policy.until_epoch, policy.until_step)}, then straight-through"
        )
    return replace(draft, repair=repair, outcome=f"repaired: {subject} {state}")
