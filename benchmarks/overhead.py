"""The time of a healthy step with each kind of gradient check, as a ratio to a bare step.

Two fits differ by more than the guard costs, so the first table times the checks inside one fit: every hook of the
callback, Lightning's dispatch of it, and the guard's wrapper around `training_step`. The second compares whole fits.

    python benchmarks/overhead.py [--all] [MODEL...]

It times the guard and the floor in a few minutes. `--all` adds the other checks, and takes about a quarter of an hour.
"""

import sys
from statistics import median
from time import perf_counter

import lightning as L
import numpy as np
import torch
from lightning.pytorch.utilities import grad_norm
from models import MODELS, fit

from lightning_gradguard import GradGuard, GradientMonitor

HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)
ROUNDS = 3


class Floor(L.Callback):
    def on_train_start(self, trainer, pl_module):
        self.parameters = list(pl_module.parameters())

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        torch.stack(torch._foreach_norm([p.grad for p in self.parameters])).tolist()


class GradNorm(L.Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        grad_norm(pl_module, 2)


class HandLoop(L.Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        [bool(p.grad.isfinite().all()) and bool(p.grad.any()) for p in pl_module.parameters()]


CHECKS = {
    "floor": lambda: [Floor()],
    "grad_norm": lambda: [GradNorm()],
    "hand loop": lambda: [HandLoop()],
    "GradGuard": lambda: [GradGuard()],
    "with monitor": lambda: [GradGuard(), GradientMonitor()],
}


class Stopwatch:
    """Two callbacks, between which the time counts as overhead, and two such wrappers around `training_step`."""

    def __init__(self):
        self.overheads, self.starts, self.total = [], [], 0.0
        self.before, self.after = self._bracket(-1), self._bracket(1)

    def _bracket(self, sign):
        def hook(*args):
            self.total += sign * perf_counter()

        def on_train_start(callback, trainer, pl_module):
            inner = trainer.strategy.training_step

            def training_step(*args):
                self.total -= sign * perf_counter()
                output = inner(*args)
                self.total += sign * perf_counter()
                return output

            trainer.strategy.training_step = training_step

        def end(*args):
            self.overheads.append(self.total + perf_counter())
            self.starts.append(perf_counter())
            self.total = 0.0

        hooks = dict.fromkeys(HOOKS, hook) | ({"on_train_batch_end": end} if sign > 0 else {})
        return type("Bracket", (L.Callback,), hooks | {"on_train_start": on_train_start})()

    def medians(self):
        """Of the overhead and of the step, over ten stretches of the fit. Means within each count rare work too."""
        steps = [later - earlier for earlier, later in zip(self.starts[4:], self.starts[5:], strict=False)]
        return tuple(
            median(map(np.mean, np.array_split(times, min(10, len(times))))) for times in (self.overheads[5:], steps)
        )


def timed(name, callbacks, shorter=1, **options):
    make, shape, steps = MODELS[name]
    watch = Stopwatch()
    torch.manual_seed(0)
    fit(make(), shape, max(steps // shorter, 10), [watch.before, *callbacks, watch.after], **options)
    return watch.medians()


def main(names, is_all):
    checks = CHECKS if is_all else {check: CHECKS[check] for check in ("floor", "GradGuard")}
    inside, whole = {}, {}
    for name in names:
        rounds = []
        for _ in range(ROUNDS):
            times = {"bare": timed(name, [])} | {check: timed(name, make()) for check, make in checks.items()}
            rounds.append(
                times | ({"detect_anomaly": timed(name, [], shorter=4, detect_anomaly=True)} if is_all else {})
            )
        inside[name] = {
            check: median((r[check][1] - r["bare"][0]) / (r[check][1] - r[check][0]) for r in rounds)
            for check in checks
        }
        whole[name] = {check: median(r[check][1] / r["bare"][1] for r in rounds) for check in list(rounds[0])[1:]}
        whole[name]["bare step, ms"] = 1000 * median(r["bare"][1] for r in rounds)
    for title, table in (("Hooks timed inside one fit", inside), ("Whole fits", whole)):
        columns = list(table[names[0]])
        print(f"\n{title}\n\n| Model | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
        for name, row in table.items():
            print(f"| {name} | {' | '.join(f'{value:.3f}' for value in row.values())} |")


if __name__ == "__main__":
    main([name for name in sys.argv[1:] if name != "--all"] or list(MODELS), "--all" in sys.argv)
