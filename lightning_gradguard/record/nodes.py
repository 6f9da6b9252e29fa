"""Joins recorded calls to the autograd graph, and notes the gradient that passes each of them."""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from lightning_gradguard import compat
from lightning_gradguard.compat import interpreter
from lightning_gradguard.record.graph import Call, Edge, Range, Value, nonfinite_mask
from lightning_gradguard.record.graph_release import SAFE_NODES, Nodes
from lightning_gradguard.record.walk import walk

_Grads = Sequence[Tensor | None]
#: The recorded inputs to which a node leads, each with its place among the gradients that the node sends.
_Exits = list[tuple[int, Edge]]
CAPTURED = "captured"
# Up to here a search of the inputs for each edge of the graph is faster than an index.
_FEW_INPUTS = 8


class Joiner:
    """Marks the node of each recorded value, and hooks the nodes in between.

    The hooks live and die with the step's own graph, and refer to no tensor and no node.
    """

    def __init__(self, value_of: Callable[[Tensor], Value], nonfinite: bool) -> None:
        self._value_of, self._nonfinite = value_of, nonfinite
        self._key, self._nodes = object(), Nodes()
        self._last: tuple[tuple[int, int], weakref.ref[Tensor], Range | None] | None = None
        #: False during `autograd.grad`, whose gradients are values of the forward pass.
        self.listening = True
        self.hooks_run = 0
        #: While not listening: the first call that sent back NaN or inf, and whether only for unused elements.
        self.nonfinite_slope: tuple[Call, bool] | None = None

    def mark(self, tensor: Tensor, value: Value) -> None:
        node: Any = tensor.grad_fn
        if node is not None:
            node.metadata.setdefault(self._key, {})[tensor.output_nr] = value
            node.register_prehook(partial(self._note_received, value, tensor.output_nr))

    def marked(self, tensor: Tensor) -> Value | None:
        node: Any = tensor.grad_fn
        value: Value | None = None if node is None else node.metadata.get(self._key, {}).get(tensor.output_nr)
        return value

    def join(self, call: Call, results: Sequence[Tensor], twins: Mapping[Value, Edge] | None = None) -> None:
        """Link the call's inputs by walking from its results back to marked nodes, then mark the results.

        `twins` gives the input that each value of a recomputation stands for.
        """
        if len(results) == 1 and not twins and self._join_directly(call, results[0]):
            return
        fresh = [tensor.grad_fn for tensor in results if tensor.grad_fn is not None and self.marked(tensor) is None]
        edges: dict[Value, list[Edge]] = {}
        for edge in call.inputs:
            edges.setdefault(edge.value, []).append(edge)
        edges.update({value: [edge] for value, edge in (twins or {}).items() if value not in edges})

        def hook(node: Any) -> list[Any]:
            """Hook the node where it leads to marked ones, and return the others that it leads to."""
            exits, unmarked = [], []
            for position, (earlier, number) in enumerate(node.next_functions):
                if earlier is None:
                    continue
                value = self._value_at(earlier, number)
                if value is None:
                    unmarked.append(earlier)
                    continue
                if value not in edges:
                    edges[value] = [Edge(CAPTURED, value)]
                    call.inputs = [*call.inputs, *edges[value]]
                for edge in edges[value]:
                    edge.linked = True
                    exits.append((position, edge))
            if exits:
                node.register_hook(partial(self._note_sent, call, exits))
            return unmarked

        self._nodes.add(list(walk(fresh, hook)))
        for tensor, value in zip(results, call.outputs, strict=True):
            self.mark(tensor, value)

    def _join_directly(self, call: Call, result: Tensor) -> bool:
        """The usual call is one built-in node that leads straight to its inputs, and needs one hook rather than two."""
        node: Any = result.grad_fn
        if node is None:
            return True
        if call.function is not None or call.op.derivative_raises or self._key in node.metadata:
            return False
        exits = []
        for position, (earlier, number) in enumerate(node.next_functions):
            if earlier is not None:
                value = self._value_at(earlier, number)
                edges = [(position, edge) for edge in call.inputs if edge.value is value]
                if not edges or len(call.inputs) > _FEW_INPUTS:
                    return False
                exits += edges
        for _, edge in exits:
            edge.linked = True
        node.metadata[self._key] = {result.output_nr: call.outputs[0]}
        node.register_hook(partial(self._note_both, call, result.output_nr, exits))
        self._nodes.add([node])
        return True

    def _note_both(self, call: Call, number: int, exits: _Exits, sent: _Grads, received: _Grads) -> None:
        tracer = interpreter.pause_tracer()
        try:
            self._note_received(call.outputs[0], number, received)
            self._note_sent(call, exits, sent, received)
        finally:
            if tracer is not None:
                sys.settrace(tracer)

    def _value_at(self, node: Any, number: int) -> Value | None:
        if type(node).__name__ == "AccumulateGrad":
            return self._value_of(node.variable)
        value: Value | None = node.metadata.get(self._key, {}).get(number)
        return value

    def _note_received(self, value: Value, number: int, grads: _Grads) -> None:
        self.hooks_run += 1
        grad = grads[number]
        if not self.listening or grad is None:
            return
        with compat.without_modes():
            received = self._summary(grad)
            value.received = _stronger(value.received, received)
            # It matters only where a NaN is first made of a finite gradient.
            positions = value.nonfinite_at if received is not None and received.finite else None
            if positions is not None and compat.is_dense(grad) and grad.shape == positions.shape:
                value.nonfinite_unused = positions.all_zero_in(grad)

    def _summary(self, grad: Tensor) -> Range | None:
        """What one node sends is usually what the next receives, and is measured once."""
        key = id(grad), compat.version(grad)
        if self._last is None or self._last[0] != key or self._last[1]() is not grad:
            self._last = key, weakref.ref(grad), summary(grad)
        return self._last[2]

    def _note_sent(self, call: Call, exits: _Exits, sent: _Grads, received: _Grads) -> None:
        self.hooks_run += 1
        with compat.without_modes():
            for position, edge in exits:
                grad = sent[position]
                edge.visited |= self.listening
                if grad is None:
                    continue
                if not self.listening:
                    is_wanted = self._nonfinite and self.nonfinite_slope is None and compat.is_dense(grad)
                    if is_wanted and not grad.isfinite().all():
                        self.nonfinite_slope = call, _all_unused(~grad.isfinite(), received[0])
                    continue
                edge.sent = _stronger(edge.sent, self._summary(grad))
                if not (self._nonfinite and edge.sent is not None and compat.is_dense(grad)):
                    continue
                if edge.sent.finite:
                    # A mask is only looked for among the calls that can be one.
                    may_mask = call.op.drops or (call.op.scales and len(call.inputs) > 1) or not edge.value.finite
                    edge.has_zeros = may_mask and not grad.all()
                elif all(value.received is None or value.received.finite for value in call.outputs):
                    nonfinite = nonfinite_mask(grad)
                    edge.nonfinite_count = int(nonfinite.sum())
                    edge.nonfinite_unused = _all_unused(nonfinite, received[0])


def cannot_backward(loss: Tensor) -> bool:
    """Whether the graph holds an operation whose derivative raises, as that of `//` does. It gives up on a huge one."""
    starts: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    nodes = walk(starts, lambda node: [each for each, _ in node.next_functions if each is not None], SAFE_NODES)
    return any(type(node).__name__ == "NotImplemented" for node in nodes)


def summary(tensor: Tensor) -> Range | None:
    try:
        return Range(tensor)
    except (RuntimeError, TypeError):  # quantized, meta and other tensors that have no minimum
        return None


def _stronger(old: Range | None, new: Range | None) -> Range | None:
    """Over several backward passes, a non-finite gradient counts before a live one, and that before zero."""
    if old is None or new is None:
        return old or new
    return new if old.zero or (old.finite and not new.finite) else old


def _all_unused(nonfinite: Tensor, received: Tensor | None) -> bool:
    if received is None or not compat.is_dense(received):
        return False
    if received.shape == nonfinite.shape:
        return not (nonfinite & (received != 0)).any()
    # After a reduction or a broadcast the positions cannot be matched, and any unused element may be the source.
    return not received.all()
