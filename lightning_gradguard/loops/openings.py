"""Sees where a step may begin: at a call of one of the model's modules, or at a use of one of its parameters."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle
from typing_extensions import override

from lightning_gradguard import compat
from lightning_gradguard.loops.inputs import ModuleInputs
from lightning_gradguard.nested import tensors_in
from lightning_gradguard.record.intercept import Interceptor, Region, Routed, standing
from lightning_gradguard.record.spellings import spelling_of

#: Is given the module or the function that is about to be called, and what is known of the batch.
OnOpening = Callable[[object, ModuleInputs], None]


def is_training_call(module: nn.Module) -> bool:
    """False for an evaluation, and while torch traces the code. A module in training under `no_grad` may be a cut."""
    is_training = torch.is_grad_enabled() or (module.training and not torch.is_inference_mode_enabled())
    return is_training and not compat.jit_tracer()


class Openings:
    """Calls `on_opening` at each such place, while it is listening.

    A hook on the model itself would go into its copies and pickles, and turn off the fused path of transformer layers.
    So the hook is global, and is there only while it is needed. Seeing a parameter takes a mode, which slows every call
    of torch, so that is done only if the coming step may have to be intercepted from its first operation.
    """

    def __init__(self, model: nn.Module, hears: Callable[[], bool], on_opening: OnOpening) -> None:
        self._model, self._hears, self._on_opening = model, hears, on_opening
        self._modules = set(map(id, model.modules()))
        self._hook: RemovableHandle | None = None
        self._gate: _Gate | None = None
        self._with_gate = ExitStack()

    def listen(self, for_modules: bool, for_parameters: bool = False) -> None:
        if for_modules and self._hook is None:
            self._hook = register_module_forward_pre_hook(self._before_module)
        elif self._hook is not None and not for_modules:
            self._hook.remove()
            self._hook = None
        if for_parameters and self._gate is None:
            self._modules = set(map(id, self._model.modules()))
            self._gate = _Gate(self._model, self._hears, self._on_opening)
            self._with_gate.enter_context(standing([self._gate], sees_first=True))
        elif self._gate is not None:
            self._gate.is_open = for_parameters
            # torch takes a mode off the stack while that handles a call, and then puts it back.
            if not for_parameters and self._gate in compat.active_modes():
                self._with_gate.close()
                self._gate = None

    def close(self) -> None:
        self.listen(for_modules=False)
        self._with_gate.close()

    def _before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        if id(module) in self._modules and is_training_call(module) and self._hears():
            self._on_opening(module, ModuleInputs(module, args, sys._getframe()))


class _Gate(Interceptor):
    """Sees each call before the other interceptors do, so that those of a step that it begins see that call too."""

    def __init__(self, model: nn.Module, hears: Callable[[], bool], on_opening: OnOpening) -> None:
        super().__init__(model)
        self._parameters, self._hears, self._on_opening = set(map(id, model.parameters())), hears, on_opening
        self.is_open = True

    @override
    def intercept(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_listening():
            # An `autograd.Function` may call modules, and turns the gradients off for that.
            if type(func) is Routed and func.function is not None:
                self._on_opening(func.function, ModuleInputs())
            elif not self._parameters.isdisjoint(map(id, tensors_in((*args, *kwargs.values())))):
                op = spelling_of(func, kwargs).op
                if not (op.describes or op.configures or op.name == "grad"):
                    self._on_opening(op, ModuleInputs())
        return func(*args, **kwargs)

    @override
    def expect_region(self) -> None:
        if self._is_listening():
            self._on_opening(Region, ModuleInputs())

    @override
    def follows(self, region: Region) -> bool:
        return False

    def _is_listening(self) -> bool:
        return self.is_open and torch.is_grad_enabled() and self._hears()
