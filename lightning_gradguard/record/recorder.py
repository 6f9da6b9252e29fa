"""Records the data flow of a step as it runs, without changing it."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradguard import compat
from lightning_gradguard.compat import interpreter
from lightning_gradguard.nested import plain, tensors_in
from lightning_gradguard.record.closing import copies_of, freeze
from lightning_gradguard.record.graph import Call, Edge, Positions, Record, Role, Sort, Value
from lightning_gradguard.record.intercept import Interceptor, Region, Routed
from lightning_gradguard.record.nodes import CAPTURED, Joiner, summary
from lightning_gradguard.record.ops import FIRST, TABLE, Op, Slot, op_named
from lightning_gradguard.record.places import Place, is_optimizer_call, is_sharding_call
from lightning_gradguard.record.python_values import link_python_values
from lightning_gradguard.record.spellings import Spelling, by_name, spelling_of

# A record takes about 3 KiB for each call.
MAX_CALLS = 1_000_000
#: A tensor among the arguments of a call: its slot, itself, and its value, version and node before the call.
_Argument = tuple[Slot, Tensor, Value, int, Any]


@dataclass(slots=True)
class _Memory:
    """What was last put into a piece of memory, and how often it has been edited."""

    owner: weakref.ref[object]
    value: Value
    edits: int = 0
    #: Whether the last edit was an optimizer's, through another tensor such as `.data`.
    by_optimizer: bool = False


class Recorder(Interceptor):
    """Builds a `Record`. A failure of its own ends the record, never the step.

    Args:
        model: The model whose modules, parameters and buffers get names.
        nonfinite: Whether to keep the positions of NaN and inf, which costs memory and host transfers.
    """

    def __init__(self, model: nn.Module, nonfinite: bool = False) -> None:
        super().__init__(model)
        self._locates_nonfinite = nonfinite
        self._step_calls: list[Call] = []
        self.losses: list[Value] = []
        self._parameter_values: dict[str, list[Value]] = {}
        self._edited: set[str] = set()
        self._failure: str | None = None
        self._closed: tuple[object, Record] | None = None
        self._joiner = Joiner(self._value_of, nonfinite)
        #: Where new calls go: to those of the step, or to the body of an `autograd.Function`.
        self._calls = self._step_calls
        self._bound: dict[int, tuple[weakref.ref[Tensor], Value, int, _Memory]] = {}
        self._memory: dict[int, _Memory] = {}
        self._parameters = {id(tensor): compat.plain_name(name) for name, tensor in model.named_parameters()}
        buffers = compat.buffers_by_name(model)
        self._labels: dict[int, tuple[Role, str]] = {id(tensor): ("buffer", name) for name, tensor in buffers.items()}
        self._is_sharded = any(map(compat.is_sharded, model.parameters()))
        self._regions: list[Region] = []
        self._first_pass: Iterator[Call] | None = None

    def record(self) -> Record:
        """A frozen record of the step so far. It is the same object until the step goes on."""
        progress = len(self._step_calls), len(self.losses), self._joiner.hooks_run, self._failure
        if self._closed is None or self._closed[0] != progress:
            self._closed = progress, self._close()
        return self._closed[1]

    def _close(self) -> Record:
        parameters = [value for values in self._parameter_values.values() for value in values]
        copies = copies_of([*self._step_calls, *self.losses, *parameters])
        calls, losses = [copies[call] for call in self._step_calls], [copies[loss] for loss in self.losses]
        trained = [copies[value] for value in parameters if value.tracked]
        inferred = [] if self._failure else link_python_values(calls, losses, trained)
        freeze([*copies.values(), *inferred])
        named = {name: tuple(copies[value] for value in values) for name, values in self._parameter_values.items()}
        facts = frozenset(self._edited), self._failure, self._locates_nonfinite
        return Record((*calls, *inferred), tuple(losses), MappingProxyType(named), *facts)

    def label(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Name the entries of the batch."""
        self._labels.update({id(tensor): ("batch", name) for name, tensor in tensors})

    def at_loss(self, loss: Tensor) -> Tensor:
        with self._contained():
            self.losses.append(self._value_of(loss))
        return loss

    def intercept(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        spelling = spelling_of(func, kwargs)
        if spelling.op.describes or self._failure or (self._is_sharded and is_sharding_call()):
            return func(*args, **kwargs)
        if func is Tensor.backward or func is torch.autograd.backward:
            for loss in tensors_in(args[:1]):
                self.at_loss(loss)
            return func(*args, **kwargs)
        # Not `_contained`, since this runs for every call and a generator costs more than the rest of it.
        arguments: list[_Argument] = []
        try:
            with compat.without_modes():
                named = by_name(func, args, kwargs)
                for slot, tensor in _tensors(func, named, spelling):
                    arguments.append((slot, tensor, self._value_of(tensor), compat.version(tensor), tensor.grad_fn))
        except Exception as error:
            self._fail(error)
        if type(func) is Routed or spelling.op.differentiates:
            result, body = self._run(func, args, kwargs)
        else:
            result, body = func(*args, **kwargs), []
        if not self._failure:
            try:
                with compat.without_modes():
                    if spelling.op.one_per_argument:
                        for argument, own in zip(arguments, result, strict=True):
                            self._note(func, spelling, {}, [argument], own, body)
                    else:
                        self._note(func, spelling, named, arguments, result, body)
            except Exception as error:
                self._fail(error)
        return result

    def follows(self, region: Region) -> bool:
        # A non-reentrant checkpoint keeps the graph of its first pass, which is already hooked.
        return region.reentrant

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        outer, start = self._first_pass, len(self._calls)
        if region.recomputing:
            self._first_pass = iter(region.notes.get(id(self), ()))
        self._regions.append(region)
        try:
            yield
        finally:
            self._regions.pop()
            self._first_pass = outer
            if not region.recomputing:
                region.notes[id(self)] = [call for call in self._calls[start:] if not call.implicit]

    def leave(self, region: Region, result: Any) -> None:
        with self._contained():
            for tensor in tensors_in(result):
                if (value := self._bound_value(tensor)) is not None:
                    self._joiner.mark(tensor, value)

    @contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            with compat.without_modes():
                yield
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if interpreter.is_from_signal_handler(error):
            raise error
        self._failure = f"recording failed with {error!r}"

    def _run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Call]]:
        if func is torch.autograd.grad:
            self._joiner.listening = False
            try:
                return func(*args, **kwargs), []
            finally:
                self._joiner.listening = True
        if not _is_custom(func) or self._first_pass is not None:
            return func(*args, **kwargs), []
        # The body is kept aside: its gradient is whatever `backward` says, but a NaN may be born in it.
        outer, self._calls = self._calls, []
        try:
            with self:
                return func.direct(*args, **kwargs), self._calls
        finally:
            self._calls = outer

    def _note(
        self,
        func: Any,
        spelling: Spelling,
        named: dict[Slot, Any],
        arguments: list[_Argument],
        result: Any,
        body: list[Call],
    ) -> None:
        op, is_custom = spelling.op, _is_custom(func)
        edited, given = {}, set()
        for _, tensor, _, version, _ in arguments:
            given.add(id(tensor))
            if compat.version(tensor) != version:
                edited[id(tensor)] = tensor
        if op.rebinds and spelling.in_place:
            edited = {id(named[FIRST]): named[FIRST]}
        made = dict(edited)
        for tensor in tensors_in(result):
            if is_custom or id(tensor) not in given:
                made[id(tensor)] = tensor
        if not made and not op.to_python:
            return

        results, in_place = list(made.values()), bool(edited)
        inputs: list[Edge] = []
        call = Call(op, self.locator.here(), inputs, (), torch.is_grad_enabled(), in_place)
        for slot, tensor, value, _, node in arguments:
            # An edit that autograd does not see leaves the tensor where it was in the graph.
            kept = id(tensor) in edited and tensor.requires_grad and tensor.grad_fn is node
            is_view = id(tensor) in edited and id(compat.view_base(tensor)) in edited and tensor.grad_fn is not node
            if kept or (op.reads(slot, in_place) and not is_view):
                inputs.append(Edge(slot, value, kept))
        if op.reads_nothing:
            call.inspects = tuple(argument[2] for argument in arguments)
        if is_custom:
            call.function = func.owner
            inputs += _captured_by(body, call)
            for inner in body:
                inner.within = call
        call.arguments = {slot: plain(item) for slot, item in named.items() if not isinstance(item, Tensor)}
        call.nonfinite_slope, self._joiner.nonfinite_slope = self._joiner.nonfinite_slope, None
        if self._first_pass is not None:
            self._repeat(call, results)
        else:
            self._add(call, results, edited)

    def _add(self, call: Call, results: list[Tensor], edited: dict[int, Tensor]) -> None:
        if len(self._calls) >= MAX_CALLS:
            self._failure = f"the step has more than {MAX_CALLS:,} operations, where tracing stops"
            return
        call.outputs = [self._new_value(tensor, call) for tensor in results]
        for tensor, value in zip(results, call.outputs, strict=True):
            value.is_unregistered = type(tensor) is nn.Parameter and id(tensor) not in self._parameters
            if call.op.normalises and _may_be_unit(call, tensor):
                value.magnitudes = summary(_magnitudes(call, tensor.detach()))
            if call.function:
                value.inner = self._bound_value(tensor)
            if id(tensor) in edited and id(tensor) in self._parameters and not is_optimizer_call():
                self._edited.add(self._parameters[id(tensor)])
        self._joiner.join(call, results)
        for tensor, value in zip(results, call.outputs, strict=True):
            self._bind(tensor, value, edit=id(tensor) in edited)
        if not results:
            call.outputs = [Value("python", call=call)]
        call.checkpoint = self._regions[0].place if self._regions else None
        if self._regions and not call.grad_enabled:
            self._assume_recomputation(call)
        self._calls.append(call)

    def _assume_recomputation(self, call: Call) -> None:
        """A reentrant checkpoint first runs under `no_grad`. If it joins the graph, it will run again with one."""
        if not self._regions[0].joined:
            call.in_cut_checkpoint = True
            return
        call.grad_enabled = True
        for edge in call.inputs:
            edge.linked = edge.value.tracked and not call.op.detaches
        for value in call.outputs:
            value.tracked = value.sort == "float" and any(edge.linked for edge in call.inputs)

    def _repeat(self, call: Call, results: list[Tensor]) -> None:
        """Hook the graph of a recomputed call on behalf of its first pass."""
        first = next(self._first_pass or iter(()), None)
        if first is None or first.op.name != call.op.name or len(first.outputs) != len(results):
            return
        first.grad_enabled = call.grad_enabled
        for tensor, value in zip(results, first.outputs, strict=True):
            value.tracked = tensor.requires_grad
        # The inputs are fresh copies, so they are matched by position.
        twins = {again.value: edge for again, edge in zip(call.inputs, first.inputs, strict=False)}
        for edge in first.inputs:
            edge.linked = False
        self._joiner.join(first, results, twins)
        for tensor, value in zip(results, first.outputs, strict=True):
            self._bind(tensor, value)

    def _value_of(self, tensor: Tensor) -> Value:
        bound = self._bound.get(id(tensor))
        value = bound[1] if bound is not None and bound[0]() is tensor else None
        if bound is not None and value is not None and value.tracked and bound[2] == bound[3].edits:
            return value
        memory = self._memory_of(compat.memory_owner(tensor))
        function = compat.function_of(tensor.grad_fn)
        if function is not None and self._joiner.marked(tensor) is None and not (value and value.tracked):
            return self._after_unseen_apply(tensor, function, value)
        if value is not None and (memory is None or memory.edits == self._bound[id(tensor)][2]):
            return value
        if value is not None and memory is not None:
            return self._after_edit(tensor, value, memory)
        if (value := self._joiner.marked(tensor)) is not None:
            return self._bind(tensor, value)
        name = self._parameter_name(tensor)
        if tensor.grad_fn is not None:
            return self._infer(op_named("untraced code"), tensor, [])
        if name is None and memory is not None and memory.value.call is not None:
            return self._infer(TABLE["tensor"], tensor, [Edge(FIRST, memory.value)])
        value = self._new_value(tensor, None)
        if name is None:
            value.role, value.name = self._labels.get(id(tensor), (None, None))
        else:
            value.role, value.name = "parameter", name
            self._parameter_values.setdefault(name, []).append(value)
        return self._bind(tensor, value)

    def _after_unseen_apply(self, tensor: Tensor, function: type, inner: Value | None) -> Value:
        """From torch 2.14 on, an `apply` that was bound to a name earlier shows only in its body and its node."""
        place = inner.call.place.outside(getattr(function, "forward")) if inner and inner.call else None  # noqa: B009
        value = self._infer(op_named(function.__name__), tensor, [], place)
        assert value.call is not None
        value.inner, value.call.function = inner, function
        return value

    def _after_edit(self, tensor: Tensor, old: Value, memory: _Memory) -> Value:
        """The new value of a tensor whose memory was edited through another tensor."""
        if id(tensor) in self._parameters and not memory.by_optimizer:
            self._edited.add(self._parameters[id(tensor)])
        base, written = compat.view_base(tensor), memory.value
        if base is not None:
            return self._infer(TABLE["view"], tensor, [Edge(FIRST, self._value_of(base))])
        edges = [Edge(FIRST, old, linked=tensor.requires_grad), Edge(1, written)]
        op, place = (written.call.op, written.call.place) if written.call else (TABLE["copy"], None)
        return self._infer(op, tensor, edges, place)

    def _infer(self, op: Op, tensor: Tensor, inputs: list[Edge], place: Place | None = None) -> Value:
        call = Call(op, place or self.locator.here(), inputs, implicit=True)
        call.outputs = [self._new_value(tensor, call)]
        self._bind(tensor, call.outputs[0])
        self._joiner.join(call, [tensor])
        if self._first_pass is None:
            self._step_calls.append(call)
        return call.outputs[0]

    def _parameter_name(self, tensor: Tensor) -> str | None:
        if id(tensor) not in self._parameters and isinstance(tensor, nn.Parameter):
            # FSDP puts gathered copies in the place of the parameters while their module runs.
            for prefix, module in self.locator.modules.items():
                for name, parameter in compat.own_parameters(module).items():
                    self._parameters.setdefault(id(parameter), f"{prefix}.{name}".lstrip("."))
        return self._parameters.get(id(tensor)) if isinstance(tensor, nn.Parameter) else None

    def _new_value(self, tensor: Tensor, call: Call | None) -> Value:
        value = Value(_sort(tensor), tensor.dtype, tensor.requires_grad, summary(tensor), call)
        value.shape = () if tensor.is_nested else tuple(tensor.shape)
        if self._locates_nonfinite and not value.finite and tensor.layout == torch.strided and not tensor.is_nested:
            value.nonfinite_at = Positions(compat.local_part(tensor))
        return value

    def _bound_value(self, tensor: Tensor) -> Value | None:
        bound = self._bound.get(id(tensor))
        return bound[1] if bound is not None and bound[0]() is tensor else None

    def _memory_of(self, owner: object) -> _Memory | None:
        memory = self._memory.get(id(owner))
        return memory if memory is not None and memory.owner() is owner else None

    def _bind(self, tensor: Tensor, value: Value, edit: bool = False) -> Value:
        owner = compat.memory_owner(tensor)
        memory = self._memory_of(owner)
        if memory is None:
            memory = self._memory[id(owner)] = _Memory(weakref.ref(owner), value)
        elif edit and memory.value.call is not value.call:
            memory.value, memory.edits = value, memory.edits + 1
            memory.by_optimizer = not torch.is_grad_enabled() and is_optimizer_call()
        self._bound[id(tensor)] = (weakref.ref(tensor), value, memory.edits, memory)
        return value


