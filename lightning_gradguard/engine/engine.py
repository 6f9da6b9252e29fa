"""The order of the guard's work in a step. A host calls `Engine` at each point of its loop."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard import compat, policies
from lightning_gradguard.compat import compiler
from lightning_gradguard.detect.lifecycle import Stage
from lightning_gradguard.engine import gradients
from lightning_gradguard.engine.host import Host, key_of
from lightning_gradguard.engine.options import Options
from lightning_gradguard.engine.outbox import Outbox
from lightning_gradguard.engine.parameters import ParameterIndex
from lightning_gradguard.engine.readings import GradientReader, GradientReading
from lightning_gradguard.engine.repairs import Repairer
from lightning_gradguard.engine.replays import Replayer
from lightning_gradguard.engine.reporter import Reporter
from lightning_gradguard.engine.state import GuardState
from lightning_gradguard.engine.steps import Step, StepWindow
from lightning_gradguard.engine.summary import log_summary
from lightning_gradguard.engine.symptoms.base import Detector, Parts, Recording
from lightning_gradguard.engine.symptoms.dead import DeadGradients
from lightning_gradguard.engine.symptoms.divergence import Divergence
from lightning_gradguard.engine.symptoms.imminent_crash import ImminentCrashes
from lightning_gradguard.engine.symptoms.nonfinite import NonFiniteGradients
from lightning_gradguard.engine.symptoms.nonfinite_loss import NonFiniteLoss
from lightning_gradguard.engine.symptoms.partial import HiddenCuts
from lightning_gradguard.engine.symptoms.stalls import Stalls
from lightning_gradguard.findings import Finding, GradientError, cause_key
from lightning_gradguard.nested import loss_of, named_tensors
from lightning_gradguard.record.graph_release import release_graphs, without_full_collections
from lightning_gradguard.record.intercept import Interceptor, run_under
from lightning_gradguard.record.nodes import cannot_backward
from lightning_gradguard.record.places import remember_user_source
from lightning_gradguard.record.recorder import Recorder
from lightning_gradguard.replay.reach import is_users
from lightning_gradguard.replay.rng import RandomState
from lightning_gradguard.replay.runner import NoReplay, Replay
from lightning_gradguard.replay.signals import deferred_signals
from lightning_gradguard.report.drafts import DraftFinding
from lightning_gradguard.verdicts import NONFINITE, are_plain, is_healthy

#: Each sees a step's gradients in this order, until one says that it has dealt with the step.
DETECTORS = (Divergence, NonFiniteGradients, NonFiniteLoss, DeadGradients, HiddenCuts, Stalls)
# The calls of the step that are recorded with no symptom: early, and then with back-off, since terms start late.
# Some are odd and some are multiples of 16, to meet what runs on every second or every sixteenth step.
_PROBES, _LATE_PROBE_EVERY = (1, 2, 5, 16, 33, 64, 255, 1024, 4095), 4097
_GRAD = attrgetter("grad")


def _may_be_about_nan(error: BaseException) -> bool:
    """Checks of a value raise these. Running the step again after any other error would only waste time or memory."""
    is_excluded = isinstance(error, (GradientError, torch.OutOfMemoryError, NotImplementedError))
    return (
        (
            isinstance(error, (ValueError, RuntimeError, AssertionError, ArithmeticError))
            or type(error) is Exception
            or is_users(type(error))
        )
        and isinstance(error, Exception)
        and not is_excluded
    )


class Engine:
    """The guard during one fit, or one call of `diagnose`. `on_change` is called whenever there is a new finding."""

    def __init__(self, host: Host, options: Options, state: GuardState, on_change: Callable[[], None] = lambda: None):
        self._host, self._options, self._state = host, options, state
        index = self._index = ParameterIndex(host)
        self._reader = GradientReader(host, index)
        self._reporter = Reporter(host, index, state, options.ignore, on_change)
        self._replayer = Replayer(host, index, state.repairs, options)
        self._repairer = Repairer(host, options, state, self._reporter)
        self._patcher = self._repairer.patcher
        self._window = StepWindow(
            host.model,
            state.progress,
            self._replayer.refusal is None or options.save_bad_step,
            options.on_nonfinite != "warn" or options.save_bad_step,
        )
        self._outbox = Outbox(host.ranks, self._reporter)
        parts = self._parts = Parts(
            host, options, state, index, self._window, self._replayer, self._repairer, self._reporter, self._outbox, {}
        )
        parts.detectors.update({detector: detector(parts) for detector in DETECTORS})
        self._detectors: list[Detector] = list(parts.detectors.values())
        self._observers: list[Detector] = []
        self._crashes = ImminentCrashes(parts.detectors[DeadGradients])
        #: Whether the user's step is running, so that an error is its own.
        self._is_in_step = False
        self._is_first_step = self._is_first_backward = True
        self._has_seen_optimizer_step = self._is_attending = False
        self._progress, self._is_manual = state.progress, host.can.manual_optimization
        # The other ranks wait for a vote, and a library with flat parameters keeps the gradients elsewhere.
        self._may_leave_out_readings = not (
            host.ranks.size > 1 or host.ddp is not None or host.can.flat_parameters or options.every_n_steps > 1
        )
        # Under `every_n_steps`, a NaN must still be kept from the weights, and a rank may have news for the others.
        self._reads_every_step = (
            options.on_nonfinite != "warn" or options.save_bad_step or (host.ranks.size > 1 and options.on_dead.acts)
        )
        #: For each optimizer, its parameters if their last check left nothing that another healthy step would change.
        self._calm: dict[int, list[str]] = {}
        #: For each calm optimizer, the highest loss at which a step with live gradients needs no reading at all.
        self._quiet_up_to: dict[int, float] = {}
        #: Called with each reading, so that nothing else has to read the gradients again.
        self.listeners: list[Callable[[GradientReading], None]] = []

    def diagnose(self, rng: RandomState | None = None) -> list[Finding]:
        """Run the host's step as a recorded replay, and return all that it shows. Nothing is published."""
        step = self._window.begin((), self._host.position)
        step.rng = rng or step.rng
        replay = self._replayer.of(step, {})
        assert isinstance(replay, Replay)
        with deferred_signals(), without_full_collections():
            recorded = replay.recorded(nonfinite=True, is_first_run=True)
            assert not isinstance(recorded, NoReplay)
            recorder, outcome = recorded
            drafts = [draft for detector in self._detectors for draft in detector.examine(recorder, outcome, replay)]
        release_graphs()
        if outcome.backward_error is not None and not any(draft.stops_backward for draft in drafts):
            raise outcome.backward_error
        # A cut that leaves some parameters dead may show as a hidden one too.
        by_cause: dict[object, DraftFinding] = {}
        for draft in sorted(drafts, key=lambda draft: not draft.is_warning):
            cause, is_nonfinite = draft.finding.cause, draft.finding.symptom == "nonfinite"
            by_cause.setdefault(
                (cause_key(cause, draft.holder), is_nonfinite) if cause and draft.is_warning else id(draft), draft
            )
        placed = [self._reporter.placed(draft, step) for draft in by_cause.values() if not draft.is_meant]
        return [self._reporter.worded(draft, position="") for draft in placed if draft.parameters]

    def start(self) -> None:
        """The fit begins."""
        remember_user_source()
        for detector in self._detectors:
            detector.start()
        self._observers = [detector for detector in self._detectors if detector.observes]
        if self._host.can.notice:
            self._reporter.say_once(self._host.can.notice)
        elif why := self._replayer.untraceable:
            self._reporter.say_once(f"gradients and weights are checked, but no line is named or repaired: {why}")
        names = self._index.by_name
        for option, patterns in (
            ("ignore", self._options.ignore),
            ("on_dead", self._options.on_dead.globs),
            ("on_partial", self._options.on_partial.globs),
        ):
            for pattern in policies.unmatched(patterns, names):
                self._reporter.say_once(
                    f"the glob {pattern!r} in `{option}` matches no parameter; "
                    f"their names look like {next(iter(names), '')!r}"
                )

    def run_step(self, function: Callable[..., Any], args: tuple[Any, ...], takes_iterator: bool = False) -> Any:
        """Call the user's step, recorded and repaired as needed. `args[0]` is its batch, or an iterator of batches."""
        if self._state.repairs.repairs:
            self._repairer.before_step()
        if takes_iterator:
            args = (self._window.tee(args[0]), *args[1:])
        window, progress = self._window, self._progress
        step = window.begin(args, self._host.position)
        self._is_attending = (
            not self._calm or progress.calls > progress.next_probe or progress.calls >= progress.next_look
        )
        if self._is_attending:
            self._quiet_up_to.clear()
            step.recorder = self._recorder(step)
        self._is_in_step = True
        if step.recorder is None and not self._patcher.treatments:
            output = function(*args)
        else:
            output = self._intercepted(step, function, args)
        self._is_in_step = False
        if window.is_probing:
            window.end_probe(args)
        if not self._is_manual and (loss := output if type(output) is Tensor else loss_of(output)) is not None:
            window.note_loss(loss)
        return output

    def before_backward(self, loss: Tensor) -> None:
        if not self._window.steps:
            return
        if self._is_manual:
            self._window.note_loss(loss)
        is_first, self._is_first_backward = self._is_first_backward, False
        if (not loss.requires_grad or (is_first and cannot_backward(loss))) and self._host.needs_loss_gradient():
            self._quiet_up_to.clear()
            self._crashes.rescue_loss(loss)

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        if not self._window.steps:
            return
        losses = self._window.note_optimizer_step(optimizer)
        highest_loss = self._quiet_up_to.get(id(optimizer))
        if highest_loss is None or not is_healthy(
            [*map(_GRAD, self._host.parameters_of(optimizer))], losses, highest_loss
        ):
            self._read_and_check(optimizer, losses)
        else:
            self._state.checks += 1

    def end_step(self) -> None:
        if self._is_attending:
            self._is_attending = False
            for detector in self._detectors:
                detector.after_step()
            self._calm = {} if any(detector.is_busy for detector in self._detectors) else self._calm
            if self._outbox.drafts:
                self._quiet_up_to.clear()
        self._window.end_step()
        if self._patcher.treatments:
            self._patcher.end_step()
        release_graphs()

    def on_error(self, error: BaseException) -> None:
        """The fit is ending with this error."""
        is_explained = any(f.severity == "warning" and f.action is None for f in self._state.log.findings)
        if compat.lacks_derivative(error) and self._window.steps and not is_explained and not self._outbox.drafts:
            self._crashes.explain_failed_backward()
        elif self._is_in_step and self._window.steps and _may_be_about_nan(error):
            self._parts.detectors[NonFiniteLoss].explain_step()
        if isinstance(error, Exception) and not isinstance(error, GradientError):
            self._repairer.own_up_to(error)

    def close(self, completed: bool) -> None:
        self._window.steps.clear()
        release_graphs()
        self._repairer.close()
        if self._is_first_step:
            return
        for detector in reversed(self._detectors):
            detector.finish(completed)
            self._outbox.deliver_alone()
        if completed and not self._has_seen_optimizer_step:
            self._reporter.say_once(self._host.advice_on_unseen_steps())
        log_summary(self._parts, [detector.subject for detector in self._detectors if detector.subject], completed)

    def _recorder(self, step: Step) -> Recorder | None:
        call = self._progress.calls - 1
        if call >= self._progress.next_probe and not self._host.is_accumulating():
            step.is_probe = True
            self._progress.next_probe = next((probe for probe in _PROBES if probe > call), call + _LATE_PROBE_EVERY)
        wanted = max(detector.before_step() for detector in self._detectors)
        is_first, self._is_first_step = self._is_first_step, False
        replays = self._replayer.refusal is None and not self._state.progress.replay_failed
        # A fault in the first step may leave no next one to record, and whether it can be replayed is not known yet.
        if is_first and not self._replayer.is_compiled and not (replays and compiler.may_compile()):
            wanted = max(wanted, Recording.FLOW if self._state.checks else Recording.NONFINITE)
        if why := self._replayer.untraceable:
            self._reporter.could_not_check("hidden cuts", why)
            return None
        # Recorded in a real step, compiled code would be compiled again. That is done only for a
        # fault, if no replay can be.
        if self._replayer.is_compiled and (
            replays or not (self._progress.alert or self._state.lifecycle.at(Stage.RECORDED))
        ):
            self._reporter.could_not_check(
                "hidden cuts", "the step runs compiled code; `diagnose` checks it uncompiled"
            )
            return None
        if not wanted:
            return None
        return Recorder(self._host.model, nonfinite=wanted is Recording.NONFINITE)

    def _intercepted(self, step: Step, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        interceptors: list[Interceptor] = []
        if step.recorder is not None:
            step.recorder.label(named_tensors(args[0], "batch"))
            interceptors.append(step.recorder)
        if self._patcher.treatments:
            interceptors.append(self._patcher)
        with compiler.eager() if self._patcher.treatments else nullcontext():
            return run_under(interceptors, partial(function, *args))

    def _read_and_check(self, optimizer: Optimizer, losses: list[Tensor]) -> None:
        self._has_seen_optimizer_step = True
        self._quiet_up_to.pop(id(optimizer), None)
        if self._host.ddp is not None and gradients.reduction_is_stuck(self._host):
            own = self._reader.read(optimizer, vote=False)
            if own is None or not self._crashes.rescue_reduction(own):
                return
        is_due = self._options.every_n_steps == 1 or self._count_towards_next_check(optimizer)
        has_news = self._crashes.has_news or bool(self._outbox.drafts)
        if not (is_due or self._reads_every_step or self.listeners or (has_news and self._host.ranks.size == 1)):
            return
        if (reading := self._reader.read(optimizer, losses, has_news=has_news)) is None:
            return
        for listener in self.listeners:
            listener(reading)
        for detector in self._observers:
            detector.observe(reading)
        if (
            is_due
            or reading.has_news
            or ((self._options.on_nonfinite != "warn" or self._options.save_bad_step) and NONFINITE in reading.verdicts)
        ):
            self._state.checks += 1
            if not reading.all_live or reading.has_news or self._calm.get(id(optimizer)) is not reading.names:
                self._check(reading)
        # On several ranks, what was posted just now goes out with the next vote.
        if reading.has_news or (self._outbox.drafts and self._host.ranks.size == 1):
            self._outbox.deliver()
        if self._may_leave_out_readings and not self.listeners:
            self._note_quiet(reading, losses)

    def _note_quiet(self, reading: GradientReading, losses: list[Tensor]) -> None:
        """Only after a step that would itself have passed, so that no model pays twice in every step."""
        optimizer = reading.optimizer
        if (
            id(optimizer) in self._calm
            and reading.loss is not None
            and are_plain([*map(_GRAD, self._host.parameters_of(optimizer)), *losses])
        ):
            highest_loss = min([sys.float_info.max, *(each.quiet_up_to(optimizer) for each in self._observers)])
            if reading.loss <= highest_loss:
                self._quiet_up_to[id(optimizer)] = highest_loss

    def _count_towards_next_check(self, optimizer: Optimizer) -> bool:
        """Count a step under `every_n_steps`, and say whether it is to be checked."""
        # Counted for each optimizer, or with two of them every second step would always be the same one's.
        steps_of, key = self._state.progress.steps_of, key_of(self._host, optimizer)
        count = steps_of[key] = steps_of.get(key, -1) + 1
        has_suspects = not self._calm and bool(self._state.lifecycle.at(Stage.SUSPECT, Stage.RECORDED))
        return count % self._options.every_n_steps == 0 or has_suspects

    def _check(self, reading: GradientReading) -> None:
        if not (reading.has_news and self._crashes.settle(reading)):
            for detector in self._detectors:
                if detector.check(reading):
                    break
        is_busy = self._repairer.has_trials or any(detector.is_busy for detector in self._detectors)
        self._calm = self._calm | {id(reading.optimizer): reading.names} if reading.all_live and not is_busy else {}
        if not self._calm:
            self._quiet_up_to.clear()
