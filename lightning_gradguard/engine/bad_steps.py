"""Carries out `on_nonfinite` and `save_bad_step`, before the update of a step whose gradients hold NaN or inf."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import LBFGS

from lightning_gradguard import policies
from lightning_gradguard.checks.base.results import NonFiniteStep
from lightning_gradguard.checks.base.view import Gradients
from lightning_gradguard.engine import bad_step_file, gradients
from lightning_gradguard.engine.host import Host, Ranks
from lightning_gradguard.engine.options import Options
from lightning_gradguard.engine.parameters import ParameterIndex
from lightning_gradguard.engine.replays import Replayer
from lightning_gradguard.engine.reporter import Reporter
from lightning_gradguard.engine.state import GuardState
from lightning_gradguard.engine.steps import StepWindow
from lightning_gradguard.findings import Finding
from lightning_gradguard.repair.patcher import SAFE_BACKWARD, Repair
from lightning_gradguard.replay.runner import NoReplay, Replay, Run
from lightning_gradguard.report import text
from lightning_gradguard.report.console import say
from lightning_gradguard.report.text import PlannedDraft

# Compiled kernels in half precision differ from the eager ones of a replay by about this much.
_RELATIVE_MARGIN, _ABSOLUTE_MARGIN = 1e-2, 1e-6
_SKIPPED = "skipped: this step changes no weight, optimizer state or buffer"
_LET_THROUGH = "not skipped: NaN reaches the weights with this step, so later checkpoints are spoilt"
_MADE_SAFE = "repaired: unused elements now add exactly zero to the gradient here, and this step"
_LBFGS = "LBFGS moves the weights between the gradients of one step, so a step cannot be skipped"


class TooManySkips(NamedTuple):
    """The fit has to end with this message, before those of the step's findings."""

    headline: str


