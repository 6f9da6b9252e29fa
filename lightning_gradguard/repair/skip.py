"""Keeps what a forward pass changes, so that a bad step can be taken back."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from lightning_gradguard import compat


class BufferBackup:
    """A copy of every buffer from before a step. A NaN in the forward pass stays in BatchNorm's statistics for good."""

    def __init__(self, model: nn.Module) -> None:
        tables = [compat.own_buffers(module) for module in model.modules()]
        self._tables = [table for table in tables if table]
        self._places: list[tuple[dict[str, Tensor | None], str, Tensor]] = []
        self._layout: list[tuple[int, torch.Size]] = []
        self._copies: list[Tensor] = []
        self._batches: list[tuple[list[Tensor], list[Tensor]]] = []

    def save(self) -> None:
        places = [(table, name, buffer) for table in self._tables for name, buffer in table.items() if _plain(buffer)]
        layout = [(id(buffer), buffer.shape) for *_, buffer in places if buffer is not None]
        with torch.no_grad():
            if layout == self._layout:
                for copies, buffers in self._batches:
                    compat.fused_copy(copies, buffers)
                return
            self._places, self._layout = places, layout  # type: ignore[assignment]
            self._copies = [buffer.detach().clone() for *_, buffer in self._places]
        batches: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for copy, (*_, buffer) in zip(self._copies, self._places, strict=True):
            batches[buffer.device, buffer.dtype][0].append(copy)
            batches[buffer.device, buffer.dtype][1].append(buffer)
        self._batches = list(batches.values())

    def restore(self) -> None:
        for copy, (table, name, buffer) in zip(self._copies, self._places, strict=True):
            table[name] = buffer
            # Through `.data`, since a new version would break a backward pass that is still to come.
            if buffer.shape != copy.shape:
                buffer.data = copy.clone()
            elif not torch.equal(buffer, copy):  # an expanded buffer cannot be written to, and so has not changed
                buffer.data.copy_(copy)


def _plain(buffer: Tensor | None) -> bool:
    return buffer is not None and buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer)
