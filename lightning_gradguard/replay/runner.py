"""Runs a step again behind the shield, under any interceptors, and returns the verdicts on its gradients."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradguard import compat
from lightning_gradguard.record.graph import Record
from lightning_gradguard.record.intercept import Interceptor, run_under
from lightning_gradguard.record.recorder import Recorder
from lightning_gradguard.replay.rng import RandomState
from lightning_gradguard.replay.shield import Shield
from lightning_gradguard.replay.stand_ins import GradientWasFreed
from lightning_gradguard.replay.undo import Refused
from lightning_gradguard.verdicts import LIVE, NONFINITE

# Kernels with atomics give norms that differ by less than this from one run to the next.
_SAME_NORM = 1e-5
Change = Callable[[], Sequence[Interceptor]]


@dataclass(frozen=True)
class NoReplay:
    """Stands where a replay or its outcome would, when there is none."""

    #: A clause for the message.
    reason: str
    #: Whether the shield stopped it, rather than an error of its own.
    is_refusal: bool = False


@dataclass
class Outcome:
    """What a replay gave. `grads` is empty unless the gradients were kept."""

    verdicts: dict[str, int]
    norms: dict[str, float]
    losses: list[Tensor]
    grads: dict[str, Tensor | None]
    #: The error of a backward pass that met something without a derivative.
    backward_error: RuntimeError | None = None

    def live(self, names: Collection[str]) -> list[str]:
        return [name for name in names if self.verdicts.get(name) == LIVE]

    def gained(self, names: Collection[str], baseline: "Outcome") -> list[str]:
        """The parameters that have a gradient here which they did not have in `baseline`."""
        now, before = self.norms, baseline.norms
        return [name for name in self.live(names) if not math.isclose(now[name], before[name], rel_tol=_SAME_NORM)]

    def nonfinite(self, names: Collection[str]) -> list[str]:
        return [name for name in names if self.verdicts.get(name) == NONFINITE]


class CaughtUp(BaseException):
    """The replay has come as far as the real step. Not an `Exception`, which the step might catch."""


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """Takes the place of a method that logs or writes."""


def stopping_after(calls: int) -> Callable[[], None]:
    """A function that ends the replay when it is called for that many times. With 0 it never does."""

    def count() -> None:
        nonlocal calls
        if not (calls := calls - 1):
            raise CaughtUp

    return count


class Run:
    """What the step's own code needs in order to run as a replay."""

    def __init__(self, shield: Shield, interceptors: Sequence[Interceptor]) -> None:
        self.shield, self._interceptors = shield, [*interceptors, shield.stand_ins]
        #: Whether anything alters the gradients.
        self.is_changed = not all(isinstance(each, Recorder) for each in interceptors)
        self.losses: list[Tensor] = []
        self.backward_error: RuntimeError | None = None

    def forward(self, step: Callable[[], Any]) -> Any:
        return run_under(self._interceptors, step)

    def label(self, tensors: Any) -> None:
        for interceptor in self._interceptors:
            if isinstance(interceptor, Recorder):
                interceptor.label(tensors)

    def backward(self, loss: Tensor, scale: float = 1.0, *args: Any, **kwargs: Any) -> None:
        with compat.without_modes():
            # A copy, since the loss may be a tensor of the model's that is put back afterwards.
            self.losses.append(loss.detach().clone())
            for interceptor in reversed(self._interceptors):
                loss = interceptor.at_loss(loss)
            scaled = loss * scale if scale != 1 else loss
        try:
            if scaled.requires_grad:
                self.shield.backward(partial(scaled.backward, *args, **kwargs))
        except RuntimeError as error:
            if not compat.lacks_derivative(error):
                raise
            self.backward_error = error.with_traceback(None)