@dataclass
class BadSteps:
    """The bad steps of one fit."""

    host: Host
    options: Options
    state: GuardState
    index: ParameterIndex
    window: StepWindow
    replayer: Replayer
    reporter: Reporter
    #: Whether a NaN has been let through to the weights, so that whatever follows is no new fault.
    weights_are_nonfinite: bool = False

    def start(self) -> None:
        if not any(isinstance(optimizer, LBFGS) for optimizer in self.host.optimizers):
            return
        if self.options.on_nonfinite == "skip":
            raise ValueError(f"`on_nonfinite='skip'` cannot work here: {_LBFGS}. Use 'stop' or 'raise'.")
        if self.options.on_nonfinite == SAFE_BACKWARD:
            self.reporter.say_once(f"{_LBFGS}; a NaN that safe_backward cannot cure will raise GradientError")

    def handle(
        self, steps: list[NonFiniteStep], drafts: list[PlannedDraft], reading: Gradients, ranks: Ranks
    ) -> list[PlannedDraft | TooManySkips]:
        """Let the step through, redo it or skip it, and return its `drafts` with what was done.

        `steps` are from the `ranks` that have met here, each of which must call it. Without drafts, the NaN is ignored.
        """
        names = list(dict.fromkeys(name for step in steps for name in step.parameters))
        if drafts:
            self.save(drafts[0].finding, steps[0].loss_scale)
        policy, is_redone = self._policy(drafts), False
        if policy == SAFE_BACKWARD and drafts:
            drafts, is_redone = self._made_safe(drafts, names, reading, ranks)
            policy = "raise" if isinstance(reading.optimizer, LBFGS) and not is_redone else policy
        result: list[PlannedDraft | TooManySkips] = [self._with_action(draft, policy, is_redone) for draft in drafts]
        if is_redone:
            self.state.redone_steps += 1
            self.state.skips_in_a_row.pop(reading.key, None)
        elif policy == "warn":
            self.weights_are_nonfinite = self.host.scaler is None and bool(self.options.reportable(names))
        elif (skips := self._skip(reading)) >= self.options.max_skips and not (drafts and policy in policies.ENDING):
            why = "The cause:" if drafts else f"The NaN or inf in the gradient of `{names[0]}` is ignored or disabled."
            result.append(TooManySkips(f"GradGuard skipped {skips} steps in a row, which is `max_skips`. {why}"))
        return result

    def save(self, finding: Finding, loss_scale: float) -> None:
        """Write the batch that the finding names, on the rank that it names. A failure costs a warning."""
        if not self.options.save_bad_step or self.state.has_saved_bad_step:
            return
        # Also when it fails, since a later step is no longer the first.
        self.state.has_saved_bad_step = True
        rank, window = self.host.ranks.rank, self.window
        if finding.rank != rank or self.host.ranks.first_to("bad step") != rank:
            return
        step = next((step for step in window.steps if step.position.batch_idx == finding.batch_idx), window.current)
        try:
            if (path := self.reporter.path_of(bad_step_file.FILE_NAME)) is None:
                raise bad_step_file.UnsaveableError("the run has no logger, and so no log folder")
            data = bad_step_file.serialized(self.host, self.index, window, step, loss_scale)
        except Exception as error:
            why = error if isinstance(error, bad_step_file.UnsaveableError) else repr(error)
            say(f"GradGuard: the bad step was not saved, since {why}")
            return
        if self.reporter.write_file(bad_step_file.FILE_NAME, data):
            say(f"GradGuard: the bad step is saved; to run it again, call `diagnose(model, {text.short_path(path)!r})`")

    def _policy(self, drafts: list[PlannedDraft]) -> str:
        """`on_nonfinite`, unless the policy of a cause ends the fit, as that of a divergence may."""
        asked = [self.options.on_nonfinite, *(self.options.policy(draft.option) for draft in drafts)]
        ending = next((policy for policy in ("raise", "stop") if policy in asked), None)
        if not self.host.can.skips_steps:
            return "raise" if ending else "warn"
        return ending or self.options.on_nonfinite

    def _skip(self, reading: Gradients) -> int:
        """Returns the skips in a row."""
        gradients.drop(self.host, reading)
        if self.window.backup is not None:
            self.window.backup.restore()
        self.state.skipped_steps += 1
        self.state.skips_in_a_row[reading.key] = self.state.skips_in_a_row.get(reading.key, 0) + 1
        return self.state.skips_in_a_row[reading.key]

    def _made_safe(
        self, drafts: list[PlannedDraft], names: list[str], reading: Gradients, ranks: Ranks
    ) -> tuple[list[PlannedDraft], bool]:
        """The drafts, with their repairs if those cure the step; and whether the step itself was saved."""
        if not all(draft.plan.sites for draft in drafts):
            return drafts, False
        repairs = [replace(draft.repair_by(SAFE_BACKWARD), verified=True) for draft in drafts]
        grads = self._true_gradients(names, repairs)
        # The new gradients are averaged over all ranks, so that takes all of them.
        is_whole = ranks.size == self.host.ranks.size and self.window.holds_all_of(reading.optimizer)
        fails, is_untested, is_lost = ranks.highest([grads is None, isinstance(grads, NoReplay), not is_whole])
        # Without a replay this step is lost, but the later ones need not be. A site that still leaks is skipped.
        known = {site for repair in self.state.repairs for site in repair.sites}
        has_new_site = not all(known.issuperset(repair.sites) for repair in repairs)
        if has_new_site if is_untested else not fails:
            drafts = [replace(draft, repair=repair) for draft, repair in zip(drafts, repairs, strict=True)]
        if fails or is_untested or is_lost or not isinstance(grads, dict):
            return drafts, False
        gradients.overwrite(self.host, reading, grads)
        return drafts, True

    def _true_gradients(self, names: list[str], repairs: list[Repair]) -> dict[str, Tensor | None] | NoReplay | None:
        """This rank's gradients for `names` from a replay with the repairs, or None if those do not cure them."""
        host, replays = self.host, list[Replay]()
        for step in self.window.steps:
            if isinstance(replay := self.replayer.of(step, for_use=True), NoReplay):
                return replay
            replays.append(replay)

        def all_batches(run: Run) -> None:
            # Behind one shield, so that the gradients add up, and are cleared or clipped, as in the real step.
            for replay in replays:
                with replay.rng.rewound():
                    replay.step(run)

        outcome = replace(replays[-1], step=all_batches).attempt(lambda: self.replayer.with_repairs(*repairs))
        if isinstance(outcome, NoReplay):
            return outcome
        if outcome.nonfinite(names) or not all(name in outcome.grads for name in names):
            return None
        # A replay that computes another loss gives the gradient of another step.
        if outcome.losses and (real := [loss.detach() for step in self.window.steps for loss in step.losses]):
            # Under manual optimization the guard sees a loss only once it is scaled.
            replayed = outcome.losses[-1] * (gradients.loss_scale(host) if host.can.manual_optimization else 1.0)
            if not torch.allclose(replayed.float(), real[-1].float(), _RELATIVE_MARGIN, _ABSOLUTE_MARGIN):
                return None
        grads = {name: outcome.grads[name] for name in names}
        # One of several ranks may well have no gradient for a parameter. A single one has failed to reach it.
        return grads if host.ranks.size > 1 or all(grad is not None for grad in grads.values()) else None

    def _with_action(self, draft: PlannedDraft, policy: str, is_redone: bool) -> PlannedDraft:
        if policy in policies.ENDING:
            return draft.amended(action=policy)
        if policy == "warn":
            return replace(draft, outcome=_LET_THROUGH if self.host.scaler is None else None)
        if draft.repair is None:
            return replace(draft.amended(action="skip"), outcome=_SKIPPED)
        fate = "was redone" if is_redone else "could not be redone, so it was skipped"
        return replace(draft.amended(action=SAFE_BACKWARD), outcome=f"{_MADE_SAFE} {fate}")
