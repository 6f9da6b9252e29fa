"""Stands between the Trainer and `training_step`: records it on request, applies repairs, and keeps what a replay needs."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from lightning_gradguard import compat
from lightning_gradguard.callbacks.setups import Setup
from lightning_gradguard.nested import map_tensors, named_tensors, tensors_in
from lightning_gradguard.repair.patcher import Patcher
from lightning_gradguard.repair.skip import BufferBackup
from lightning_gradguard.trace.chance import RandomState
from lightning_gradguard.trace.intercept import Interceptor, run_under
from lightning_gradguard.trace.record import Recorder

# Each kept batch stays in memory until its optimizer step.
_MAX_WINDOW = 64


class Tee(Iterator[Any]):
    """The `dataloader_iter` of one step, remembering what was taken from it."""

    def __init__(self, source: Iterator[Any], keep: Callable[[Any], Any]) -> None:
        self._source, self._keep = source, keep
        self.taken: list[Any] = []

    def __next__(self) -> Any:
        item = next(self._source)
        self.taken.append(self._keep(item))
        return item

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)


@dataclass(slots=True)
class Batch:
    """One call of `training_step`, with the state from before it."""

    args: tuple[Any, ...]
    index: int
    chance: RandomState | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    losses: list[Tensor] = field(default_factory=list)
    #: The number of optimizer steps that have begun in it.
    steps: int = 0
    recorder: Recorder | None = None


class Steps:
    """Wraps the strategy's `training_step` for one fit. The model itself gets no hook."""

    def __init__(self, setup: Setup, keep: bool, back_up_buffers: bool) -> None:
        self._setup, self._keep = setup, keep
        self._strategy, self._model = setup.trainer.strategy, setup.model
        self._device = self._strategy.root_device
        self._shadowed = vars(self._strategy).get("training_step")
        self._training_step = self._strategy.training_step
        self._edits_batch: bool | None = None
        self._stepped = True
        #: The batches since the last optimizer step, and whether all of them are still here.
        self.window: deque[Batch] = deque(maxlen=_MAX_WINDOW)
        self.window_is_whole = True
        self.patcher = Patcher(self._model)
        self.buffers = BufferBackup(self._model) if back_up_buffers else None
        #: Called before each step; it gives a recorder if that step is to be recorded.
        self.before_step: Callable[[], Recorder | None] = lambda: None

    def install(self) -> None:
        self._strategy.training_step = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._stepped:
            self._start_window()
        self.window_is_whole = self.window_is_whole and len(self.window) < _MAX_WINDOW
        if isinstance(args[0], Iterator):
            args = (Tee(args[0], self._kept), *args[1:])
        batch = Batch(args, self._setup.trainer.fit_loop.epoch_loop.batch_idx, recorder=self.before_step())
        self.window.append(batch)
        if self._keep:
            batch.args, batch.chance, batch.attributes = self._kept(args), RandomState(self._device), dict(vars(self._model))
        versions = list(map(compat.version, tensors_in(args))) if self._edits_batch is None else None

        if batch.recorder is None and not self.patcher.treatments:
            output = self._training_step(*args, **kwargs)
        else:
            output = self._intercepted(batch, args, kwargs)

        if versions is not None:
            self._edits_batch = versions != list(map(compat.version, tensors_in(args)))
        if self._model.automatic_optimization and (loss := loss_of(output)) is not None:
            self.note_loss(loss)
        return output

    def note_loss(self, loss: Tensor) -> None:
        batch = self.window[-1]
        with compat.without_modes():
            batch.losses.append(loss.detach())
        if batch.recorder is not None:
            batch.recorder.at_loss(loss)

    def note_optimizer_step(self) -> None:
        self.window[-1].steps += 1
        self._stepped = True

    def end_batch(self) -> None:
        if self.window:
            self.window[-1].recorder = None
        if self._stepped:
            self.window.clear()
        if self.patcher.treatments:
            self.patcher.end_step()

    def uninstall(self) -> None:
        self.window.clear()
        if vars(self._strategy).get("training_step") is not self:
            return
        if self._shadowed is None:
            del self._strategy.training_step
        else:
            self._strategy.training_step = self._shadowed

    def _start_window(self) -> None:
        self._stepped, self.window_is_whole = False, True
        self.window.clear()
        if self.buffers is not None:
            self.buffers.save()

    def _kept(self, item: Any) -> Any:
        """The containers are always copied, since steps pop keys; the tensors only if the first step edited one."""
        return map_tensors(item, _same if self._edits_batch is False or not self._keep else _copy)

    def _intercepted(self, batch: Batch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        interceptors: list[Interceptor] = []
        if batch.recorder is not None:
            batch.recorder.label(named_tensors(args[0], "batch"))
            interceptors.append(batch.recorder)
        if self.patcher.treatments:
            interceptors.append(self.patcher)
        with compat.eager() if self.patcher.treatments else nullcontext():
            return run_under(interceptors, partial(self._training_step, *args, **kwargs))


def loss_of(output: Any) -> Tensor | None:
    loss = output if isinstance(output, Tensor) or not isinstance(output, Mapping) else output.get("loss")
    return loss if isinstance(loss, Tensor) else None


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
