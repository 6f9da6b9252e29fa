"""The record of one step: values, the calls between them, and a summary of each gradient. It holds no activations.

The recorder fills these classes in, and hands out only copies that `closing` has frozen.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lightning_gradguard import compat
from lightning_gradguard.nested import MANY_NUMBERS
from lightning_gradguard.record.ops import Op, Slot
from lightning_gradguard.record.places import Place
from lightning_gradguard.record.walk import walk
from lightning_gradguard.verdicts import elements

Sort = Literal["float", "int", "bool", "python"]
Role = Literal["parameter", "buffer", "batch"]
#: Says whether a search goes on over one argument of a call.
Through = Callable[["Call", "Edge"], object] | None


def counted(values: int) -> str:
    return "1 value" if values == 1 else f"{values} values"


class Range:
    """The smallest and largest element of a tensor; both are NaN if any element is."""

    __slots__ = ("_bounds", "size")

    def __init__(self, tensor: Tensor) -> None:
        self._bounds: Tensor | tuple[float, float] = (0.0, 0.0)
        if compat.is_dense(tensor) and tensor.is_cpu and not tensor.is_complex():
            # A replay's write barrier need not see this, and would take longer than the kernels do.
            with compat.without_dispatch_modes():
                self._measure(tensor.data if tensor.requires_grad else tensor)
        else:
            self._measure(elements(tensor))

    def _measure(self, part: Tensor) -> None:
        self.size = part.numel()
        if self.size:
            low, high = torch.aminmax(part)
            # On an accelerator, reading a number would stall the step once for each operation.
            self._bounds = (low.item(), high.item()) if part.is_cpu else torch.stack([low, high])

    @property
    def bounds(self) -> tuple[float, float]:
        if isinstance(self._bounds, Tensor):
            low, high = self._bounds.tolist()
            self._bounds = (low, high)
        return self._bounds

    @property
    def zero(self) -> bool:
        return self.bounds == (0, 0)

    @property
    def finite(self) -> bool:
        low, high = self.bounds
        return -math.inf < low <= high < math.inf

    @property
    def peak(self) -> float:
        return max(map(abs, self.bounds))

    def __str__(self) -> str:
        low, high = self.bounds
        return f"equal to {low:.3g}" if low == high else f"between {low:.3g} and {high:.3g}"


class Positions:
    """Where a tensor is NaN or inf, as one bit for each element on the host."""

    __slots__ = ("_bits", "count", "shape")

    def __init__(self, tensor: Tensor) -> None:
        mask = nonfinite_mask(tensor).cpu().numpy()
        self.shape, self.count, self._bits = tuple(tensor.shape), int(np.count_nonzero(mask)), np.packbits(mask)

    def rows(self) -> list[int]:
        """The indices along the first axis at which there are any."""
        mask = np.unpackbits(self._bits, count=math.prod(self.shape)).reshape(self.shape[0], -1)
        return [int(row) for row in np.flatnonzero(mask.any(1))]

    def all_zero_in(self, tensor: Tensor) -> bool:
        """Whether a tensor of the same shape is zero at every one of them."""
        return not (self._bits & np.packbits(tensor.detach().bool().cpu().numpy())).any()


def nonfinite_mask(tensor: Tensor) -> Tensor:
    # Zero times inf is NaN. On the CPU this is several times faster than `isfinite`.
    return tensor.detach().mul(0).bool()


@dataclass(eq=False, slots=True)
class Value:
    """The contents of one tensor between two edits, or a number that left a tensor for Python."""

    sort: Sort
    dtype: torch.dtype | None = None
    #: Whether autograd follows it.
    tracked: bool = False
    range: Range | None = None
    #: None for what the step did not compute: parameters, buffers, the batch.
    call: "Call | None" = None
    shape: tuple[int, ...] = ()
    #: What it is and its name, if it came into the step with one.
    role: Role | None = None
    name: str | None = None
    #: Whether it is an `nn.Parameter` that the step has made.
    is_unregistered: bool = False
    #: The range of its absolute values. Kept only for a normalisation that may have a single element to work on.
    magnitudes: Range | None = None
    #: The gradient that came back to it, if any did.
    received: Range | None = None
    #: Where it is NaN or inf. Kept only when such values are looked for, and only if there are any.
    nonfinite_at: Positions | None = None
    #: Whether the gradient that came back was zero wherever the value is NaN or inf.
    nonfinite_unused: bool = False
    #: For the result of an `autograd.Function`, the same contents as its body computed them.
    inner: "Value | None" = None

    @property
    def is_parameter(self) -> bool:
        return self.role == "parameter"

    @property
    def inputs(self) -> "list[Value]":
        """The values that it was computed from directly."""
        return [edge.value for edge in self.call.inputs] if self.call else []

    @property
    def size(self) -> int:
        return self.range.size if self.range else 0

    @property
    def zero(self) -> bool:
        return self.range is not None and self.range.size > 0 and self.range.zero

    @property
    def finite(self) -> bool:
        return self.range is None or self.range.finite

    @property
    def bounds(self) -> tuple[float, float] | None:
        return None if self.range is None else self.range.bounds

    @property
    def has_nan(self) -> bool:
        return any(map(math.isnan, self.bounds or ()))

    @property
    def is_constant(self) -> bool:
        return self.bounds is not None and self.bounds[0] == self.bounds[1]

    @property
    def live(self) -> bool:
        return self.received is not None and not self.received.zero


@dataclass(eq=False, slots=True)
class Edge:
    """One argument of a call."""

    slot: Slot
    value: Value
    #: Whether the autograd graph leads from the call back to this argument.
    linked: bool = False
    #: Whether the backward pass went along that link, so that `sent` being None means that it sent nothing.
    visited: bool = False
    sent: Range | None = None
    #: How many elements of the sent gradient were NaN or inf, and whether the result's gradient was zero for all.
    nonfinite_count: int = 0
    nonfinite_unused: bool = False
    has_zeros: bool = False

    @property
    def live(self) -> bool:
        return self.sent is not None and not self.sent.zero


@dataclass(eq=False, slots=True)
class Call:
    """One operation of the step, with the values that it read and those that it made."""

    op: Op
    place: Place
    inputs: Sequence[Edge]
    outputs: Sequence[Value] = ()
    grad_enabled: bool = True
    in_place: bool = False
    #: Whether it was inferred from the graph or from shared memory, and so cannot be intercepted.
    implicit: bool = False
    #: The `autograd.Function` whose `apply` this is.
    function: type | None = None
    #: For a call in the body of an `autograd.Function`, the `apply` around it.
    within: "Call | None" = None
    #: The values that it looks at without depending on them, as `isnan` does.
    inspects: tuple[Value, ...] = ()
    #: The reentrant checkpoint around it, and whether that is cut off from the graph.
    checkpoint: Place | None = None
    in_cut_checkpoint: bool = False
    #: The arguments other than tensors, by name, as `nested.plain` keeps them.
    arguments: Mapping[Slot, Any] = field(default_factory=dict)
    #: For `autograd.grad`, the first call whose derivative was not finite, and whether only at unused elements.
    nonfinite_slope: "tuple[Call, bool] | None" = None

    @property
    def numbers(self) -> tuple[float, ...] | None:
        """The Python numbers among the arguments; None if there is an array or a long list."""
        parts = [item if isinstance(item, tuple) else (item,) for item in self.arguments.values()]
        items = [item for part in parts for item in part]
        return None if MANY_NUMBERS in items else tuple(item for item in items if isinstance(item, (int, float)))

    @property
    def takes_zero(self) -> bool:
        return any(number == 0 and number is not False for number in self.numbers or ())

    @property
    def site(self) -> str:
        return self.place.site(self.op)


@dataclass(frozen=True, eq=False)
class Record:
    """The calls of one step in the order they ran, which puts each value's producer before its users."""

    calls: tuple[Call, ...]
    losses: tuple[Value, ...]
    parameters: Mapping[str, tuple[Value, ...]]
    #: Parameters that the step itself edited.
    edited: frozenset[str]
    #: Why the record stops short, if it does.
    failure: str | None
    #: Whether it has the positions of NaN and inf.
    locates_nonfinite: bool

    @cached_property
    def users(self) -> Mapping[Value, tuple[tuple[Call, Edge], ...]]:
        users: dict[Value, list[tuple[Call, Edge]]] = {}
        for call in self.calls:
            for edge in call.inputs:
                users.setdefault(edge.value, []).append((call, edge))
        return MappingProxyType({value: tuple(uses) for value, uses in users.items()})

    @cached_property
    def reaching_loss(self) -> frozenset[Value]:
        """The losses, and every value that one was computed from."""
        return frozenset(ancestors(self.losses))

    def descendants(
        self, values: Iterable[Value], through: Through = None, limit: int | None = None
    ) -> Iterator[Value]:
        """The values and what was computed from them, the nearest first, by way of the uses that `through` accepts."""

        def results(value: Value) -> Iterator[Value]:
            for call, edge in self.users.get(value, ()):
                if through is None or through(call, edge):
                    yield from call.outputs

        return walk(values, results, limit)

    def got_gradient(self, value: Value) -> bool:
        return any(edge.live for _, edge in self.users.get(value, ()))

    def with_gradient(self) -> set[str]:
        return {name for name, values in self.parameters.items() if any(map(self.got_gradient, values))}

    def derived_from(self, names: Iterable[str]) -> set[Value]:
        """The values of these parameters, and every value that was computed from them."""
        return set(self.descendants(value for name in names for value in self.parameters.get(name, ())))


def ancestors(values: Iterable[Value], through: Through = None, limit: int | None = None) -> Iterator[Value]:
    """The values and what they were computed from, the nearest first, by way of the uses that `through` accepts."""

    def inputs(value: Value) -> list[Value]:
        if value.call is None or through is None:
            return value.inputs
        return [edge.value for edge in value.call.inputs if through(value.call, edge)]

    return walk(values, inputs, limit)
