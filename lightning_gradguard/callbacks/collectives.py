"""The engine's `Ranks` over a Lightning strategy with several processes."""

import itertools
import pickle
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


class StrategyRanks(Ranks):
    """Uses torch's process group where there is one, and else the strategy's own collectives, as on XLA."""

    def __init__(self, strategy: Any) -> None:
        self._strategy, self.rank, self.size = strategy, strategy.global_rank, strategy.world_size
        self._has_group = dist.is_available() and dist.is_initialized()
        #: The same on every rank, and different for each fit of a process.
        self._number = next(_INSTANCES)

    @override
    def highest(self, flags: list[int]) -> list[int]:
        votes = torch.tensor(flags, dtype=torch.int32, device=self._strategy.root_device)
        if self._has_group:
            dist.all_reduce(votes, dist.ReduceOp.MAX)
        else:
            votes = self._stacked(votes).amax(0)
        highest: list[int] = votes.tolist()
        return highest

    @override
    def total(self, tensor: Tensor) -> Tensor:
        total: Tensor = self._strategy.reduce(tensor, reduce_op="sum")
        return total

    @override
    def gather(self, item: _T) -> list[_T]:
        if not self._has_group:
            # XLA's `broadcast` needs equal lengths and plain data. A pickle ignores the padding after its end.
            data = pickle.dumps(item)
            padded = list(data.ljust(self.highest([len(data)])[0], b"\0"))
            rows = self._stacked(torch.tensor(padded, dtype=torch.int32, device=self._strategy.root_device))
            return [pickle.loads(bytes(row)) for row in rows.tolist()]
        items: list[Any] = [None] * self.size
        dist.all_gather_object(items, item)
        return items

    @override
    def first_to(self, event: str) -> int:
        if self._has_group:
            key = f"gradguard/{self._number}/{event}"
            # The store is gone once the rank that hosts it has crashed.
            with suppress(dist.DistError):
                return int(distributed.default_store().compare_set(key, "", str(self.rank)))
        return self.rank

    @override
    def all_reach(self, event: str, seconds: float) -> bool:
        if not self._has_group:
            return False
        store, key = distributed.default_store(), f"gradguard/{self._number}/reached/{event}"
        count, deadline = store.add(key, 1), time.monotonic() + seconds
        while count < self.size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            count = store.add(key, 0)
        # The first rank to decide does so for all, or one that came late would wait in a collective alone.
        return bool(int(store.compare_set(f"{key}/answer", "", str(int(count >= self.size)))))

    def _stacked(self, row: Tensor) -> Tensor:
        # XLA joins the rows end to end.
        rows: Tensor = self._strategy.all_gather(row).reshape(self.size, -1)
        return rows
