"""How the processes of one job agree. With one process, each of these is a no-op."""

import json
import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_gradguard import compat

_T = TypeVar("_T")


class Ranks:
    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self.rank: int = strategy.global_rank
        self.size: int = strategy.world_size
        self._native = self.size > 1 and dist.is_available() and dist.is_initialized()

    def highest(self, flags: list[int]) -> list[int]:
        """The maximum of each flag over the ranks. Integers, since gloo's maximum drops a NaN."""
        if self.size == 1:
            return flags
        votes = torch.tensor(flags, dtype=torch.int32, device=self._strategy.root_device)
        if self._native:
            dist.all_reduce(votes, dist.ReduceOp.MAX)
        else:
            votes = self._strategy.all_gather(votes).amax(0)
        highest: list[int] = votes.tolist()
        return highest

    def total(self, tensor: Tensor) -> Tensor:
        total: Tensor = self._strategy.reduce(tensor, reduce_op="sum") if self.size > 1 else tensor
        return total

    def gather(self, item: _T) -> list[_T]:
        """Each rank's item, in rank order. Only for the rare steps on which every rank knows to call it."""
        if self.size == 1:
            return [item]
        if not self._native:
            return [self._strategy.broadcast(item, source) for source in range(self.size)]
        items: list[Any] = [None] * self.size
        dist.all_gather_object(items, item)
        return items

    def first_to(self, event: str) -> int:
        """The first rank to reach an event that the others may never reach. It waits for none of them."""
        if not self._native:
            return self.rank
        return int(compat.default_store().compare_set(f"gradguard/{event}", "", str(self.rank)))


class Mailbox:
    """Brings a callback's state home from a spawned process, from which Lightning returns only the weights."""

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir(), f"gradguard-{uuid.uuid4().hex}.json")
        self._home = os.getpid()
        weakref.finalize(self, _remove_at_home, self._path, self._home)

    @property
    def away(self) -> bool:
        return os.getpid() != self._home

    def post(self, state: dict[str, Any]) -> None:
        handle, draft = tempfile.mkstemp(dir=self._path.parent)
        with os.fdopen(handle, "w") as file:
            json.dump(state, file)
        os.replace(draft, self._path)

    def collect(self) -> dict[str, Any] | None:
        if self.away or not self._path.exists():
            return None
        state: dict[str, Any] = json.loads(self._path.read_text())
        self._path.unlink()
        return state


def _remove_at_home(path: Path, home: int) -> None:
    if os.getpid() == home:
        path.unlink(missing_ok=True)
