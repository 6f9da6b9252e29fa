"""What differs by precision and strategy: where the gradients are, and what may be done to them."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_gradguard import compat
from lightning_gradguard.callbacks.ranks import Ranks
from lightning_gradguard.detect.movement import is_measurable
from lightning_gradguard.detect.verdicts import LIVE, NONFINITE, Reading, read
from lightning_gradguard.report.console import say

_GRAD = attrgetter("grad")
# A replay of a sharded model gathers it on every rank.
_MAX_GATHERED_ELEMENTS = 500_000_000


@dataclass(slots=True)
class Check:
    """The verdicts on one optimizer's gradients, the same on every rank. The norms are this rank's own."""

    optimizer: Optimizer
    names: list[str]
    parameters: list[Tensor]
    reading: Reading

    def with_verdict(self, *wanted: int) -> dict[str, int]:
        """The parameters that are being trained and have one of these verdicts."""
        found = [index for index, verdict in enumerate(self.reading.verdicts) if verdict in wanted]
        return {self.names[i]: self.reading.verdicts[i] for i in found if self.parameters[i].requires_grad}


class Setup:
    """The model and Trainer of one fit."""

    def __init__(self, trainer: Any, model: Any) -> None:
        self.trainer, self.model, self.ranks = trainer, model, Ranks(trainer.strategy)
        self.is_automatic: bool = model.automatic_optimization
        kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
        flat = any(type(module).__name__ == "FullyShardedDataParallel" for module in trainer.strategy.model.modules())
        #: The library that keeps flattened parameters and gradients of its own, so that they can only be read.
        self.opaque = "DeepSpeed" if "DeepSpeedStrategy" in kinds else "FSDP1" if flat else None
        self.sharded = self.opaque == "FSDP1" or any(map(compat.is_sharded, model.parameters()))
        self.ddp = trainer.strategy.model if isinstance(trainer.strategy.model, DistributedDataParallel) else None
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.scaler: Any = scaler if scaler is not None and scaler.is_enabled() else None
        self.parameters: dict[str, Tensor] = {}
        self._held: dict[int, tuple[list[Tensor], list[str], list[Tensor]]] = {}
        self._is_unreadable = False
        self._shadows: dict[str, Callable[[], None]] = {}
        self._name_parameters()

    def _name_parameters(self) -> None:
        current = compat.parameters_by_name(self.model)
        # FSDP leaves a gathered copy in the place of a parameter whose backward pass did not run.
        self.parameters = current | self.parameters if self.sharded else current

    def held_by(self, optimizer: Optimizer) -> tuple[list[str], list[Tensor]]:
        """The names and the parameters of an optimizer, which may be given more while it runs."""
        groups = optimizer.param_groups
        members = (
            groups[0]["params"] if len(groups) == 1 else [tensor for group in groups for tensor in group["params"]]
        )
        held = self._held.get(id(optimizer))
        if held is None or len(held[0]) != len(members) or not all(map(is_, held[0], members)):
            self._name_parameters()
            own = {id(tensor): tensor for tensor in members}
            named = {name: tensor for name, tensor in self.parameters.items() if own.pop(id(tensor), None) is not None}
            named |= {f"<optimizer parameter {index}>": tensor for index, tensor in enumerate(own.values())}
            if self.opaque == "DeepSpeed":
                named = dict(self.parameters)
            # FSDP1 leaves an empty slice for what another rank holds, and every rank must vote on the same list.
            named = {name: tensor for name, tensor in named.items() if self.opaque or _has_elements(tensor)}
            held = self._held[id(optimizer)] = (list(members), list(named), list(named.values()))
        return held[1], held[2]

    def check(self, optimizer: Optimizer, vote: bool = True) -> Check | None:
        """Read the gradients, with at most one collective. None when there are none to read."""
        names, parameters = self.held_by(optimizer)
        if self.opaque == "DeepSpeed":
            if not self.trainer.strategy.model.is_gradient_accumulation_boundary():
                return None
            reading = _read_deepspeed(parameters)
        else:
            try:
                reading = read(list(map(_GRAD, parameters)))
            except (RuntimeError, TypeError) as error:
                if not self._is_unreadable:
                    say(f"GradGuard: the gradients cannot be read, so such steps go unchecked ({error!r})")
                self._is_unreadable = True
                # The other ranks may be waiting for this one's vote, and -1 loses to any verdict of theirs.
                reading = Reading([-1] * len(parameters), [0.0] * len(parameters), False)
        if vote and self.ranks.size > 1:
            verdicts = self.ranks.highest(reading.verdicts)
            reading = Reading(verdicts, reading.norms, verdicts.count(LIVE) == len(verdicts))
        return None if self._is_unreadable and -1 in reading.verdicts else Check(optimizer, names, parameters, reading)

    def renamed(self, check: Check) -> Check:
        """The check under the parameters' names of now, which pruning and parametrizations change mid-run."""
        before = list(self.parameters)
        self._name_parameters()
        if list(self.parameters) == before:
            return check
        self._held.clear()
        names = {id(tensor): name for name, tensor in self.parameters.items()}
        return replace(
            check, names=[names.get(id(p), old) for p, old in zip(check.parameters, check.names, strict=True)]
        )

    def untrained(self) -> set[str]:
        """The parameters that are frozen or in no optimizer."""
        held = {name for optimizer in self.trainer.optimizers for name in self.held_by(optimizer)[0]}
        # While one of several optimizers is toggled on, the others' parameters only look frozen.
        toggled = self.model._param_requires_grad_state
        filled = {name: tensor for name, tensor in self.parameters.items() if _has_elements(tensor)}
        return {name for name, p in filled.items() if name not in held or not toggled.get(p, p.requires_grad)}

    def has_spoilt_weights(self) -> bool:
        weights = [parameter.detach() for parameter in self.parameters.values() if is_measurable(parameter)]
        return bool(self.ranks.highest([NONFINITE in read(weights).verdicts])[0])

    @property
    def scale(self) -> float:
        return float(self.scaler.get_scale()) if self.scaler else 1.0

    def scale_left_in(self, optimizer: Optimizer) -> float:
        """The factor that the gradients still hold: a fused optimizer unscales them itself."""
        return 1.0 if self.scaler is None or compat.was_unscaled(self.scaler, optimizer) else self.scale

    def gathered(self) -> Mapping[int, Tensor] | None:
        """The whole value of each sharded parameter, or None if that is too much. Every rank must call it."""
        sharded: list[Any] = [tensor for tensor in self.parameters.values() if compat.is_sharded(tensor)]
        if sum(tensor.numel() for tensor in sharded) > _MAX_GATHERED_ELEMENTS:
            return None
        return {id(tensor): tensor.detach().full_tensor() for tensor in sharded}

    def drop_gradients(self, check: Check) -> None:
        """Make the coming optimizer step do nothing. Zeros would still move the weights and the momentum."""
        if self.scaler is not None and not compat.was_unscaled(self.scaler, check.optimizer):
            self.scaler.unscale_(check.optimizer)

        def drop_after(hook: Callable[..., None], *args: Any) -> None:
            hook(*args)
            for parameter in check.parameters:
                parameter.grad = None

        # The module's hook is the last to run, and like the other callbacks' it may expect gradients to be there.
        self._once("on_before_optimizer_step", drop_after)
        if self.is_automatic:
            # Clipping by value raises when no parameter has a gradient.
            self._once("configure_gradient_clipping", lambda *args, **kwargs: None)

    def _once(self, name: str, instead: Callable[..., None]) -> None:
        """Have the next call of a hook of the model go to `instead`, which is given the hook first."""
        hook, own, attributes = getattr(self.model, name), vars(self.model).get(name), vars(self.model)

        def restore() -> None:
            if attributes.get(name) is call:
                del attributes[name]
                attributes.update({} if own is None else {name: own})

        def call(*args: Any, **kwargs: Any) -> None:
            restore()
            instead(hook, *args, **kwargs)

        attributes[name], self._shadows[name] = call, restore

    def set_gradients(self, check: Check, grads: Mapping[str, Tensor | None]) -> None:
        """Replace the gradients by this rank's `grads`, computed at the scaler's scale. Every rank must call it."""
        factor = self.scale_left_in(check.optimizer) / self.scale / self.ranks.size
        for name, parameter in zip(check.names, check.parameters, strict=True):
            if parameter.grad is None or name not in grads:
                continue
            grad = grads[name]
            grad = self.ranks.total(_zeros_like(parameter) if grad is None else grad) * factor
            if compat.is_sharded(parameter):
                shard: Any = parameter
                grad = importlib.import_module("torch.distributed.tensor").distribute_tensor(
                    grad, shard.device_mesh, shard.placements
                )
            # DDP's buckets may be the very memory of the gradient.
            parameter.grad = grad if grad.is_sparse else parameter.grad.copy_(grad)
        if self.scaler is not None and compat.was_unscaled(self.scaler, check.optimizer):
            compat.forget_overflow(self.scaler, check.optimizer)

    def is_stalled(self) -> bool:
        """Whether plain DDP has missed a gradient on this rank, and will raise on the next batch."""
        ddp = self.ddp
        if ddp is None or ddp.find_unused_parameters or ddp.static_graph:
            return False
        return compat.reduction_is_unfinished(ddp)

    def finish_reduction(self) -> None:
        """Hand DDP zeros for the gradients that it still waits for."""
        missing = [tensor for tensor in self.parameters.values() if tensor.requires_grad and tensor.grad is None]
        with torch.enable_grad():
            torch.autograd.backward(missing, [torch.zeros_like(tensor) for tensor in missing])

    def deliver(self, loss: Tensor, grads: Mapping[str, Tensor | None]) -> None:
        """Make the backward pass of `loss`, which is about to fail, hand these gradients to the parameters."""
        trained = {name: tensor for name, tensor in self.parameters.items() if tensor.requires_grad}
        if self.ddp is None and any(grad is not None for grad in grads.values()):
            trained = {name: tensor for name, tensor in trained.items() if grads.get(name) is not None}
        with torch.enable_grad(), compat.without_modes():
            loss.detach_().add_(
                compat.raw_apply(_Delivery, loss, [grads.get(name) for name in trained], *trained.values())
            )
        if self.ddp is not None and self.ddp.require_backward_grad_sync and self.is_automatic:
            self.ddp.reducer.prepare_for_backward([loss])

    def clean_up(self) -> None:
        for restore in self._shadows.values():
            restore()


class _Delivery(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor | None], *parameters: Tensor) -> Tensor:
        ctx.grads = [torch.zeros_like(p) if grad is None else grad for grad, p in zip(grads, parameters, strict=True)]
        return torch.zeros_like(loss)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.grads


def _has_elements(tensor: Tensor) -> bool:
    return nn.parameter.is_lazy(tensor) or tensor.numel() > 0


def _zeros_like(parameter: Tensor) -> Tensor:
    return torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device)


def _read_deepspeed(parameters: list[Tensor]) -> Reading:
    """One at a time, since each gradient is assembled from all ranks."""
    full_grad = importlib.import_module("deepspeed.utils").safe_get_full_grad
    readings = [read([full_grad(parameter) if parameter.requires_grad else None]) for parameter in parameters]
    return Reading([r.verdicts[0] for r in readings], [r.norms[0] for r in readings], all(r.all_live for r in readings))
