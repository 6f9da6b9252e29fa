"""Every use of a private part of torch, so that a new release can break only this package."""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter, methodcaller
from typing import Any, cast

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_torch: Any = torch


def _found(path: str, otherwise: Any = None) -> Any:
    """A part of torch that is read on import, which must not fail on a release that lacks it."""
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return otherwise


MODULE_CALL = _found("nn.Module._call_impl", nn.Module.__call__).__code__
# Until torch 2.13 `Function.apply` ends in `super().apply`, so a method on its base also catches `fn = Mine.apply`.
_IS_INHERITED = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
FUNCTION_BASE: Any = _found("autograd.function._SingleLevelFunction" if _IS_INHERITED else "autograd.Function")
#: The function in `torch.utils.checkpoint` that begins a non-reentrant checkpoint.
CHECKPOINT_GENERATOR = "_checkpoint_without_reentrant_generator"
CHECKPOINT_GENERATOR += "_impl" if hasattr(torch.utils.checkpoint, f"{CHECKPOINT_GENERATOR}_impl") else ""
_TABLES = (dict, OrderedDict)
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
_Context = Callable[[], AbstractContextManager[Any]]

#: The function modes of this thread, the one that sees a call first at the end.
active_modes: Callable[[], list[TorchFunctionMode]] = _found("overrides._get_current_function_mode_stack", list)
without_top_mode: _Context = _found("overrides._pop_mode_temporarily")
without_modes: _Context = _found("_C.DisableTorchFunction", nullcontext)
top_dispatch_mode: Callable[[], object] = _found("utils._python_dispatch._get_current_dispatch_mode")
without_top_dispatch_mode: _Context = _found("utils._python_dispatch._pop_mode_temporarily")
#: Only for plain tensors: it turns off the dispatch of subclasses too.
without_dispatch_modes: _Context = _found("_C._DisableTorchDispatch", nullcontext)
#: Activates a mode for the rest of the current node of a backward pass, after which autograd resets the modes.
push_dispatch_mode: Callable[[TorchDispatchMode], None] = _found("_C._push_on_torch_dispatch_stack")
#: Whether `vmap`, `grad` or another `torch.func` transform is running.
in_function_transform: Callable[[], bool] = _found("_C._are_functorch_transforms_active", bool)
running_backward_node: Callable[[], Any] = _found("_C._current_autograd_node")
fused_copy: Callable[[Sequence[Tensor], Sequence[Tensor]], None] = _found("_foreach_copy_")

creation_order: Callable[[Any], int] = methodcaller("_sequence_nr")
view_base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")
hooks_that_take_keywords: Callable[[nn.Module], dict[Any, bool]] = attrgetter("_forward_pre_hooks_with_kwargs")


def lacking_for_tracing() -> str | None:
    """A private part that a recording or a replay needs, and that this release of torch does not have."""
    needed = (
        "nn.Module._call_impl autograd.function._SingleLevelFunction autograd._unsafe_preserve_version_counter "
        "overrides._get_current_function_mode_stack overrides._pop_mode_temporarily _disable_dynamo "
        "utils._python_dispatch._get_current_dispatch_mode utils._python_dispatch._pop_mode_temporarily "
        "_C.DisableTorchFunction _C._DisableTorchDispatch _C._are_functorch_transforms_active _C._FunctionBase "
        "_C._push_on_torch_dispatch_stack _C._current_autograd_node _C._has_storage _C._storage_address "
        f"_C._jit_get_schemas_for_operator utils.checkpoint.{CHECKPOINT_GENERATOR}"
    )
    return next((f"torch.{path}" for path in needed.split() if _found(path) is None), None)


