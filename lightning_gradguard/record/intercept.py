"""Sees every torch call of a step, including those that a `TorchFunctionMode` alone would miss.

A mode is blind to `Function.apply` and `nn.Parameter(x)`, is absent when a checkpoint recomputes, and turns off the
fused path of transformer layers in eval mode, which changes their results. While an interceptor is active, and only
then, those few entry points are replaced.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from lightning_gradguard import compat
from lightning_gradguard.compat import compiler, interpreter
from lightning_gradguard.nested import tensors_in
from lightning_gradguard.record.graph_release import without_full_collections
from lightning_gradguard.record.places import Locator, Place, anchored

_T = TypeVar("_T")
_ABSENT = object()


@dataclass(eq=False)
class Region:
    """One call of an activation checkpoint."""

    place: Place
    reentrant: bool
    #: A reentrant checkpoint joins the graph only through an input that requires grad.
    joined: bool = True
    recomputing: bool = False
    notes: dict[int, Any] = field(default_factory=dict)


class Routed:
    """A call that torch does not show to modes, dressed as a function that it does."""

    def __init__(self, name: str, direct: Callable[..., Any], owner: type | nn.Module | None = None) -> None:
        self.__name__, self.direct, self.owner = name, direct, owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        modes = compat.active_modes()
        if not modes or not isinstance(modes[-1], Interceptor) or compat.in_function_transform():
            return self.direct(*args, **kwargs)
        with compat.without_top_mode():
            return modes[-1].intercept(self, args, kwargs)


class Interceptor(TorchFunctionMode):
    """The base of everything that watches or changes the calls of a step. Activate it with `run_under`."""

    def __init__(self, model: nn.Module | None) -> None:
        super().__init__()
        self.locator = Locator(model)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or compat.in_function_transform():
            return func(*args, **(kwargs or {}))
        if compiler.is_raw_cond(func, args):
            return self._branch(*args)
        return self.intercept(func, args, kwargs or {})

    def _branch(self, condition: Any, if_true: Any, if_false: Any, operands: tuple[Any, ...]) -> Any:
        """torch cannot differentiate a `cond` that it has not compiled, and compiles none in a replay."""
        if compat.top_dispatch_mode() is None:
            # A real step keeps the zero gradients of the other branch, which DDP and momentum depend on.
            with torch.compiler.set_stance("default"):
                return torch.cond(condition, if_true, if_false, operands)
        with compat.without_modes():
            taken = if_true if condition else if_false
        with self:
            return taken(*operands)

    def intercept(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def at_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """Sees, and may replace, a loss just before its backward pass."""
        return loss

    def follows(self, region: Region) -> bool:
        """Whether to be active again when the region is recomputed."""
        return True

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        """Surrounds both runs of a reentrant checkpoint's function, and the second of a non-reentrant one."""
        yield

    def leave(self, region: Region, result: Any) -> None:
        """Sees what a reentrant checkpoint returns to the model."""


def run_under(interceptors: Sequence[Interceptor], function: Callable[[], _T], outer: Place | None = None) -> _T:
    """Call `function` with the interceptors active. The last one sees each call first."""
    with without_full_collections(), intercepting(interceptors):
        return anchored(function, outer)


@contextmanager
def intercepting(interceptors: Sequence[Interceptor]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_entry_points_replaced())
        for interceptor in interceptors:
            stack.enter_context(interceptor)
        yield


def _active() -> list[Interceptor]:
    return [mode for mode in compat.active_modes() if isinstance(mode, Interceptor)]


def _followed(function: Callable[..., Any], region: Region, interceptors: list[Interceptor]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        present = [each for each in interceptors if not region.recomputing or each.follows(region)]
        with ExitStack() as stack:
            for interceptor in present:
                stack.enter_context(interceptor.inside(region))
            absent = [each for each in present if each not in _active()]
            return run_under(absent, partial(function, *args, **kwargs), region.place)

    return run


def _apply(function: type, *args: Any, **kwargs: Any) -> Any:
    interceptors = _active()
    if function is not CheckpointFunction or not interceptors:
        return Routed(function.__name__, partial(compat.raw_apply, function), function)(*args, **kwargs)
    with compat.without_modes():
        joined = torch.is_grad_enabled() and any(torch.is_tensor(arg) and arg.requires_grad for arg in args)
    region = Region(interceptors[-1].locator.here(), reentrant=True, joined=joined)
    result = compat.raw_apply(function, _followed(args[0], region, interceptors), *args[1:])
    region.recomputing = True
    with compat.without_modes():
        for interceptor in interceptors:
            interceptor.leave(region, result)
    return result


def _following_recomputation(generator: Callable[..., Any]) -> Callable[..., Any]:
    def start(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if interceptors := _active():
            region = Region(interceptors[-1].locator.here(), reentrant=False, recomputing=True)
            function = _followed(function, region, interceptors)
        return generator(function, *args, **kwargs)

    return start


def _as_one_call(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if module.training or torch.compiler.is_compiling():
            return forward(module, *args, **kwargs)
        inputs = [*tensors_in((args, kwargs)), *module.parameters()]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            return forward(module, *args, **kwargs)
        return Routed(type(module).__name__, partial(forward, module), module)(*args, **kwargs)

    return run


def _constructor(name: str, construct: Callable[..., Any]) -> Callable[..., Any]:
    def run(cls: type, *args: Any, **kwargs: Any) -> Any:
        return Routed(name, partial(construct, cls))(*args, **kwargs)

    return run


@interpreter.SharedSwitch
@contextmanager
def _entry_points_replaced() -> Iterator[None]:
    checkpoints, generator = torch.utils.checkpoint, compat.CHECKPOINT_GENERATOR
    fused = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
    replacements: list[tuple[Any, str, Any]] = [
        (compat.FUNCTION_BASE, "apply", classmethod(_apply)),
        (checkpoints, generator, _following_recomputation(getattr(checkpoints, generator))),
        (nn.Parameter, "__new__", staticmethod(_constructor("Parameter", nn.Parameter.__new__))),
        (type(torch.autograd.Variable), "__call__", _constructor("Variable", type.__call__)),
        *[(layer, "forward", _as_one_call(layer.forward)) for layer in fused],
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.callback(_put_back, owner, name, vars(owner).get(name, _ABSENT))
            setattr(owner, name, replacement)
        yield


def _put_back(owner: Any, name: str, original: Any) -> None:
    if original is not _ABSENT:
        setattr(owner, name, original)
    elif name in vars(owner):
        delattr(owner, name)
