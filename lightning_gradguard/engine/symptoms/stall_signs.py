"""The signs of each kind of stall in a model, its optimizers and its recorded steps. None of them looks at a weight."""

import math
import statistics
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard import compat
from lightning_gradguard.engine.readings import GradientReading
from lightning_gradguard.engine.steps import Step
from lightning_gradguard.engine.strays import Strays, strays_of
from lightning_gradguard.engine.symptoms.base import Parts
from lightning_gradguard.explain.stalls import made_in_step, reached_by, with_gradient
from lightning_gradguard.findings import Cause, Kind
from lightning_gradguard.record.graph import Record
from lightning_gradguard.report import optimizers
from lightning_gradguard.verdicts import LIVE, NONFINITE, read
from lightning_gradguard.weights import SAMPLED, is_measurable, sample

# The steps for which a weight has to stand still. A short first epoch at a rate of zero is over by then.
PATIENCE = 16
# An optimizer whose gradients pile up may be a rare one, so it has this long, or until the fit ends.
_RARE_OPTIMIZER_PATIENCE = 256
# Updates that round away are looked for in this many first steps at a steady rate. Later, weights may have converged.
_LOST_UPDATE_LOOKS = 4
# A weight is not sampled again while its update is this many times what its dtype could hold at the last look.
_FAR = 100
# Momentum of 0.9 makes a step ten times the gradient's.
_MOMENTUM_GAIN = 10
# A gradient this far below the others' is rounding noise, as that of a bias before a normalisation is.
_NOISE_SHARE = 1e-2


@dataclass(frozen=True)
class Stall:
    """Weights that will not move if the set-up is what it seems to be."""

    kind: Kind
    tensors: dict[str, Tensor]
    evidence: str
    fix: str
    patience: int = PATIENCE
    patience_at_end: int = PATIENCE // 2
    #: Whether it is about an optimizer, so that one weight which moves clears them all.
    is_of_optimizer: bool = False
    may_recur: bool = False
    #: Whether an optimizer of the user's own holds them, which may step rarely.
    is_excused: bool = False
    #: For weights that each step makes anew: the module that makes them, and the line.
    made_in: str = ""
    cause: Cause | None = None
    is_meant: bool = False


@dataclass
class _History:
    """What has been seen of one optimizer."""

    #: The recorded steps in a row in which its gradients were computed and gone at its step.
    cleared: int = 0
    #: Whether a backward pass was for it alone, and whether its gradients have been thrown away.
    has_own_loss: bool = False
    discards: bool = False
    last_gradient: weakref.ref[Tensor] | None = None
    #: Whether none of its parameters required grad at its last step, and whether a toggle was why.
    is_frozen: bool = False
    is_toggled_off: bool = False
    rates: list[float] = field(default_factory=list)
    steady_looks: int = 0
    #: The smallest update that each weight could hold, when it was last sampled.
    resolutions: dict[str, float] = field(default_factory=dict)
    steps: int = 0


