"""Discretization layers whose gradient can be switched while the model trains."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal, get_args

import torch
from torch import Tensor

from lightning_gradguard.surrogates import soft_bucket, straight_through

__all__ = ["Bins", "Discretizer", "OneHot", "Round", "Sign", "Threshold"]

_Mode = Literal["hard", "straight_through", "soft"]
_Function = Callable[[Tensor], Tensor]


class Discretizer(torch.nn.Module):
    """Wrap a discrete function so that it can pass a gradient.

    In `eval()` the value is always the hard one, and a soft layer acts as a straight-through one.
    The mode adds nothing to `state_dict()`.

    Args:
        hard: The discrete function. An integer or boolean result is converted to the input's dtype.
        soft: A smooth function onto the same scale as `hard`. The default, the identity, suits only
            functions that stay close to their input, such as rounding.
        mode: `"straight_through"` (the hard value with the soft gradient), `"hard"` or `"soft"`.

    Example:
        >>> layer = Discretizer(torch.floor, mode="hard")
        >>> layer.mode = "straight_through"
        >>> layer(torch.tensor([1.7], requires_grad=True)).tolist()
        [1.0]
    """

    def __init__(self, hard: _Function, soft: _Function | None = None, *, mode: str = "straight_through") -> None:
        super().__init__()
        if not callable(hard):
            raise TypeError(f"`hard` must be callable, got {hard!r}")
        if soft is not None and not callable(soft):
            raise TypeError(f"`soft` must be callable or None, got {soft!r}")
        self._hard, self._soft = hard, soft
        self.mode = mode

    @property
    def mode(self) -> str:
        return self._mode

    @mode.setter
    def mode(self, mode: str) -> None:
        name = str(mode).lower().replace("-", "_")
        if name not in get_args(_Mode):
            raise ValueError(f"`mode` must be one of {', '.join(map(repr, get_args(_Mode)))}, got {mode!r}")
        self._mode = name

    def forward(self, x: Tensor) -> Tensor:
        if self._mode == "soft" and self.training:
            return self._smooth(x)
        hard = self._hard(x)
        if not hard.is_floating_point() and x.is_floating_point():
            hard = hard.to(x.dtype)
        if self._mode == "hard" or not torch.is_grad_enabled() or not x.is_floating_point():
            return hard
        return straight_through(hard, self._smooth(x))

    def extra_repr(self) -> str:
        return f"mode={self._mode!r}"

    def _smooth(self, x: Tensor) -> Tensor:
        return x if self._soft is None else self._soft(x)


class Bins(Discretizer):
    """Map each element to the value of its bin; an element on an edge belongs to the bin below.

    The surrogate ramps from each value to the next with a sigmoid at every edge.

    Args:
        edges: Strictly increasing, finite boundaries.
        values: One more value than there are edges.
        mode: As for `Discretizer`.

    Example:
        >>> Bins([-0.25, 0.25], [2, 3, 4])(torch.tensor([-1.0, 0.0, 0.3])).tolist()
        [2.0, 3.0, 4.0]
    """

    def __init__(
        self, edges: Sequence[float] | Tensor, values: Sequence[float] | Tensor, *, mode: str = "straight_through"
    ) -> None:
        super().__init__(self._lookup, self._ramp, mode=mode)
        # Python floats, since `model.half()` would round buffers and move the edges.
        self.edges, self.values = _finite_numbers("edges", edges), _finite_numbers("values", values)
        if not self.edges or any(low >= high for low, high in pairwise(self.edges)):
            raise ValueError(f"`edges` must be strictly increasing and not empty, got {edges!r}")
        if len(self.values) != len(self.edges) + 1:
            raise ValueError(f"`values` must hold {len(self.edges) + 1} numbers, one more than `edges`, got {values!r}")

    def extra_repr(self) -> str:
        return f"edges={list(self.edges)}, values={list(self.values)}, {super().extra_repr()}"

    def _lookup(self, x: Tensor) -> Tensor:
        wide = _at_least_float32(x)
        level = wide.new_tensor(self.values)[torch.bucketize(wide.contiguous(), wide.new_tensor(self.edges))]
        return level.to(x.dtype) if x.is_floating_point() else level

    def _ramp(self, x: Tensor) -> Tensor:
        wide = _at_least_float32(x)
        level = self.values[0] + soft_bucket(wide, wide.new_tensor(self.edges), wide.new_tensor(self.values).diff())
        return level.to(x.dtype) if x.is_floating_point() else level


class Threshold(Discretizer):
    """1 where the input is above `at`, else 0. The surrogate is `sigmoid(x - at)`.

    Example:
        >>> Threshold(at=0.5)(torch.tensor([0.5, 0.6])).tolist()
        [0.0, 1.0]
    """

    def __init__(self, at: float = 0.0, *, mode: str = "straight_through") -> None:
        super().__init__(self._above, self._sigmoid, mode=mode)
        (self.at,) = _finite_numbers("at", [at])

    def extra_repr(self) -> str:
        return f"at={self.at}, {super().extra_repr()}"

    def _above(self, x: Tensor) -> Tensor:
        return x > self.at

    def _sigmoid(self, x: Tensor) -> Tensor:
        return torch.sigmoid(x - self.at)


class Round(Discretizer):
    """Round to the nearest integer, halves to even. The surrogate is the identity.

    Example:
        >>> Round()(torch.tensor([0.5, 1.6])).tolist()
        [0.0, 2.0]
    """

    def __init__(self, *, mode: str = "straight_through") -> None:
        super().__init__(torch.round, mode=mode)


class Sign(Discretizer):
    """-1, 0 or 1, as `torch.sign`. The surrogate is `tanh`.

    Example:
        >>> Sign()(torch.tensor([-3.0, 0.2])).tolist()
        [-1.0, 1.0]
    """

    def __init__(self, *, mode: str = "straight_through") -> None:
        super().__init__(torch.sign, torch.tanh, mode=mode)


class OneHot(Discretizer):
    """1 at the largest element along `dim`, else 0. The surrogate is `softmax`.

    Example:
        >>> OneHot()(torch.tensor([0.1, 2.0, 0.3])).tolist()
        [0.0, 1.0, 0.0]
    """

    def __init__(self, dim: int = -1, *, mode: str = "straight_through") -> None:
        super().__init__(self._winner, self._softmax, mode=mode)
        if not isinstance(dim, int):
            raise TypeError(f"`dim` must be an integer, got {dim!r}")
        self.dim = dim

    def extra_repr(self) -> str:
        return f"dim={self.dim}, {super().extra_repr()}"

    def _winner(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x).scatter(self.dim, x.argmax(self.dim, keepdim=True), 1.0)

    def _softmax(self, x: Tensor) -> Tensor:
        return x.softmax(self.dim)


def _finite_numbers(name: str, numbers: Sequence[float] | Tensor) -> tuple[float, ...]:
    try:
        floats = tuple(float(number) for number in numbers)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"`{name}` must hold plain numbers, got {numbers!r}") from None
    if not all(map(math.isfinite, floats)):
        raise ValueError(f"`{name}` must be finite, got {numbers!r}")
    return floats


def _at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
