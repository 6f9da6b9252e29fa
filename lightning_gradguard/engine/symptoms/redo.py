"""Computes a bad step's gradients again, with a safe backward pass at the sites that leaked."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_gradguard.engine.gradients import loss_scale
from lightning_gradguard.engine.readings import GradientReading
from lightning_gradguard.engine.replays import Gathered
from lightning_gradguard.engine.symptoms.base import Parts
from lightning_gradguard.repair.active import Repair
from lightning_gradguard.replay.runner import NoReplay, Replay, Run
from lightning_gradguard.replay.signals import deferred_signals
from lightning_gradguard.verdicts import NONFINITE

# Compiled kernels in half precision differ from the eager ones of a replay by about this much.
_RELATIVE_MARGIN, _ABSOLUTE_MARGIN = 1e-2, 1e-6


def true_gradients(
    parts: Parts, reading: GradientReading, repairs: list[Repair], gathered: Gathered
) -> dict[str, Tensor | None] | NoReplay | None:
    """This rank's gradients for the parameters whose own are not finite, or None if the repairs do not cure them."""
    replays = [parts.replayer.of(step, gathered, for_use=True) for step in parts.window.steps]
    steps = [replay for replay in replays if isinstance(replay, Replay)]
    if len(steps) < len(replays):
        return next(replay for replay in replays if isinstance(replay, NoReplay))

    def all_batches(run: Run) -> None:
        # Behind one shield, so that the gradients add up, and are cleared or clipped, as they were in the real step.
        for replay in steps:
            with replay.rng.rewound():
                replay.step(run)

    with deferred_signals():
        outcome = replace(steps[-1], step=all_batches).attempt(lambda: parts.replayer.with_repairs(*repairs))
    if isinstance(outcome, NoReplay):
        return outcome
    grads = {name: outcome.grads.get(name) for name in reading.with_verdict(NONFINITE)}
    # One of several ranks may well have no gradient for a parameter. A single one has failed to reach it.
    is_complete = parts.host.ranks.size > 1 or all(grad is not None for grad in grads.values())
    # Under manual optimization the guard sees a loss only once it is scaled.
    scale = loss_scale(parts.host) if parts.host.can.manual_optimization else 1.0
    real = [loss for step in parts.window.steps for loss in step.losses]
    is_same_step = all(
        _is_close(replayed * scale, loss) for replayed, loss in zip(outcome.losses[-1:], real[-1:], strict=False)
    )
    return grads if is_complete and is_same_step and not outcome.nonfinite(reading.names) else None


def _is_close(replayed: Tensor, real: Tensor) -> bool:
    """A replay that computes another loss gives the gradient of another step."""
    return bool(torch.isclose(replayed.float(), real.detach().float(), _RELATIVE_MARGIN, _ABSOLUTE_MARGIN).all())
