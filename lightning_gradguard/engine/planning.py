"""Counts the steps, and decides what is needed of each, from the schedule and from what the checks ask for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_gradguard.checks.base import Check, schedule
from lightning_gradguard.checks.base.schedule import Need
from lightning_gradguard.checks.base.view import View
from lightning_gradguard.compat import compiler
from lightning_gradguard.engine.host import Host
from lightning_gradguard.engine.replays import Replayer
from lightning_gradguard.record.recorder import Recorder


@dataclass
class Clock:
    """The guard's one clock, which is saved with the checkpoint. An optimizer's key is its place in the host's list."""

    #: The optimizer steps that are over. Several in one batch count as one. Until the first, so does each batch that
    #: the host does not call accumulation, or a loop that never steps would never be looked at.
    step: int = 0
    #: The steps that each optimizer has begun, and under `every_n_steps`, how many those were at its last check.
    steps_of: dict[str, int] = field(default_factory=dict)
    checked_at: dict[str, int] = field(default_factory=dict)
    #: The next step that the schedule records.
    next_record: int = schedule.next_record(0)
    #: The batches since the last step, and the number that it took, which is all that shows accumulation by hand.
    batches_since_step: int = 0
    batches_per_step: int = 1

    @property
    def expects_step(self) -> bool:
        """Whether the coming batch ends in an optimizer step, if that takes as many batches as the last one did."""
        return self.batches_since_step + 1 >= self.batches_per_step

    def tick(self) -> None:
        self.step += 1
        self.batches_per_step = self.batches_since_step + 1
        self.batches_since_step = 0


@dataclass
class Planner:
    """The plans of one fit."""

    host: Host
    clock: Clock
    checks: Sequence[Check[Any]]
    view: View
    replayer: Replayer
    #: Before this step, neither the schedule nor a check needs anything.
    idle_until: int = 0
    #: What is needed of the present step, and the schedule's part of that.
    need: Need = Need.NOTHING
    scheduled: Need = Need.NOTHING
    is_first_step: bool = True
    #: What the checks need of the next step.
    wanted: Need = Need.NOTHING

    def ask_checks(self, has_repairs_on_trial: bool) -> None:
        self.wanted = Need.LOOK if has_repairs_on_trial else Need.NOTHING
        for check in self.checks:
            self.wanted |= check.needs(self.view)
        next_due = min(self.clock.next_record, schedule.next_look(self.clock.step - 1))
        self.idle_until = 0 if self.wanted or self.is_first_step else next_due

    def begin_step(self) -> bool:
        """Returns whether to probe what the step changes: at the start of a fit, and of each look."""
        clock = self.clock
        is_look = schedule.next_look(clock.step - 1) == clock.step
        self.scheduled = Need.LOOK if is_look else Need.NOTHING
        if clock.step >= clock.next_record:
            self.scheduled |= Need.RECORD
        # Of the batches of one optimizer step, only the last is recorded. A loop that accumulates by hand may treat its
        # batches differently, so there the first is recorded too.
        possible = ~Need.NOTHING
        if self.host.is_accumulating():
            possible = Need.NOTHING
        elif self.host.can.manual_optimization and clock.batches_since_step and not clock.expects_step:
            possible = Need.LOOK
        self.scheduled &= possible
        self.need = self.scheduled | (self.wanted & possible)
        return self.is_first_step or (is_look and not clock.batches_since_step)

    def recorder(self) -> Recorder | None:
        need, replayer = self.need, self.replayer
        # A fault in the first step may leave no next one to record, and whether it can be replayed is not known yet.
        if self.is_first_step and not (self.view.may_replay and compiler.may_compile()):
            need |= Need.RECORD if self.clock.step else Need.RECORD | Need.NONFINITE
        self.is_first_step = False
        if Need.RECORD not in need or replayer.untraceable:
            return None
        is_left_to_replay = replayer.is_compiled and Need.EVEN_IF_COMPILED not in need
        return None if is_left_to_replay else Recorder(self.host.model, nonfinite=Need.NONFINITE in need)

    def end_step(self) -> None:
        if Need.RECORD in self.scheduled and (self.clock.expects_step or not self.host.can.manual_optimization):
            self.clock.next_record = schedule.next_record(self.clock.step)
        self.need = self.scheduled = Need.NOTHING