def _may_be_unit(call: Call, result: Tensor) -> bool:
    if not result.requires_grad or result.is_nested:
        return False
    if call.op.normalises == "ratio":
        return len(call.inputs) == 2 and all(edge.value.tracked for edge in call.inputs)
    return call.op.normalises == "rows" or (call.op.normalises == "features" and result.shape[-1] == 1)


def _magnitudes(call: Call, result: Tensor) -> Tensor:
    """An element that a mask has set to zero before the normalisation takes no part in it."""
    maker = call.inputs[0].value.call
    may_mask = maker is not None and (maker.op.scales or maker.op.selects or maker.op.writes_at_indices)
    is_masked = may_mask and call.op.normalises != "features"
    return result.abs().masked_fill(result == 0, 1) if is_masked else result.abs()


def _is_custom(func: Any) -> bool:
    return type(func) is Routed and isinstance(func.owner, type)


def _tensors(func: Any, named: dict[Slot, Any], spelling: Spelling) -> list[tuple[Slot, Tensor]]:
    slots = list(named.items())
    if type(func) is Routed and isinstance(func.owner, nn.Module):
        slots.append((CAPTURED, list(func.owner.parameters())))
    if spelling.in_place and isinstance(named.get(FIRST), Tensor):
        # Autograd files an edit of a view under its base.
        slots.append((CAPTURED, compat.view_base(named[FIRST])))
    found = []
    for slot, arg in slots:
        if isinstance(arg, Tensor):
            found.append((slot, arg))
        elif type(arg) not in (int, float):
            found += [(slot, tensor) for tensor in tensors_in(arg)]
    return found


def _captured_by(body: list[Call], call: Call) -> list[Edge]:
    """The tracked values that an `autograd.Function` reads without taking them as arguments."""
    known = {edge.value for edge in call.inputs} | {value for inner in body for value in inner.outputs}
    read = dict.fromkeys(edge.value for inner in body for edge in inner.inputs)
    return [Edge(CAPTURED, value) for value in read if value.tracked and value not in known]


def _sort(tensor: Tensor) -> Sort:
    if tensor.is_floating_point() or tensor.is_complex():
        return "float"
    return "bool" if tensor.dtype == torch.bool else "int"