def plain_name(name: str) -> str:
    """A qualified name without the parts that compile, FSDP and checkpoint wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def parameters_by_name(model: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): tensor for name, tensor in model.named_parameters()}


def buffers_by_name(model: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): tensor for name, tensor in model.named_buffers()}


def is_dense(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor: no subclass of a library's, and neither sparse nor nested."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested


def modules_by_name(model: nn.Module) -> dict[str, nn.Module]:
    return {plain_name(name): module for name, module in model.named_modules()}


def fused_norms(tensors: Sequence[Tensor], scalars: Sequence[Tensor] = ()) -> Tensor:
    """The L2 norms of dense tensors on one device, followed by `scalars` as they are."""
    return torch.stack((*_torch._foreach_norm(tensors), *scalars))


def norms_on_host(tensors: Sequence[Tensor], scalars: Sequence[Tensor]) -> list[float]:
    """`fused_norms` as numbers, in one transfer. The CPU needs none, and reads them faster than it can stack them."""
    parts = (*_torch._foreach_norm(tensors), *scalars)
    return list(map(Tensor.item, parts)) if parts[0].is_cpu else torch.stack(parts).tolist()


def version(tensor: Tensor) -> int:
    """A count that rises with each in-place edit. Inference tensors have none."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def memory_owner(tensor: Tensor) -> object:
    """An object that all tensors over the same memory have in common."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and _torch._C._has_storage(tensor)
    if is_plain and (tensor.is_cpu or tensor.device.type != "lazy"):
        return tensor.untyped_storage()
    return tensor if tensor._base is None else tensor._base


def memory_address(tensor: Tensor) -> int:
    """A number that all tensors over the same memory have in common, for as long as that lives."""
    try:
        return cast(int, _torch._C._storage_address(tensor)) if not tensor.is_meta else id(tensor)
    except RuntimeError:  # a sparse or lazy tensor
        return id(tensor if tensor._base is None else tensor._base)


def owns_memory(tensor: Tensor) -> bool:
    """False for a tensor over a NumPy array or a buffer."""
    return not _torch._C._has_storage(tensor) or bool(tensor.untyped_storage().resizable())


def same_bits(left: Tensor, right: Tensor) -> bool:
    """Unlike `torch.equal`, it takes NaN to be equal to itself."""
    width = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(left.element_size())
    is_plain = width is not None and not (left.is_quantized or left.is_conj() or left.is_neg())
    return is_plain and torch.equal(left.view(width), right.view(width))  # type: ignore[arg-type]


def version_restorer(tensor: Tensor) -> Callable[[], None]:
    """A function that sets the count of a tensor's edits back to what it is now."""
    return functools.partial(_torch.autograd._unsafe_preserve_version_counter(tensor).__exit__, None, None, None)


def sparse_values(tensor: Tensor) -> Tensor:
    """The stored elements, without the copy that coalescing makes."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def is_sharded(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Tensor) -> Tensor:
    return cast(Tensor, cast(Any, tensor)._local_tensor) if is_sharded(tensor) else tensor


@functools.lru_cache(maxsize=4096)
def is_pointwise(op: str) -> bool:
    packet: Any = getattr(torch.ops.aten, op, None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if hasattr(packet, "overloads") else []
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


def raw_apply(function: type, *args: Any, **kwargs: Any) -> Any:
    return _torch._C._FunctionBase.__dict__["apply"](function, *args, **kwargs)


def lacks_derivative(error: BaseException) -> bool:
    """Whether a backward pass failed on an operation, a reentrant checkpoint or a loss that has no gradient to give.

    torch raises a plain `RuntimeError` for each, so its wording is all that there is to go by.
    """
    signs = ("derivative for", "none of output has", "does not require grad")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def function_of(node: Any) -> type | None:
    """The `autograd.Function` that made a graph node, if one did."""
    return cast(type | None, getattr(node, "_forward_cls", None))


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def registries(attributes: dict[str, Any]) -> list[dict[str, Any]]:
    """The tables in a module's `__dict__` whose entries look like attributes."""
    names = ("_parameters", "_buffers", "_modules")
    return [attributes[name] for name in names if type(attributes.get(name)) in _TABLES]


def forward_hook_tables(module: nn.Module) -> dict[str, dict[int, Any]]:
    return {name: vars(module)[name] for name in ("_forward_pre_hooks", "_forward_hooks")}


class DispatchMode(TorchDispatchMode):
    """A mode that sees every kernel. It is only used where nothing compiles, and so needs no guard against that."""

    def __init__(self) -> None:
        cast(Any, super()).__init__()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def is_operator(func: Any) -> bool:
    """Whether it is one of `torch.ops`, which an exported graph calls."""
    return type(func).__module__ == "torch._ops"


def schemas_named(name: str) -> list[Any]:
    """The schema of each overload of the aten operator with this name."""
    return list(_torch._C._jit_get_schemas_for_operator(f"aten::{name}"))


def schema_of(operator: Any) -> Any:
    return getattr(operator, "_schema", None)


def was_unscaled(scaler: Any, optimizer: torch.optim.Optimizer) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def forget_overflow(scaler: Any, optimizer: torch.optim.Optimizer) -> None:
    """Let the scaler take a step whose gradients were replaced after it had found them non-finite."""
    for found in scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values():
        found.zero_()
