"""Puts repairs in force, checks that they work, and takes them back if they do not."""

import logging
from collections.abc import Callable
from dataclasses import replace

from lightning_gradguard import policies
from lightning_gradguard.compat import compiler
from lightning_gradguard.detect.lifecycle import Stage
from lightning_gradguard.engine.host import Host
from lightning_gradguard.engine.options import Options
from lightning_gradguard.engine.readings import GradientReading
from lightning_gradguard.engine.reporter import Reporter
from lightning_gradguard.engine.state import GuardState
from lightning_gradguard.nn import Discretizer
from lightning_gradguard.record.places import module_of_site
from lightning_gradguard.repair.active import Repair, set_modes
from lightning_gradguard.repair.patcher import SAFE_BACKWARD, STRAIGHT_THROUGH, Patcher
from lightning_gradguard.replay.runner import NoReplay, Replay
from lightning_gradguard.report import text
from lightning_gradguard.report.drafts import DraftFinding
from lightning_gradguard.verdicts import LIVE


class Repairer:
    """Applies the state's repairs to the model of one fit."""

    def __init__(self, host: Host, options: Options, state: GuardState, reporter: Reporter) -> None:
        self._host, self._options, self._state, self._reporter = host, options, state, reporter
        self._active = state.repairs
        self.patcher = Patcher(host.model)
        self._active.repairs = [repair for repair in self._active.repairs if self._still_wanted(repair)]
        #: The repairs from an earlier fit whose sites have yet to run, with the checks that they have had.
        self._inherited = [(repair, 0) for repair in self._active.repairs if repair.verified and repair.sites]
        self.before_step()

    @property
    def has_trials(self) -> bool:
        return bool(self._inherited) or not all(repair.verified for repair in self._active.repairs)

    def before_step(self) -> None:
        now = self._host.position
        for repair in self._active.end_warmups(now.epoch, now.step):
            self._reporter.say_once(
                f"the warmup at {repair.where} is over; it is straight-through from now on", logging.INFO
            )
        self._active.apply(self.patcher)

    def planned(
        self,
        drafts: list[DraftFinding],
        policy_of: Callable[[DraftFinding], str | policies.Warmup],
        replay: Replay | NoReplay,
    ) -> list[DraftFinding]:
        """The drafts with the repairs that their policies ask for, tried in a replay, or with the reasons against."""
        planned, repairs = list(drafts), {}
        for index, draft in enumerate(drafts):
            cause = draft.finding.cause
            if not draft.is_warning or draft.is_meant or cause is None or not policies.repairs(policy_of(draft)):
                continue
            if refusal := draft.plan.refusal or self._refusal_of_host(draft):
                planned[index] = replace(draft, outcome=f"not repaired: {refusal}")
            else:
                where = text.short_location(cause)
                repairs[index] = Repair(
                    STRAIGHT_THROUGH, list(draft.parameters), draft.plan.layers, draft.plan.sites, where
                )
        is_tested = bool(repairs) and isinstance(replay, Replay) and not isinstance(replay.baseline(), NoReplay)
        failures = self._failures(repairs, replay) if is_tested and isinstance(replay, Replay) else {}
        for index, repair in repairs.items():
            if index in failures:
                outcome = f"not repaired: a straight-through gradient was tried and undone, since {failures[index]}"
                planned[index] = replace(drafts[index], outcome=outcome)
            else:
                repair.is_partial = drafts[index].finding.symptom == "partial"
                planned[index] = _with_repair(
                    drafts[index], replace(repair, verified=is_tested), policy_of(drafts[index])
                )
        return planned

    def adopt(self, repair: Repair) -> None:
        self._active.repairs.append(repair)
        if repair.sites and compiler.is_compiled(self._host.model):
            self._reporter.say_once(
                "the training step runs uncompiled while a call site is repaired; edit the source to compile it"
            )
        # In the middle of a step a change of sites would make a checkpoint recompute something else.
        if not self._host.can.manual_optimization:
            self._active.apply(self.patcher)

    def review(self, reading: GradientReading) -> None:
        """Judge the repairs on trial by a real step."""
        if not self.has_trials:
            return
        verdicts, inherited, self._inherited = (
            dict(zip(reading.names, reading.verdicts, strict=True)),
            self._inherited,
            [],
        )
        # A site may run on some ranks only, and all must come to the same decision.
        sites = [site for repair, _ in inherited for site in repair.sites]
        votes = self._host.ranks.highest([site in self.patcher.reached for site in sites]) if sites else []
        reached = {site for site, vote in zip(sites, votes, strict=True) if vote}
        for repair, checks in inherited:
            if reached.issuperset(repair.sites):
                continue
            if checks <= self._options.patience:
                self._inherited.append((repair, checks + any(name in verdicts for name in repair.parameters)))
            else:
                self._reporter.say_once(
                    f"the call that was repaired at {repair.where} has not run since the fit resumed. "
                    "If it was edited or removed, that repair is void; it is applied nowhere else"
                )
        for repair in [repair for repair in self._active.repairs if not repair.verified]:
            own = [verdicts[name] for name in repair.parameters if name in verdicts]
            repair.verified = LIVE in own
            repair.failed_checks += bool(own) and not repair.verified
            if repair.failed_checks > self._options.patience + 1:
                self._undo(repair)

    def own_up_to(self, error: Exception) -> None:
        """The fit is ending with an error of the model's own, to which a gradient that it never had before may have
        led.
        """
        if repairs := [repair.where for repair in self._active.repairs if repair.action != SAFE_BACKWARD]:
            self._reporter.say_once(
                f"the fit ends with {type(error).__name__} "
                f"while the repair at {', '.join(dict.fromkeys(repairs))} is in force. "
                "The repair may be why, since it moves parameters that stood still before"
            )

    def close(self) -> None:
        """A layer that is still warming up must not stay soft when the model is trained by other means."""
        for repair in self._active.repairs:
            set_modes(self.patcher.locator.modules, repair.layers, STRAIGHT_THROUGH)

    def _refusal_of_host(self, draft: DraftFinding) -> str | None:
        if self._host.can.fixed_graph and draft.finding.symptom == "missing":
            return "`static_graph=True` does not let DDP take a gradient that its first step lacked"
        return None

    def _failures(self, repairs: dict[int, Repair], replay: Replay) -> dict[int, str]:
        """Why each repair that does not work fails. One replay tries them all, and is halved only if it breaks."""
        patchers: list[Patcher] = []

        def with_trial() -> list[Patcher]:
            patchers.append(self._active.apply(Patcher(replay.model), *repairs.values()))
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

    def _undo(self, repair: Repair) -> None:
        self._active.repairs = [other for other in self._active.repairs if other is not repair]
        self._state.lifecycle.move(repair.parameters, Stage.REPORTED)
        set_modes(self.patcher.locator.modules, repair.layers, "hard")
        self._active.apply(self.patcher)
        self._reporter.retract(
            lambda finding: finding.action == repair.action and repair.parameters[0] in finding.parameters,
            f"the repair at {repair.where} did not bring the gradient back, and is undone",
        )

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


def _with_repair(draft: DraftFinding, repair: Repair, policy: str | policies.Warmup) -> DraftFinding:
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