class Signs:
    """Gathers the signs during one fit."""

    def __init__(self, parts: Parts) -> None:
        self._host, self._index, self._window, self._terms = parts.host, parts.index, parts.window, parts.host.terms
        self.readings: dict[int, GradientReading] = {}
        self._histories: dict[int, _History] = {}
        #: From the last record: the parameters that got a gradient, and whether the step asks autograd for any.
        self._recorded_live: set[str] = set()
        self._differentiates = True
        self._made: dict[str, tuple[int, Stall]] = {}

    def note_reading(self, reading: GradientReading, step: Step) -> None:
        """See a reading that is not healthy, or is of a recorded step."""
        history = self._history(reading.optimizer)
        history.is_frozen = not any(tensor.requires_grad for tensor in reading.parameters)
        history.is_toggled_off = history.is_frozen and any(map(self._host.is_toggled, reading.parameters))
        if step.recorder is None:
            return
        computed = with_gradient(step.recorder.record()).intersection(reading.trained())
        is_gone = bool(computed) and LIVE not in reading.verdicts and NONFINITE not in reading.verdicts
        history.cleared = history.cleared + 1 if is_gone else 0 if LIVE in reading.verdicts else history.cleared

    def note_record(self, record: Record, step: Step) -> None:
        if record.failure:
            return
        self._recorded_live = with_gradient(record)
        self._differentiates = any(call.op.differentiates for call in record.calls)
        waiting = [each for each in self._host.optimizers if not self._window.steps_of(each)]
        for names in (reached_by(loss, record) for loss in record.losses if waiting):
            for optimizer in waiting:
                self._history(optimizer).has_own_loss |= bool(names) and names <= set(
                    self._index.held_by(optimizer).names
                )
        earlier, self._made = self._made, {}
        for call in made_in_step(record):
            module = call.place.module or type(self._host.model).__name__
            evidence = "this line makes new weights in every step, which get a gradient and are then thrown away"
            cause = call.place.cause("unregistered", call.op, evidence)
            stall = Stall(
                "unregistered",
                {},
                evidence,
                "make the layer once, in `__init__`, and keep it as an attribute",
                made_in=module,
                cause=cause,
                is_meant=call.place.is_marked,
            )
            self._made[module] = earlier.get(module, (0, stall))[0] + 1, stall

    def stalls(self) -> Iterator[Stall]:
        self._index.refresh()
        strays = strays_of(self._host.model, self._host.optimizers, takes_plain_tensors=not self._differentiates)
        yield from self._unregistered(strays)
        yield from self._left_out(strays)
        for optimizer in self._host.optimizers:
            held = self._index.held_by(optimizer)
            if held.names:
                yield from self._of_optimizer(optimizer, dict(zip(held.names, held.parameters, strict=True)))

    def _history(self, optimizer: Optimizer) -> _History:
        return self._histories.setdefault(id(optimizer), _History())

    def _unregistered(self, strays: Strays) -> Iterator[Stall]:
        yield from (stall for records, stall in self._made.values() if records > 1)
        for holder, tensors in strays.by_holder.items():
            if live := _live(tensors):
                evidence, fix = optimizers.unregistered(holder.path, holder.form)
                yield Stall("unregistered", live, evidence, fix)

    def _left_out(self, strays: Strays) -> Iterator[Stall]:
        held = {name for optimizer in self._host.optimizers for name in self._index.held_by(optimizer).names}
        outside = {name: tensor for name, tensor in self._index.requiring_grad().items() if name not in held}
        if not outside or not any(self._index.held_by(optimizer).names for optimizer in self._host.optimizers):
            return
        modules = compat.modules_by_name(self._host.model)
        # A module in eval mode is a fixed part, such as a network that judges the output.
        outside = {
            name: tensor
            for name, tensor in outside.items()
            if getattr(modules.get(name.rpartition(".")[0]), "training", True)
        }
        live = {name: outside[name] for name in outside if name in self._recorded_live} | _live(outside)
        is_replaced = any(name not in self._index.by_name for name in held)
        evidence, fix = optimizers.left_out(self._terms, is_replaced)
        private = {name: tensor for name, tensor in live.items() if id(tensor) in strays.in_private_optimizers}
        yield Stall(
            "not_in_optimizer",
            {name: live[name] for name in outside if name in live and name not in private},
            evidence,
            fix,
        )
        yield Stall("not_in_optimizer", private, evidence, fix, is_excused=True)

    def _of_optimizer(self, optimizer: Optimizer, tensors: dict[str, Tensor]) -> Iterator[Stall]:
        history, steps, name = self._history(optimizer), self._window.steps_of(optimizer), optimizers.name_of(optimizer)
        has_stepped, history.steps = steps > history.steps, steps
        rates, earlier = optimizers.rates(optimizer), history.rates
        history.rates, reading = rates, self.readings.get(id(optimizer))
        whole: dict[str, Any] = {"is_of_optimizer": True, "may_recur": True}
        if not steps:
            if not optimizer.state:
                yield from self._never_stepped(optimizer, tensors, history)
        elif not has_stepped or reading is None:
            return
        elif history.is_frozen and LIVE not in reading.verdicts:
            yield Stall("frozen", tensors, *optimizers.frozen(name, self._terms, history.is_toggled_off), **whole)
        elif history.cleared > 1 and LIVE not in reading.verdicts:
            yield Stall("cleared_gradient", _trained(tensors), *optimizers.cleared(name, self._terms), **whole)
        elif rates and not any(rates) and len(rates) == len(optimizer.param_groups):
            yield Stall(
                "zero_learning_rate",
                _trained(tensors),
                *optimizers.zero_rate(
                    name, self._host.schedule_of(optimizer), self._terms, has_run=history.steady_looks > 0
                ),
                patience_at_end=PATIENCE,
                **whole,
            )
        elif (earlier and rates and max(rates) <= max(earlier)) or not earlier:
            history.steady_looks += 1
            if history.steady_looks <= _LOST_UPDATE_LOOKS:
                yield from self._lost_updates(optimizer, reading)

    def _never_stepped(self, optimizer: Optimizer, tensors: dict[str, Tensor], history: _History) -> Iterator[Stall]:
        live = {name: tensor for name, tensor in tensors.items() if name in self._recorded_live} | _live(tensors)
        if not live:
            return
        gradient = next(iter(live.values())).grad
        history.discards |= gradient is None or (
            history.last_gradient is not None and history.last_gradient() is not gradient
        )
        history.last_gradient = None if gradient is None else weakref.ref(gradient)
        patience = PATIENCE if history.discards and history.has_own_loss else _RARE_OPTIMIZER_PATIENCE
        position = next(index for index, each in enumerate(self._host.optimizers) if each is optimizer)
        yield Stall(
            "never_stepped",
            live,
            *optimizers.never_stepped(optimizers.name_of(optimizer), position),
            patience,
            is_of_optimizer=True,
        )

    def _lost_updates(self, optimizer: Optimizer, reading: GradientReading) -> Iterator[Stall]:
        # Another optimizer may keep what rounds away, and add it later.
        if not type(optimizer).__module__.startswith("torch.optim") or isinstance(optimizer, torch.optim.LBFGS):
            return
        groups = {id(tensor): group for group in optimizer.param_groups for tensor in group["params"]}
        rows = zip(reading.names, reading.parameters, reading.verdicts, reading.norms, strict=True)
        live = [
            (name, tensor, norm / tensor.numel() ** 0.5)
            for name, tensor, verdict, norm in rows
            if verdict == LIVE and id(tensor) in groups
        ]
        typical = statistics.median(size for *_, size in live) if live else 0.0
        is_plain, steps = isinstance(optimizer, torch.optim.SGD), {}
        for name, tensor, size in live:
            group = groups[id(tensor)]
            rate = next(iter(optimizers.rates(optimizer, [group])), 0.0)
            # A rate below the one that a scheduler started from is a warmup's.
            if (
                rate
                and rate >= float(group.get("initial_lr", 0)) / 2
                and (size >= _NOISE_SHARE * typical or not is_plain)
                and is_measurable(tensor)
            ):
                steps[name] = tensor, rate * (_MOMENTUM_GAIN * size if is_plain else 1.0)
        known = self._history(optimizer).resolutions
        near = {name: tensor for name, (tensor, step) in steps.items() if step < _FAR * known.get(name, math.inf)}
        for (name, tensor), norm in zip(near.items(), read(list(map(sample, near.values()))).norms, strict=True):
            known[name] = torch.finfo(tensor.dtype).eps * norm / min(tensor.numel(), SAMPLED) ** 0.5
        lost = {name: tensor for name, tensor in near.items() if steps[name][1] < known[name]}
        for dtype in dict.fromkeys(tensor.dtype for tensor in lost.values()):
            own = {name: tensor for name, tensor in lost.items() if tensor.dtype == dtype}
            # In float32, plain SGD leaves a weight with a faint gradient where it is in many a model that trains.
            if not is_plain or torch.finfo(dtype).bits < 32 or len(own) >= len(steps) / 2:
                yield Stall("lost_update", own, *optimizers.lost_update(optimizer, dtype, self._terms))


def _trained(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor.requires_grad} or tensors


def _live(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those that hold a gradient now. Nothing clears that of a tensor which no optimizer has."""
    holding = {name: tensor for name, tensor in tensors.items() if tensor.grad is not None}
    verdicts = read([tensor.grad for tensor in holding.values()]).verdicts if holding else []
    return {name: tensor for (name, tensor), verdict in zip(holding.items(), verdicts, strict=True) if verdict >= LIVE}
