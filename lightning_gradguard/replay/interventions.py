"""The changes that a proof makes to one operation of a replay."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradguard import compat
from lightning_gradguard.explain.cuts import Cut
from lightning_gradguard.explain.fault import Fault
from lightning_gradguard.explain.paths import hops
from lightning_gradguard.nested import map_tensors, tensors_in
from lightning_gradguard.record.graph import Call
from lightning_gradguard.record.intercept import Interceptor, Routed
from lightning_gradguard.record.ops import FIRST, Slot
from lightning_gradguard.record.spellings import by_name, slots_of, spelling_of

# Finite, and inside the domain of a logarithm, a root and a divisor alike, also as `1 - x`.
_HARMLESS = 0.5
# Beside the values that overflowed there are some that almost did, and would in the next operation.
_LARGE = 1e4


class _Across(torch.autograd.Function):
    """Zeros that hand any gradient at all on to `sources`."""

    @staticmethod
    def forward(ctx: Any, on_arrival: Callable[[], None], like: Tensor, *sources: Tensor) -> Tensor:
        ctx.on_arrival = on_arrival
        ctx.layouts = [(source.shape, source.dtype, source.device) for source in sources]
        return torch.zeros_like(like)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        arrived = bool(grad.ne(0).any())
        if arrived:
            ctx.on_arrival()
        # An uneven pattern, since a softmax or a normalisation further up would cancel an even one.
        patterns = [
            torch.arange(1, shape.numel() + 1).sin().view(shape).to(device, dtype)
            for shape, dtype, device in ctx.layouts
        ]
        return None, None, *[pattern * arrived for pattern in patterns]


class Bridge(Interceptor):
    """Carries a gradient across the leading cuts of each fault: from where a cut's result is used, back to its input.

    The faults are kept apart, so that one replay can test many. Each whose cut a gradient reaches joins `crossed`.
    """

    def __init__(self, model: nn.Module, faults: Iterable[Fault], crossed: set[Fault]) -> None:
        super().__init__(model)
        self._crossed = crossed
        self._starts: dict[str, dict[tuple[Slot, Fault], None]] = {}
        self._ends: dict[str, dict[tuple[Slot, Fault], None]] = {}
        self._ops: set[str] = set()
        self._ending_at_loss: dict[Fault, None] = {}
        self._sources: dict[Fault, dict[int, Tensor]] = {}
        self._calls: dict[tuple[str, Slot, Fault], tuple[int, int]] = {}
        for fault in faults:
            self._sources[fault] = {}
            for cut in (cut for cuts in fault.paths for cut in cuts if cut.line == cuts[0].line):
                self._span(cut, fault)

    def _span(self, cut: Cut, fault: Fault) -> None:
        start = cut.hops[0]
        while start.call.implicit and start.edge.value.call is not None and start.edge.value.call.inputs:
            call = start.edge.value.call
            start = start._replace(call=call, edge=next((e for e in call.inputs if e.value.tracked), call.inputs[0]))
        self._starts.setdefault(start.call.site, {})[start.edge.slot, fault] = None
        self._ops.add(start.call.op.name)
        end = next((hop for hop in hops(cut.hops[-1].rest) if not hop.call.implicit and hop.call.grad_enabled), None)
        if end is None:
            self._ending_at_loss[fault] = None
        else:
            self._ends.setdefault(end.call.site, {})[end.edge.slot, fault] = None
            self._ops.add(end.call.op.name)

    def intercept(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op, in_place, _ = spelling_of(func, kwargs)
        if op.name not in self._ops:
            return func(*args, **kwargs)
        site = self.locator.here().site(op)
        positional, slots = slots_of(func, args, kwargs)[: len(args)], by_name(func, args, kwargs)
        for slot, fault in self._ends.get(site, ()):
            if not self._is_due(site, slot, fault):
                continue
            if in_place and slot not in slots.keys() - {FIRST}:
                args[0].add_(self._across(fault, args[0]))
            elif slot in slots:
                slots[slot] = map_tensors(slots[slot], partial(self._with_bridge, fault))
        for slot, fault in self._starts.get(site, ()):
            owner = func.owner if isinstance(func, Routed) and isinstance(func.owner, nn.Module) else None
            given = slots.get(slot, list(owner.parameters()) if owner else args)
            with torch.enable_grad():
                sources = [x.clone() if in_place else x for x in tensors_in(given) if x.requires_grad]
            self._sources[fault].update({id(source): source for source in sources})
        if site in self._starts and op.derivative_raises:
            slots = map_tensors(slots, Tensor.detach_ if in_place else Tensor.detach)
        if site in self._starts and op.differentiates:
            slots["retain_graph"] = True
        return func(*[slots[slot] for slot in positional], **{name: slots[name] for name in kwargs})

    def at_loss(self, loss: Tensor) -> Tensor:
        for fault in self._ending_at_loss:
            loss = self._with_bridge(fault, loss)
        return loss

    def _is_due(self, site: str, slot: Slot, fault: Fault) -> bool:
        """A site in a loop is bridged whenever the cut has run again, and otherwise on its 1st, 2nd, 4th... call."""
        sources, (seen, calls) = len(self._sources[fault]), self._calls.get((site, slot, fault), (0, 0))
        calls = calls + 1 if sources == seen else 1
        self._calls[site, slot, fault] = sources, calls
        return calls.bit_count() == 1

    def _with_bridge(self, fault: Fault, tensor: Tensor) -> Tensor:
        return tensor + self._across(fault, tensor) if tensor.is_floating_point() else tensor

    def _across(self, fault: Fault, like: Tensor) -> Tensor:
        sources = self._sources[fault].values()
        zeros: Tensor = compat.raw_apply(_Across, partial(self._crossed.add, fault), like.detach(), *sources)
        return zeros


class Nudge(Interceptor):
    """Hands Python other numbers than the tensors hold, to see whether the loss depends on them."""

    def __init__(self, model: nn.Module, calls: Iterable[Call], direction: int) -> None:
        super().__init__(model)
        self._sites, self._direction = {call.site for call in calls}, direction

    def intercept(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = spelling_of(func, kwargs).op
        if not op.to_python or self.locator.here().site(op) not in self._sites:
            return func(*args, **kwargs)
        x = args[0].detach()
        if x.is_floating_point():
            # Large and uneven, so that a threshold or a ranking further on gives way too.
            x = x + self._direction * 3 * (1 + x.abs()) * (0.2 + torch.linspace(1, 0, x.numel()).view_as(x).to(x))
        elif x.dtype == torch.bool:
            x = ~x
        else:
            x = x + self._direction * (torch.arange(x.numel()) % 2 == 0).view_as(x).to(x)
        return func(x, *args[1:], **kwargs)


class NanFilter(Interceptor):
    """Keeps NaN and inf from leaving the calls that a finding blames."""

    def __init__(self, model: nn.Module, faults: Iterable[Fault]) -> None:
        super().__init__(model)
        self._kinds: dict[str, str] = {}
        self._ops: set[str] = set()
        for fault in faults:
            calls: list[Call] = fault.leaks or fault.culprits
            self._kinds.update({call.site: fault.cause.kind for call in calls})
            self._ops.update(call.op.name for call in calls)

    def intercept(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op, in_place, _ = spelling_of(func, kwargs)
        kind = self._kinds.get(self.locator.here().site(op)) if op.name in self._ops else None
        if kind is None:
            return func(*args, **kwargs)
        if kind.startswith("nonfinite"):
            if in_place:
                args[0].copy_(_cleaned(args[0]))
            first = args[:1] if in_place else ()
            args, kwargs = map_tensors((args[len(first) :], kwargs), _cleaned)
            args = (*first, *args)
            return func(*args, **kwargs)

        target = args[0] if in_place else None
        args, kwargs = map_tensors((args, kwargs), _filtering_gradient)
        result = func(*args, **kwargs)
        if kind == "invalid_operation":
            result = map_tensors(result, lambda x: x.where(x.abs() < _LARGE, _HARMLESS) if x.is_floating_point() else x)
        if target is None or (target is args[0] and result is None):
            return result
        return target.copy_(args[0] if result is None else result)


def _cleaned(tensor: Tensor) -> Tensor:
    is_finite = not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.isfinite().all()
    return tensor if is_finite else tensor.nan_to_num(_HARMLESS, _HARMLESS, _HARMLESS)


def _filtering_gradient(tensor: Tensor) -> Tensor:
    if not tensor.requires_grad or not torch.is_grad_enabled():
        return tensor
    twin = tensor.clone()
    twin.register_hook(lambda grad: None if grad is None else grad.nan_to_num(0.0, 0.0, 0.0))
    return twin
