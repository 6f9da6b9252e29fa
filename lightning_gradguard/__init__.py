"""PyTorch Lightning callbacks that name the line which stops a gradient or turns it to NaN, and repair the run."""

from typing import TYPE_CHECKING, Any

from lightning_gradguard.callbacks import base as _base
from lightning_gradguard.callbacks import guard as _guard
from lightning_gradguard.callbacks import monitor as _monitor
from lightning_gradguard.callbacks import warmup as _warmup
from lightning_gradguard.diagnosis import diagnose
from lightning_gradguard.findings import Cause, Finding, GradientError
from lightning_gradguard.loops.watch import watch
from lightning_gradguard.policies import Warmup
from lightning_gradguard.repair.blocks import safe_backward, surrogate_gradients
from lightning_gradguard.surrogates import straight_through

if TYPE_CHECKING:
    from lightning_gradguard.callbacks.guard import GradGuard
    from lightning_gradguard.callbacks.monitor import GradientMonitor
    from lightning_gradguard.callbacks.warmup import DiscretizationWarmup

__version__ = "0.3.0"
__all__ = [
    "Cause",
    "DiscretizationWarmup",
    "Finding",
    "GradGuard",
    "GradientError",
    "GradientMonitor",
    "Warmup",
    "diagnose",
    "safe_backward",
    "straight_through",
    "surrogate_gradients",
    "watch",
]
_CALLBACKS = {"GradGuard": _guard, "GradientMonitor": _monitor, "DiscretizationWarmup": _warmup}


def __getattr__(name: str) -> Any:
    # LightningCLI checks that the class is a `Callback` before it makes an instance.
    if name not in _CALLBACKS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _base.adopt_imported()
    return getattr(_CALLBACKS[name], name)


def __dir__() -> list[str]:
    return __all__