@dataclass
class Replay:
    """One batch's forward and backward pass, ready to run again.

    Args:
        model: The model.
        step: Runs the forward and backward pass through the `Run` that it is given.
        rng: The random state from before the step.
        standing: Makes the interceptors that the real step ran under.
        gathered_parameters: The whole value of each sharded parameter, by `id`.
        for_use: Whether the gradients are to be used, and so have to be the true ones.
        keep_gradients: Whether to keep the gradients, rather than free each once it has its verdict.
        heals_buffers: Whether to replace NaN and +inf in the buffers first.
    """

    model: nn.Module
    step: Callable[[Run], None]
    rng: RandomState
    standing: Change = tuple
    gathered_parameters: Mapping[int, Tensor] = field(default_factory=dict)
    for_use: bool = False
    keep_gradients: bool = False
    heals_buffers: bool = False
    #: What the unchanged step gives, once it has run.
    _baseline: Outcome | NoReplay | None = None

    def baseline(self) -> Outcome | NoReplay:
        if self._baseline is None:
            self._baseline = self.attempt(self.standing)
        return self._baseline

    def attempt(self, change: Change) -> Outcome | NoReplay:
        """Run it. `change` gives the interceptors; it is called behind the shield, where it may edit the model."""
        if isinstance(self._baseline, NoReplay):
            return self._baseline
        try:
            return self._run(change, strict=True)
        except Refused as refusal:
            return _refused(str(refusal))
        except Exception as error:
            return NoReplay(f"the replay that would test it failed with {error!r}")

    def under(self, make: Callable[[nn.Module], Interceptor]) -> Outcome | NoReplay:
        """Run it with one more interceptor, which is made anew if the replay has to start again."""
        return self.attempt(lambda: [*self.standing(), make(self.model)])

    def recorded(
        self, nonfinite: bool = False, may_raise: bool = False, is_first_run: bool = False
    ) -> tuple[Record, Outcome | None] | NoReplay:
        """Record it. With `may_raise`, a step that raises is recorded as far as it gets, and has no outcome.

        A step that has not run yet is not stopped for what it changes, and its errors are passed on.
        """
        recorders: list[Recorder] = []

        def start() -> list[Interceptor]:
            recorders.append(Recorder(self.model, nonfinite))
            return [recorders[-1], *self.standing()]

        outcome = self._run(start, strict=False) if is_first_run else self.attempt(start)
        self._baseline = self._baseline or outcome
        if not isinstance(outcome, NoReplay):
            return recorders[-1].record(), outcome
        return (recorders[-1].record(), None) if may_raise and recorders and not outcome.is_refusal else outcome

    def _run(self, change: Change, strict: bool) -> Outcome:
        shield = Shield(self.model, self.gathered_parameters, strict, self.for_use, self.keep_gradients)
        try:
            with self.rng.rewound():
                return shield.run(lambda: self._shielded(shield, change))
        except GradientWasFreed:
            self.keep_gradients = True
        finally:
            if shield.undo.refusal is not None and not strict:
                self._baseline = _refused(shield.undo.refusal)
        return self._run(change, strict)

    def _shielded(self, shield: Shield, change: Change) -> Outcome:
        parameters = compat.parameters_by_name(self.model)
        if self.heals_buffers:
            for table in map(compat.own_buffers, self.model.modules()):
                for name, buffer in list(table.items()):
                    if buffer is not None and holds_nan(buffer):
                        shield.undo.set_item(table, name, buffer.nan_to_num(1.0, 1.0, -torch.inf))
        run = Run(shield, change())
        self.step(run)
        kept = {name: tensor.grad for name, tensor in parameters.items()} if self.keep_gradients or self.for_use else {}
        reading = shield.stand_ins.reading(list(parameters.values()))
        verdicts = dict(zip(parameters, reading.verdicts, strict=True))
        norms = dict(zip(parameters, reading.norms, strict=True))
        return Outcome(verdicts, norms, run.losses, kept, run.backward_error)


def holds_nan(buffer: Tensor) -> bool:
    """Plus infinity counts too. Minus infinity does not, since masks are made of it."""
    is_readable = buffer.is_floating_point() and buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer)
    return is_readable and buffer.numel() > 0 and not buffer.max() < torch.inf


def _refused(what: str) -> NoReplay:
    return NoReplay(f"no replay tested it, since the step {what}", is_refusal=True)
