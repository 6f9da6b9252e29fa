"""Fabric's modules refuse a backward pass that does not come from `fabric.backward`."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lightning_gradguard.compat.interpreter import SharedSwitch

_FLAG = "_in_fabric_backward"


@SharedSwitch
@contextmanager
def as_fabrics_backward() -> Iterator[None]:
    """Set the flag that `fabric.backward` sets, in whichever of Fabric's two packages is imported."""
    with ExitStack() as stack:
        for name in ("lightning.fabric.wrappers", "lightning_fabric.wrappers"):
            if hasattr(wrappers := sys.modules.get(name), _FLAG):
                stack.callback(setattr, wrappers, _FLAG, getattr(wrappers, _FLAG))
                setattr(wrappers, _FLAG, True)
        yield
