"""The engine's `Ranks` over torch's default process group."""

import itertools
import time
from contextlib import suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_gradguard.compat import distributed
from lightning_gradguard.engine.host import Ranks

_T = TypeVar("_T")
_POLL_SECONDS = 0.01
_INSTANCES = itertools.count()


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


class GroupRanks(Ranks):
    """`device` is where the group's back end takes this rank's tensors."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.rank, self.size = device, dist.get_rank(), dist.get_world_size()
        #: The same on every rank, and different for each fit of a process.
        self._number = next(_INSTANCES)

    @override
    def highest(self, flags: list[int]) -> list[int]:
        votes = torch.tensor(flags, dtype=torch.int32, device=self._device)
        dist.all_reduce(votes, dist.ReduceOp.MAX)
        highest: list[int] = votes.tolist()
        return highest

    @override
    def total(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor)
        return tensor

    @override
    def gather(self, item: _T) -> list[_T]:
        items: list[Any] = [None] * self.size
        dist.all_gather_object(items, item)
        return items

    @override
    def first_to(self, event: str) -> int:
        key = f"gradguard/{self._number}/{event}"
        # The store is gone once the rank that hosts it has crashed.
        with suppress(dist.DistError):
            return int(distributed.default_store().compare_set(key, "", str(self.rank)))
        return self.rank

    @override
    def all_reach(self, event: str, seconds: float) -> bool:
        store, key = distributed.default_store(), f"gradguard/{self._number}/reached/{event}"
        count, deadline = store.add(key, 1), time.monotonic() + seconds
        while count < self.size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            count = store.add(key, 0)
        # The first rank to decide does so for all, or one that came late would wait in a collective alone.
        return bool(int(store.compare_set(f"{key}/answer", "", str(int(count >= self.size)))))
