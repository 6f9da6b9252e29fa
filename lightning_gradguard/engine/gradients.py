"""Reads, drops, replaces and supplies gradients, in step with the other ranks, the loss scaler and DDP's reducer."""

import importlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard import compat
from lightning_gradguard.checks.base.view import Gradients
from lightning_gradguard.compat import distributed
from lightning_gradguard.engine.host import ALONE, Host, Ranks, optimizer_key
from lightning_gradguard.engine.parameters import ParameterIndex
from lightning_gradguard.report.console import say
from lightning_gradguard.verdicts import LIVE, Reading

#: The verdict of a rank that cannot read its gradients, which loses to any verdict of another.
UNREADABLE = -1


class GradientReader:
    """Takes the readings of one fit."""

    def __init__(self, host: Host, index: ParameterIndex) -> None:
        self._host, self._index = host, index
        self._has_failed = False

    def is_sharded(self, optimizer: Optimizer) -> bool:
        """Whether each rank has only a part of its gradients. Those of replicas are the same on all."""
        is_split = self._host.can.sharded or self._host.can.flat_parameters is not None
        return is_split and any(name in self._index.by_name for name in self._index.held_by(optimizer).names)

    def ranks_stepping(self, optimizer: Optimizer) -> Ranks:
        """The ranks that are sure to take this step together. Under manual optimization, each may step its own."""
        return self._host.ranks if not self._host.can.manual_optimization or self.is_sharded(optimizer) else ALONE

    def read(self, optimizer: Optimizer, losses: Sequence[Tensor] = ()) -> Gradients | None:
        """This rank's verdicts. None, on every rank, while the gradients are not complete."""
        _, names, parameters = self._index.held_by(optimizer)
        try:
            own = self._host.read_gradients(parameters, losses)
        except (RuntimeError, TypeError) as error:
            if not self._has_failed:
                say(f"GradGuard: the gradients cannot be read, so such steps go unchecked ({error!r})")
            self._has_failed = True
            own = Reading([UNREADABLE] * len(parameters), [0.0] * len(parameters), False)
        if own is None:
            return None
        key = optimizer_key(self._host, optimizer)
        return Gradients(optimizer, key, names, parameters, own.verdicts, own.norms, own.loss, own.all_live)

    def voted(self, gradients: Gradients, flags: list[bool]) -> tuple[Gradients, list[bool]]:
        """The verdicts on whole parameters, and each flag of any rank that steps with this one, in one collective."""
        ranks = self.ranks_stepping(gradients.optimizer)
        if ranks.size == 1 or not self.is_sharded(gradients.optimizer):
            return gradients, [bool(vote) for vote in ranks.highest([*flags])] if flags else []
        votes = ranks.highest([*flags, *gradients.verdicts])
        verdicts = votes[len(flags) :]
        gradients = gradients._replace(verdicts=verdicts, all_live=verdicts.count(LIVE) == len(verdicts))
        return gradients, [bool(vote) for vote in votes[: len(flags)]]


def loss_scale(host: Host) -> float:
    return float(host.scaler.get_scale()) if host.scaler else 1.0


def scale_left_in(host: Host, optimizer: Optimizer) -> float:
    """The factor that the gradients still hold: a fused optimizer unscales them itself."""
    return 1.0 if host.scaler is None or compat.was_unscaled(host.scaler, optimizer) else loss_scale(host)


def drop(host: Host, reading: Gradients) -> None:
    """Make the coming optimizer step do nothing."""
    if host.scaler is not None and not compat.was_unscaled(host.scaler, reading.optimizer):
        host.scaler.unscale_(reading.optimizer)
    host.skip_step(reading.parameters)


def overwrite(host: Host, reading: Gradients, grads: Mapping[str, Tensor | None]) -> None:
    """Replace the gradients by this rank's `grads`, computed at the scaler's scale. Every rank must call it."""
    factor = scale_left_in(host, reading.optimizer) / loss_scale(host) / host.ranks.size
    parameters = dict(zip(reading.names, reading.parameters, strict=True))
    for name, grad in grads.items():
        parameter = parameters[name]
        if grad is None:
            grad = torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device)
        grad = host.ranks.total(grad) * factor
        if compat.is_sharded(parameter):
            shard: Any = parameter
            distribute = importlib.import_module("torch.distributed.tensor").distribute_tensor
            grad = distribute(grad, shard.device_mesh, shard.placements)
        # DDP's buckets may be the very memory of the gradient.
        parameter.grad = grad if grad.is_sparse or parameter.grad is None else parameter.grad.copy_(grad)
    if host.scaler is not None and compat.was_unscaled(host.scaler, reading.optimizer):
        compat.forget_overflow(host.scaler, reading.optimizer)


def reduction_is_stuck(host: Host) -> bool:
    """Whether plain DDP has missed a gradient on this rank, and will raise on the next batch."""
    ddp = host.ddp
    if ddp is None or ddp.find_unused_parameters or ddp.static_graph:
        return False
    return distributed.reduction_is_unfinished(ddp)


def finish_reduction(trained: Iterable[Tensor]) -> None:
    """Hand DDP zeros for the gradients that it still waits for."""
    missing = [tensor for tensor in trained if tensor.grad is None]
    with torch.enable_grad():
        torch.autograd.backward(missing, [torch.zeros_like(tensor) for tensor in missing])


def deliver(host: Host, loss: Tensor, trained: Mapping[str, Tensor], grads: Mapping[str, Tensor | None]) -> None:
    """Make the backward pass of `loss`, which is about to fail, hand these gradients to the parameters."""
    if host.ddp is None and any(grad is not None for grad in grads.values()):
        trained = {name: tensor for name, tensor in trained.items() if grads.get(name) is not None}
    with torch.enable_grad(), compat.without_modes():
        loss.detach_().add_(compat.raw_apply(_Delivery, loss, [grads.get(name) for name in trained], *trained.values()))
    if host.ddp is not None and host.ddp.require_backward_grad_sync and not host.can.manual_optimization:
        host.ddp.reducer.prepare_for_backward([loss])


class _Delivery(torch.autograd.Function):
    """A zero whose backward pass gives each parameter a gradient that was computed elsewhere."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor | None], *parameters: Tensor) -> Tensor:
        ctx.grads = [torch.zeros_like(p) if grad is None else grad for grad, p in zip(grads, parameters, strict=True)]
        return torch.zeros_like(loss)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.grads
