"""Makes a sharded model run on one rank alone, in the precision that its sharding would give it."""

from collections import OrderedDict
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradguard import compat
from lightning_gradguard.compat import distributed
from lightning_gradguard.nested import map_tensors
from lightning_gradguard.replay.undo import UndoLog

# torch counts the keys of hooks up from zero.
_OWN_KEY: Any = -1


def compute_dtypes(model: nn.Module) -> dict[int, torch.dtype | None]:
    """The dtype in which FSDP2 hands each parameter to its module, by `id`. The innermost policy decides."""
    policies = [(module, distributed.sharded_precision(module)) for module in model.modules()]
    return {id(each): policy.param_dtype for module, policy in policies if policy for each in module.parameters()}


def drop_sharding_hooks(model: nn.Module, undo: UndoLog) -> None:
    """Take off the hooks that talk to other ranks, and keep the casts that they make."""
    for module in model.modules():
        tables = compat.forward_hook_tables(module)
        before, after = (
            OrderedDict((key, hook) for key, hook in hooks.items() if not _is_sharding_hook(hook))
            for hooks in tables.values()
        )
        policy = distributed.sharded_precision(module)
        if policy is not None and policy.cast_forward_inputs and policy.param_dtype is not None:
            before = OrderedDict({_OWN_KEY: partial(_cast_inputs, policy.param_dtype), **before})
            undo.set_item(compat.hooks_that_take_keywords(module), _OWN_KEY, True)
        if policy is not None and policy.output_dtype is not None:
            after[_OWN_KEY] = partial(_cast_output, policy.output_dtype)
        for name, hooks in zip(tables, (before, after), strict=True):
            undo.set_item(vars(module), name, hooks)


def cast(dtype: torch.dtype | None, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if dtype is not None and tensor.is_floating_point() else tensor


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return map_tensors((args, kwargs), partial(cast, dtype))


def _cast_output(dtype: torch.dtype, module: nn.Module, args: Any, output: Any) -> Any:
    return map_tensors(output, partial(cast, dtype))


def _is_sharding_hook(hook: Any) -> bool:
    function = hook.func if isinstance(hook, partial) else hook
    return isinstance(function, (FunctionType, MethodType)) and function.__module__.startswith("torch.distributed")
