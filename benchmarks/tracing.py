"""What investigating and repairing cost: scaling with the size of a step, and a repaired site.

python benchmarks/tracing.py
"""

from statistics import median
from time import perf_counter

import lightning as L
import torch
from models import MODELS, fit, transformer
from torch import nn

from lightning_gradguard import GradGuard, diagnose
from lightning_gradguard.repair.patcher import applied


def scaling(operations: int) -> str:
    """A whole diagnosis: the record, the analysis and both playbacks."""
    layer, x = nn.Linear(4, 4), torch.randn(4, 4)

    def step() -> torch.Tensor:
        h = layer(x).round()
        for _ in range(operations):
            h = h * 1.0
        return (h - 9).square().sum()

    start = perf_counter()
    [finding] = diagnose(layer, step)
    seconds = perf_counter() - start
    return f"{operations:,} operations: {seconds:.1f} s, {finding.certainty}"


class StepTimes(L.Callback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_train_batch_start(self, *args: object) -> None:
        self.start = perf_counter()

    def on_train_batch_end(self, *args: object) -> None:
        self.seconds.append(perf_counter() - self.start)


class Snap(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.where(x > 0, 1.0, -1.0)


class Alternating(L.Callback):
    """Swaps the site for one with a hand-written identity gradient on every second step, and hides the repair."""

    def __init__(self, guard: GradGuard) -> None:
        self.guard, self.repairs = guard, []

    def on_train_batch_start(self, trainer: L.Trainer, pl_module: L.LightningModule, batch: object, index: int) -> None:
        if index < 10:
            return
        active, site = self.guard._state.repairs, pl_module.net[2]
        self.repairs = self.repairs or list(active)
        active[:] = [] if index % 2 else self.repairs
        applied(active, self.guard._engine._repairer.patcher)
        site.forward = (lambda x: x + (Snap.forward(site, x) - x).detach()) if index % 2 else Snap.forward.__get__(site)


def repair_cost() -> str:
    net, times, guard = transformer(), StepTimes(), GradGuard(on_dead="straight_through")
    net.insert(2, Snap())
    fit(net, MODELS["transformer"][1], 70, [Alternating(guard), times, guard])
    ratio = median(
        repaired / by_hand for repaired, by_hand in zip(times.seconds[10::2], times.seconds[11::2], strict=True)
    )
    return f"a repaired site ({guard.findings[0].action}): {ratio:.3f} of a transformer step that is fixed by hand"


if __name__ == "__main__":
    torch.set_num_threads(1)
    scaling(100)
    for line in (scaling(1_000), scaling(10_000), repair_cost()):
        print(line)
