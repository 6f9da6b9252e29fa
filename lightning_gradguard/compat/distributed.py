"""The private parts of process groups, DDP and FSDP."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradguard.compat import _torch


def sharded_precision(module: nn.Module) -> Any:
    """The `MixedPrecisionPolicy` of a module that `fully_shard` was called on, or None."""
    state = getattr(module, "_get_fsdp_state", None)
    return None if state is None else state()._mp_policy


def process_group(group: Any) -> Any:
    """The group that a collective's kernel is given, as a boxed object or by its name."""
    c10d = _torch._C._distributed_c10d
    if isinstance(group, str):
        return c10d._resolve_process_group(group)
    return group if isinstance(group, c10d.ProcessGroup) else c10d.ProcessGroup.unbox(group)


def is_sum(reduction: Any) -> bool:
    """Whether the boxed reduction of a collective's kernel is a sum. A torch that does not tell is taken to say no."""
    try:
        return int(reduction.op()) == int(_torch.distributed.ReduceOp.SUM)
    except (AttributeError, RuntimeError):
        return False


def finished_work(tensors: list[Tensor]) -> Any:
    """The boxed handle of a collective that is over."""
    future: Any = torch.futures.Future()
    future.set_result(tensors)
    return _torch._C._distributed_c10d._create_work_from_future(future).boxed()


def default_store() -> Any:
    """The key-value store of the process group. Using it never waits for another rank."""
    return _torch.distributed.distributed_c10d._get_default_store()


def reduction_is_unfinished(ddp: Any) -> bool:
    """Whether DDP still waits for a gradient, and so will raise in the next forward pass."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return True
    return False
