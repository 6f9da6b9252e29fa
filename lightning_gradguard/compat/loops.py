"""The private parts of torch by which a loop of the user's own is followed."""

import sys
import traceback
from types import FrameType
from typing import Any

from torch.utils.data import dataloader

from lightning_gradguard.compat import interpreter

_OPTIMIZER = "torch.optim.optimizer"


def keywords_of_module_call(hook: FrameType) -> dict[str, Any]:
    """torch gives a global forward hook only the positional arguments. `hook` is that hook's frame."""
    keywords: dict[str, Any] = hook.f_back.f_locals.get("kwargs", {}) if hook.f_back else {}
    return keywords


def running_optimizer_steps() -> int:
    """How many are on this stack. A subclass that calls the `step` of its base class may run the hooks twice."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(each.f_code.co_name == "wrapper" and each.f_globals["__name__"] == _OPTIMIZER for each in frames)


def running_batch_samplers() -> list[Any]:
    """Those of the DataLoaders that are being iterated."""
    return [each._index_sampler for each in interpreter.instances_of(dataloader._BaseDataLoaderIter)]


def has_hooks(optimizer: Any) -> bool:
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def unscales_by_itself(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def allows_uneven_inputs(ddp: Any) -> bool:
    """Whether it runs under `Join`, where a rank that is out of data answers only DDP's own collectives."""
    return bool(ddp._join_config.enable)
