"""What the guard costs on a CUDA device: the time of a healthy step and the peak memory, as ratios to a bare fit.

The guard's one transfer waits for the backward pass, so timing its hooks would count the device's own work. Whole
fits take turns instead. The batches are on the device already, so that a bare step never waits for it.

    python benchmarks/accelerator.py
"""

import gc
from statistics import median

import lightning as L
import torch
from models import MODELS, fit, transformer
from overhead import Floor
from torch import nn

from lightning_gradguard import GradGuard

LARGE = (lambda: transformer(1024, 12), (32, 512, 1024), 30)
TIMED = {
    "12-layer transformer": LARGE,
    "transformer": (*MODELS["transformer"][:2], 80),
    "mlp": (*MODELS["mlp"][:2], 400),
}
CHECKS = {"bare": list, "floor": lambda: [Floor()], "GradGuard": lambda: [GradGuard()]}
ROUNDS, WARMUP = 3, 8


class Clock(L.Callback):
    """The median time of a step after the first few, by the device's own clock."""

    def __init__(self) -> None:
        self.events = []

    def on_train_batch_start(self, *args: object) -> None:
        self.events.append(torch.cuda.Event(enable_timing=True))
        self.events[-1].record()

    def milliseconds(self) -> float:
        torch.cuda.synchronize()
        return median(map(torch.cuda.Event.elapsed_time, self.events[WARMUP:], self.events[WARMUP + 1 :]))


class Fault(nn.Module):
    """A branch whose gradient is cut, or which turns to NaN in the backward pass from the fifth step on."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind, self.steps, self.gain = kind, 0, nn.Parameter(torch.ones(()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.steps += 1
        level = self.gain - 2 * (self.kind == "NaN" and self.steps >= 5)
        return x + (level.round() if self.kind == "dead" else torch.where(level > 0, level.sqrt(), level))


def run(net: nn.Module, shape: tuple[int, ...], steps: int, callbacks: list[L.Callback]) -> None:
    fit(net, shape, steps, callbacks, accelerator="cuda", precision="bf16-mixed")


def step_time(name: str, check: str) -> float:
    make, shape, steps = TIMED[name]
    with torch.device("cuda"):
        net = make()
    run(net, shape, steps, [clock := Clock(), *CHECKS[check]()])
    return clock.milliseconds()


def peak(fault: str, guards: list[GradGuard]) -> int:
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    with torch.device("cuda"):
        net = nn.Sequential(LARGE[0](), Fault(fault))
    run(net, LARGE[1], 7, guards)
    for guard in guards:
        assert [each.certainty for each in guard.findings] == ([] if fault == "none" else ["confirmed"]), guard.findings
    return torch.cuda.max_memory_allocated()


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for name in TIMED:
        rounds = [{check: step_time(name, check) for check in CHECKS} for _ in range(ROUNDS)]
        ratios = ", ".join(f"{check} {median(r[check] / r['bare'] for r in rounds):.3f}" for check in list(CHECKS)[1:])
        print(f"{name}: a bare step takes {median(r['bare'] for r in rounds):.1f} ms; {ratios}")
    bare = peak("none", [])
    ratios = ", ".join(f"{fault} {peak(fault, [GradGuard()]) / bare:.3f}" for fault in ("none", "dead", "NaN"))
    print(f"peak memory of the 12-layer transformer, bare {bare / 2**30:.1f} GiB, by fault: {ratios}")
