"""Tells of backward passes and of a GradScaler's calls, for which torch has no hooks.

While anyone listens, and only then, four functions of torch are replaced by ones that announce them.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from lightning_gradguard.compat import compiler
from lightning_gradguard.compat.interpreter import SharedSwitch
from lightning_gradguard.nested import tensors_in
from lightning_gradguard.replay.shield import is_replaying

Proceed = Callable[[], Any]


class Tap:
    """Hears the calls of the thread that made it. Each method has to call `proceed` and return its result."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        #: Whether the calls now are its own work, or part of one that it has heard of.
        self.is_busy = False

    def hears(self) -> bool:
        return not (self.is_busy or self._thread != threading.get_ident() or is_replaying())

    def backward(self, losses: list[Tensor], proceed: Proceed) -> Any:
        return proceed()

    def scale(self, scaler: GradScaler, proceed: Proceed) -> Any:
        return proceed()

    def scaler_step(self, scaler: GradScaler, optimizer: Any, proceed: Proceed) -> Any:
        return proceed()

    def busy_with(self, function: Callable[..., Any], *args: Any) -> Any:
        was_busy, self.is_busy = self.is_busy, True
        try:
            return function(*args)
        finally:
            self.is_busy = was_busy


_TAPS: list[Tap] = []


@contextmanager
def tapped(tap: Tap) -> Iterator[None]:
    with _replaced():
        _TAPS.append(tap)
        try:
            yield
        finally:
            _TAPS.remove(tap)


def _backward(tap: Tap, proceed: Proceed, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    return tap.backward(tensors_in(tensors), proceed)


def _scale(tap: Tap, proceed: Proceed, scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
    return tap.scale(scaler, proceed) if scaler.is_enabled() else proceed()


def _step(tap: Tap, proceed: Proceed, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    return tap.scaler_step(scaler, optimizer, proceed) if scaler.is_enabled() else proceed()


@functools.cache
def _replacement(original: Callable[..., Any], announce: Callable[..., Any]) -> Callable[..., Any]:
    @compiler.never_compiled
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        proceed = partial(original, *args, **kwargs)
        for tap in filter(Tap.hears, _TAPS):
            proceed = partial(announce, tap, proceed, *args, **kwargs)
        return proceed()

    return call


@SharedSwitch
@contextmanager
def _replaced() -> Iterator[None]:
    # `Tensor.backward` calls the second, but only after the modes have seen it.
    calls: list[tuple[Any, str, Callable[..., Any]]] = [
        (Tensor, "backward", _backward),
        (torch.autograd, "backward", _backward),
        (GradScaler, "scale", _scale),
        (GradScaler, "step", _step),
    ]
    with ExitStack() as stack:
        for owner, name, announce in calls:
            original = getattr(owner, name)
            setattr(owner, name, replacement := _replacement(original, announce))
            stack.callback(_put_back, owner, name, original, replacement)
        yield


def _put_back(owner: Any, name: str, original: Any, replacement: Any) -> None:
    """Unless someone else has replaced it since. Ours then stays inside theirs, and announces nothing."""
    if getattr(owner, name) is replacement:
        setattr(owner, name, original)
