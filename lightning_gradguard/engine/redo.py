"""Computes a bad step's gradients again, with a safe backward pass at the sites that leaked."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_gradguard.engine.gradients import loss_scale
from lightning_gradguard.engine.host import Host
from lightning_gradguard.engine.replays import Replayer
from lightning_gradguard.engine.steps import Step
from lightning_gradguard.repair.active import Repair
from lightning_gradguard.replay.runner import NoReplay, Replay, Run

# Compiled kernels in half precision differ from the eager ones of a replay by about this much.
_RELATIVE_MARGIN, _ABSOLUTE_MARGIN = 1e-2, 1e-6


def true_gradients(
    host: Host, replayer: Replayer, steps: Sequence[Step], names: Sequence[str], repairs: list[Repair]
) -> dict[str, Tensor | None] | NoReplay | None:
    """This rank's gradients for `names`, or None if the repairs do not cure them."""
    replays: list[Replay] = []
    for step in steps:
        if isinstance(replay := replayer.of(step, for_use=True), NoReplay):
            return replay
        replays.append(replay)

    def all_batches(run: Run) -> None:
        # Behind one shield, so that the gradients add up, and are cleared or clipped, as they were in the real step.
        for replay in replays:
            with replay.rng.rewound():
                replay.step(run)

    outcome = replace(replays[-1], step=all_batches).attempt(lambda: replayer.with_repairs(*repairs))
    if isinstance(outcome, NoReplay):
        return outcome
    if outcome.nonfinite(names) or not all(name in outcome.grads for name in names):
        return None
    grads = {name: outcome.grads[name] for name in names}
    # One of several ranks may well have no gradient for a parameter. A single one has failed to reach it.
    is_complete = host.ranks.size > 1 or all(grad is not None for grad in grads.values())
    # Under manual optimization the guard sees a loss only once it is scaled.
    scale = loss_scale(host) if host.can.manual_optimization else 1.0
    real = [loss for step in steps for loss in step.losses]
    is_same_step = not (real and outcome.losses) or _is_close(outcome.losses[-1] * scale, real[-1])
    return grads if is_complete and is_same_step else None


def _is_close(replayed: Tensor, real: Tensor) -> bool:
    """A replay that computes another loss gives the gradient of another step."""
    return bool(torch.isclose(replayed.float(), real.detach().float(), _RELATIVE_MARGIN, _ABSOLUTE_MARGIN).all())
