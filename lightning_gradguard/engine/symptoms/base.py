"""The interface between the engine and the detector of one symptom."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from torch.optim import Optimizer

from lightning_gradguard.engine.host import Host
from lightning_gradguard.engine.options import Options
from lightning_gradguard.engine.outbox import Outbox
from lightning_gradguard.engine.parameters import ParameterIndex
from lightning_gradguard.engine.readings import GradientReading
from lightning_gradguard.engine.repairs import Repairer
from lightning_gradguard.engine.replays import Replayer
from lightning_gradguard.engine.reporter import Reporter
from lightning_gradguard.engine.state import GuardState
from lightning_gradguard.engine.steps import StepWindow
from lightning_gradguard.findings import Severity, Symptom
from lightning_gradguard.record.graph_release import without_full_collections
from lightning_gradguard.record.recorder import Recorder
from lightning_gradguard.replay.runner import NoReplay, Outcome, Replay
from lightning_gradguard.replay.signals import deferred_signals
from lightning_gradguard.report.drafts import DraftFinding


class Recording(IntEnum):
    """How much of a real step a detector wants recorded. The highest wish is met."""

    NONE = 0
    FLOW = 1
    #: The positions of NaN and inf too, which costs host transfers.
    NONFINITE = 2


@dataclass(frozen=True)
class Parts:
    """The parts of the engine that its detectors work with."""

    host: Host
    options: Options
    state: GuardState
    index: ParameterIndex
    window: StepWindow
    replayer: Replayer
    repairer: Repairer
    reporter: Reporter
    outbox: Outbox
    #: The detectors, by class, for the few that ask another.
    detectors: dict[type, Any]


class Detector:
    """Watches for one symptom, investigates it, and carries out its policy. Each method is optional."""

    #: What it looks for, in the words of the closing summary.
    subject = ""
    #: Whether `observe` is to be called. It may then run on every step, and has to be cheap on a healthy one.
    observes = False

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.host, self.options, self.state, self.index = parts.host, parts.options, parts.state, parts.index
        self.window, self.replayer, self.repairer = parts.window, parts.replayer, parts.repairer
        self.reporter, self.outbox, self.progress = parts.reporter, parts.outbox, parts.state.progress

    @property
    def is_busy(self) -> bool:
        """Whether it needs to see the next step even if that is healthy."""
        return False

    def start(self) -> None:
        """The fit begins."""

    def before_step(self) -> Recording:
        return Recording.NONE

    def quiet_up_to(self, optimizer: Optimizer) -> float:
        """The highest loss at which `observe` may miss a step that has only live gradients and needs no attention."""
        return math.inf

    def observe(self, reading: GradientReading) -> None:
        """See a reading. Its losses are this rank's own, so it makes no collective, and posts to the outbox."""

    def check(self, reading: GradientReading) -> bool:
        """Judge the gradients before an optimizer step, on every rank. True keeps them from the later detectors."""
        return False

    def after_step(self) -> None:
        """A step is over for which `before_step` was called, on every rank."""

    def examine(self, recorder: Recorder, outcome: Outcome, replay: Replay | NoReplay) -> list[DraftFinding]:
        """All that one recorded step shows, with no patience and no policy."""
        return []

    def finish(self, completed: bool) -> None:
        """The fit is over, perhaps by an error. It makes no collective."""

    def contained(
        self, work: Callable[[], list[DraftFinding]], symptom: Symptom, severity: Severity, names: Iterable[str]
    ) -> list[DraftFinding]:
        """The drafts that `work` finds on this rank. Its failure is a finding, so that no rank misses the next vote."""
        with deferred_signals(), without_full_collections():
            try:
                return work()
            except Exception as error:
                draft = DraftFinding.untraced(symptom, severity, names, f"tracing failed with {error!r}")
                return [self.reporter.placed(draft, self.window.current)]
