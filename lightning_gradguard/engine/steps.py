"""Keeps the steps that made the current gradients, with what a replay needs in order to run them again."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gradguard import compat
from lightning_gradguard.checks.base.view import Position
from lightning_gradguard.compat import compiler
from lightning_gradguard.nested import map_tensors, named_tensors, tensors_in, with_new_containers
from lightning_gradguard.record.graph import Record
from lightning_gradguard.record.recorder import Recorder
from lightning_gradguard.repair.skip import StepBackup
from lightning_gradguard.replay.rng import RandomState, with_own_stream

# Each kept batch stays in memory until its optimizer step.
_MAX_WINDOW = 64


@dataclass
class Habits:
    """Copying the batch and the host's random streams is left out until a probed step has shown that it is needed."""

    edits_batch: bool = False
    draws_on_host: bool = False


class Tee(Iterator[Any]):
    """An iterator of batches that a step is given, remembering what the step took from it."""

    def __init__(self, source: Iterator[Any], keep: Callable[[Tensor], Tensor]) -> None:
        self._source, self._keep = source, keep
        self.taken: list[Any] = []

    def __next__(self) -> Any:
        item = next(self._source)
        self.taken.append(map_tensors(item, self._keep))
        return item

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)


@dataclass(slots=True)
class Step:
    """One call of the user's step, with the state from before it. Its first argument, if any, is the batch."""

    args: tuple[Any, ...]
    position: Position
    rng: RandomState | None = None
    #: The model's own attributes.
    attributes: dict[str, Any] = field(default_factory=dict)
    losses: list[Tensor] = field(default_factory=list)
    #: The optimizer steps that have begun in it, each with the number of losses that its record had by then.
    optimizer_steps: list[tuple[int, Optimizer]] = field(default_factory=list)
    wants_record: bool = False
    #: Whether its last backward pass has failed or is about to, so that a replay stops there.
    fails_in_backward: bool = False
    recorder: Recorder | None = None

    def record(self) -> Record | None:
        return None if self.recorder is None else self.recorder.record()

    def entries(self) -> list[tuple[str, Tensor]]:
        """Each tensor of the batch, with the expression that reaches it."""
        given = self.args[0] if self.args else None
        batches = [item[0] for item in given.taken] if isinstance(given, Tee) else [given]
        return [entry for batch in batches for entry in named_tensors(batch, "batch")]


class StepWindow:
    """The steps since the last step of any optimizer.

    Args:
        model: The model.
        habits: Keeps what the probes have seen.
        for_replay: Whether to keep what a replay needs.
        for_skip: Whether to keep what taking the steps back needs.
    """

    def __init__(self, model: nn.Module, habits: Habits, for_replay: bool, for_skip: bool) -> None:
        self._model, self._habits, self._for_replay = model, habits, for_replay
        self._device = with_own_stream(next((p.device for p in model.parameters()), torch.device("cpu")))
        self._windows = 0
        self._versions: list[int] = []
        #: Whether `end_probe` is to be called once the step's forward pass is over.
        self.is_probing = False
        self._has_stepped = self._is_complete = True
        #: For each optimizer, the window of its last step, and the windows since the one before.
        self._last_windows: dict[int, tuple[int, int]] = {}
        self._fresh_losses: deque[Tensor] = deque(maxlen=_MAX_WINDOW)
        self.steps: deque[Step] = deque(maxlen=_MAX_WINDOW)
        self.backup = StepBackup(model) if for_skip else None

    @property
    def current(self) -> Step:
        return self.steps[-1]

    def tee(self, batches: Iterator[Any]) -> Tee:
        return Tee(batches, _copy if self._for_replay else lambda tensor: tensor)

    def begin(self, args: tuple[Any, ...], position: Position, is_probe: bool) -> Step:
        """A probed step is copied in full, to see which of the copies the later ones need."""
        if self._has_stepped:
            self._has_stepped = False
            self._is_complete = True
            self._windows += 1
            self.steps.clear()
            if self.backup is not None:
                self.backup.save(is_probe)
        elif len(self.steps) == _MAX_WINDOW:
            self._is_complete = False
        rng, attributes = None, {}
        if self._for_replay:
            self.is_probing = is_probe
            if is_probe:
                self._versions = _versions(args)
            # The containers are always copied, since steps pop keys.
            if args and (is_probe or self._habits.edits_batch):
                args = (map_tensors(args[0], _copy), *args[1:])
            elif args:
                args = (with_new_containers(args[0]), *args[1:])
            rng = RandomState(self._device, is_probe or self._habits.draws_on_host)
            attributes = vars(self._model).copy()
        self.steps.append(step := Step(args, position, rng, attributes, [], []))
        return step

    def end_probe(self, args: tuple[Any, ...]) -> None:
        if (rng := self.current.rng) is not None:
            self._habits.edits_batch |= self._versions != _versions(args)
            self._habits.draws_on_host = self._habits.draws_on_host or rng.host_has_moved()

    def note_loss(self, loss: Tensor) -> None:
        step, value = self.steps[-1], loss.detach()
        if step.recorder is not None:
            step.losses.append(step.recorder.at_loss(loss))
        else:
            if self._device is not None and loss.is_cuda and compiler.may_compile():
                # A CUDA graph writes its next result over this one.
                value = value.clone()
            # Without its graph, which is then freed when it would be without the guard.
            step.losses.append(loss if loss.is_leaf and loss.requires_grad else value)
        if not value.ndim:
            self._fresh_losses.append(value)
        elif value.numel() == 1:
            self._fresh_losses.append(value.reshape(()))

    def note_optimizer_step(self, optimizer: Optimizer) -> list[Tensor]:
        """Returns the losses since the last optimizer step."""
        step = self.steps[-1]
        step.optimizer_steps.append((len(step.recorder.losses) if step.recorder else 0, optimizer))
        self._has_stepped = True
        last, _ = self._last_windows.get(id(optimizer), (0, 0))
        self._last_windows[id(optimizer)] = self._windows, self._windows - last
        losses = list(self._fresh_losses)
        self._fresh_losses.clear()
        return losses

    def holds_all_of(self, optimizer: Optimizer) -> bool:
        """Whether the window has every step since this optimizer's last one, and so all that made its gradients."""
        return self._is_complete and self._last_windows[id(optimizer)][1] <= 1

    def end_step(self) -> None:
        if self._has_stepped:
            self.steps.clear()
        elif self.steps:
            self.current.recorder = None
            self.current.losses = [loss.detach() for loss in self.current.losses]


def _versions(args: tuple[Any, ...]) -> list[int]:
    return list(map(compat.version, tensors_in(args)))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
