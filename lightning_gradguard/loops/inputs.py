"""What can be known of a batch in a loop that does not hand it over."""

import ast
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_gradguard import compat
from lightning_gradguard.compat import loops
from lightning_gradguard.engine.steps import PartOfBatch, Step
from lightning_gradguard.nested import loss_of, named_tensors, tensors_in
from lightning_gradguard.record import source
from lightning_gradguard.record.places import LOOP_FRAMES, is_user_file
from lightning_gradguard.replay.runner import Run


class ModuleInputs(PartOfBatch):
    """The arguments of the first module that a step calls, under the names that its `forward` has for them."""

    def __init__(
        self, module: nn.Module | None = None, args: tuple[Any, ...] = (), hook: FrameType | None = None
    ) -> None:
        """`hook` is the frame of the forward hook that was given `args`."""
        self._module, self._args = module, args
        self._kwargs = {} if hook is None else loops.keywords_of_module_call(hook)
        self.can_run_again = module is not None and torch.is_grad_enabled()
        self._autocast = compat.autocast_dtypes()

    def become(self, later: "ModuleInputs") -> None:
        vars(self).update(vars(later))

    @override
    def entries(self, step: Step) -> list[tuple[str, Tensor]]:
        code = getattr(inspect.unwrap(getattr(type(self._module), "forward", len)), "__code__", None)
        names = code.co_varnames[1 : code.co_argcount] if code else ()
        given = {names[at] if at < len(names) else f"args[{at}]": arg for at, arg in enumerate(self._args)}
        items = [*given.items(), *self._kwargs.items()]
        with compat.unobserved():
            # The targets are no argument. Reading a frame's variables keeps them alive, so only a NaN is worth it.
            if not (step.is_over or all(loss.isfinite().all() for loss in step.losses)):
                items = [*_loop_variables(), *items]
            return [entry for name, item in items for entry in named_tensors(item, name) if entry[1].is_leaf]

    @override
    def rerun(self, step: Step, loss_scale: float) -> Callable[[Run], None] | None:
        return partial(self._call_again, step, loss_scale) if self.can_run_again else None

    def _call_again(self, step: Step, loss_scale: float, run: Run) -> None:
        assert self._module is not None
        step.rewind_attributes(run)
        run.label(self.entries(step))
        with ExitStack() as stack:
            for kind in self._autocast.keys() | compat.autocast_dtypes().keys():
                stack.enter_context(torch.autocast(kind, self._autocast.get(kind), kind in self._autocast))
            loss = run.forward(partial(_mean_output, self._module, self._args, self._kwargs))
        run.backward(loss, loss_scale)


def _mean_output(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    output = module(*args, **kwargs)
    # Any output after the prediction may be one that the real loss does not use.
    loss = loss_of(output)
    return next(each for each in tensors_in(output if loss is None else loss) if each.requires_grad).float().mean()


def _loop_variables() -> Iterator[tuple[str, Any]]:
    """Those of the innermost `for` statement that the user's code is in."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        nodes = (
            source.enclosing(source.Spot(frame.f_code, frame.f_lasti)) if is_user_file(frame.f_code.co_filename) else ()
        )
        if statements := [node for node in nodes if isinstance(node, ast.For)]:
            names = [node.id for node in ast.walk(statements[-1].target) if isinstance(node, ast.Name)]
            yield from ((name, frame.f_locals.get(name)) for name in names)
        if statements or frame in LOOP_FRAMES:
            return
