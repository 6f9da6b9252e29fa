"""Lets a step run a second time and leave no trace, without copying the model.

Gradients go to stand-ins. Each tensor and each Python object is saved just before the step changes it, and put back
afterwards. Where that cannot be done, the step is stopped before it makes the change.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_gradguard import compat
from lightning_gradguard.compat import compiler
from lightning_gradguard.replay.python_state import PythonState
from lightning_gradguard.replay.signals import deferred_signals
from lightning_gradguard.replay.stand_ins import SMALL_TENSOR, StandIns
from lightning_gradguard.replay.undo import UndoLog
from lightning_gradguard.replay.unsharded import drop_sharding_hooks
from lightning_gradguard.replay.write_barrier import WriteBarrier

_T = TypeVar("_T")


class Shield:
    """The protection of one replay.

    Args:
        model: The model to shield.
        gathered_parameters: The whole value of each sharded parameter, by `id`. With any, the model runs unsharded.
        strict: Whether to raise `Refused` before a change that cannot be put back.
        for_use: Whether the gradients are to be used. They are then kept, and no collective is answered locally.
        keep_gradients: Whether to keep them anyway.
    """

    stand_ins: StandIns

    def __init__(
        self,
        model: nn.Module,
        gathered_parameters: Mapping[int, Tensor],
        strict: bool = True,
        for_use: bool = False,
        keep_gradients: bool = False,
    ) -> None:
        self._model, self._gathered, self._keep = model, gathered_parameters, keep_gradients or for_use
        self.undo = UndoLog(strict)
        self.python = PythonState(self.undo)
        self._barrier = WriteBarrier(self.undo, answers_collectives=not for_use)
        self._guarded_node: Any = None

    def run(self, function: Callable[[], _T]) -> _T:
        with deferred_signals():
            try:
                try:
                    return self._run(function)
                finally:
                    self.undo.roll_back()
            finally:
                # For an interrupt that came just as the first rollback began.
                self.undo.roll_back()

    def backward(self, function: Callable[[], object]) -> None:
        """Run a backward pass. Built-in derivatives write nothing outside, so the barrier waits for Python code."""
        if self._keep or compat.top_dispatch_mode() is not self._barrier:
            function()
            return
        with compat.without_top_dispatch_mode():
            self.python.on_foreign_call = self._raise_barrier
            try:
                function()
            finally:
                self.python.on_foreign_call = self._guarded_node = None

    def _raise_barrier(self) -> None:
        node = compat.running_backward_node()
        if node is not None and node is not self._guarded_node:
            self._guarded_node = node
            compat.push_dispatch_mode(self._barrier)

    def _run(self, function: Callable[[], _T]) -> _T:
        self.stand_ins = StandIns(self._model, self.undo, self._barrier, self._gathered, self._keep)
        for buffer in self._model.buffers():
            # A Triton or CUDA kernel may update its statistics unseen.
            if not nn.parameter.is_lazy(buffer) and not buffer.is_meta and buffer.numel() <= SMALL_TENSOR:
                self._barrier.save(buffer)
        if self._gathered:
            drop_sharding_hooks(self._model, self.undo)
        with ExitStack() as stack:
            stack.enter_context(compiler.eager())
            stack.enter_context(torch.enable_grad())
            # An accelerator's backward pass would run on a thread that is not followed.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(self._barrier)
            stack.enter_context(self.python.followed())
            result = function()
        self.undo.check()
        return result
