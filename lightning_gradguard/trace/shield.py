"""Lets a step run a second time and leave no trace.

Every module keeps its identity and gets a copy of its `__dict__`, in which parameters, buffers, metric state and
containers are copies too. Putting the original dictionaries back undoes whatever the step did to them.
"""

import copy
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_gradguard import compat
from lightning_gradguard.nested import rebuilt
from lightning_gradguard.trace.places import is_user_file

_ATOMS = (int, float, bool, str, bytes, type(None))


class InertOptimizer(Optimizer):
    """Stands in for an optimizer: it holds the stand-in parameters, clears their gradients and never moves them."""

    def __init__(self, real: Any, copies: "Copies") -> None:
        groups = [{**group, "params": copies.of(group["params"])} for group in real.param_groups]
        vars(self).update(param_groups=groups, defaults=dict(real.defaults), state={}, _copies=copies)
        self.real = getattr(real, "optimizer", real)

    @property
    def optimizer(self) -> "InertOptimizer":
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def step(self, closure: Callable[[], Any] | None = None, **_: Any) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        vars(self)["_copies"].on_step(self.real)
        return loss

    @contextmanager
    def toggle_model(self, sync_grad: bool = True) -> Iterator[None]:
        yield


class Copies:
    """Copies what a step could change, once for each object, so that shared things stay shared."""

    def __init__(self, stack: ExitStack, whole: Mapping[int, Tensor]) -> None:
        self._stack, self._whole = stack, whole
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._swaps: deque[Any] = deque()
        self.on_step: Callable[[Optimizer], None] = lambda optimizer: None

    def of(self, item: Any) -> Any:
        """The copy to use in the place of `item`. Modules and the user's own objects stay, with new contents."""
        twin = self._of(item)
        while self._swaps:
            self._swap(self._swaps.popleft())
        return twin

    def _of(self, item: Any) -> Any:
        if type(item) in _ATOMS:
            return item
        if id(item) not in self._copies:
            self._copies[id(item)] = (item, item)
            self._copies[id(item)] = (item, self._copy(item))
        return self._copies[id(item)][1]

    def _copy(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return self._tensor(item)
        if isinstance(item, np.ndarray):
            return item if isinstance(item, np.memmap) else item.copy()
        if isinstance(item, tuple):
            return item if all(type(part) in _ATOMS for part in item) else rebuilt(item, list(map(self._of, item)))
        if isinstance(item, (list, deque, set, dict)):
            return self._container(item)
        if isinstance(item, (random.Random, np.random.Generator, np.random.RandomState)):
            return copy.deepcopy(item)
        if isinstance(item, torch.Generator):
            return item.clone_state()
        if isinstance(item, Optimizer):
            return InertOptimizer(item, self)
        if isinstance(item, (nn.Module, LRScheduler)) or _is_users_object(item):
            self._swaps.append(item)
        return item

    def _tensor(self, tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            return tensor
        data = self._whole.get(id(tensor), tensor).detach().clone()
        if not isinstance(tensor, nn.Parameter):
            return data.requires_grad_(tensor.requires_grad and tensor.is_leaf)
        # A stand-in takes the gradient, so the real `.grad`, DDP's reducer and the user's hooks see nothing.
        stand_in = nn.Parameter(data, tensor.requires_grad)
        if not compat.is_sharded(tensor):
            vars(stand_in).update(vars(tensor))
        return stand_in

    def _container(self, item: Any) -> Any:
        twin = copy.copy(item)
        if isinstance(item, dict):
            for key, part in item.items():
                if (other := self._of(part)) is not part:
                    twin[key] = other
        elif not isinstance(item, set):
            twin.clear()
            twin.extend(map(self._of, item))
        return twin

    def _swap(self, owner: Any) -> None:
        original = vars(owner)
        contents = {name: self._of(part) for name, part in original.items()}
        if self._whole:
            for table in compat.MODULE_HOOKS:
                hooks = contents.get(table, {})
                for key in [key for key, hook in hooks.items() if _is_sharding_hook(hook)]:
                    del hooks[key]
        self._stack.callback(object.__setattr__, owner, "__dict__", original)
        object.__setattr__(owner, "__dict__", contents)


@contextmanager
def shielded(model: nn.Module, whole: Mapping[int, Tensor] | None = None) -> Iterator[Copies]:
    """Inside, `model` is made of copies.

    Args:
        model: The model to shield.
        whole: The gathered value of each sharded parameter, by `id`. With any, the model runs unsharded.
    """
    with ExitStack() as stack:
        # A closure may still hold a real parameter.
        for parameter in model.parameters():
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        copies = Copies(stack, whole or {})
        with torch.no_grad():
            copies.of(model)
        stack.enter_context(compat.collectives_refused())
        stack.enter_context(compat.eager())
        stack.enter_context(torch.enable_grad())
        yield copies


def _is_sharding_hook(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed")


def _is_users_object(item: Any) -> bool:
    """Whether it is an instance of the user's own class, such as a replay buffer or a running mean."""
    if isinstance(item, type) or not hasattr(item, "__dict__") or isinstance(item, torch.utils.data.Dataset):
        return False
    kind = type(item)
    if kind.__module__ == "types":
        return kind.__name__ == "SimpleNamespace"
    if any(base.__name__ in ("Trainer", "Callback", "LightningDataModule") for base in kind.__mro__):
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return is_user_file(file) if file else kind.__module__ == "__main__"
