"""An optimizer step that turned finite weights and gradients into NaN or inf."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.checks.base.view import Gradients, View
from lightning_gradguard.explain import optimizers
from lightning_gradguard.findings import Cause, Finding
from lightning_gradguard.weights import is_nonfinite


def blame_update(view: View, gradients: Gradients) -> Finding | None:
    """The finding for weights that are not finite after a step whose gradients were, if an optimizer shows why."""
    if not view.sees_every_nonfinite_step:
        return None
    for each in view.optimizers():
        optimizer = each.optimizer
        if each.steps_in_fit <= (optimizer is gradients.optimizer):
            continue
        names = [name for name in view.reportable(each.parameters) if name in view.parameters()]
        bad = {name: each.parameters[name] for name in names if is_nonfinite(each.parameters[name])}
        groups = {id(tensor): group for group in optimizer.param_groups for tensor in group["params"]}
        for weight in bad.values():
            if id(weight) in groups and (
                reason := _reason(optimizer, groups[id(weight)], weight, view.terms.mixed_precision)
            ):
                name = optimizers.name_of(optimizer)
                evidence = f"the last step of {name} turned finite weights and gradients into NaN or inf"
                cause = Cause("nonfinite_update", None, None, None, None, (), evidence)
                return Finding(
                    "nonfinite",
                    "warning",
                    tuple(bad),
                    cause=cause,
                    certainty="suspected",
                    proof=reason[0],
                    fix=reason[1],
                )
    return None


def _reason(
    optimizer: Optimizer, group: dict[str, Any], weight: Tensor, use_mixed_precision: str
) -> tuple[str, str] | None:
    """The proof and the fix."""
    eps, dtype, rate = group.get("eps"), optimizers.dtype_name(weight.dtype), optimizers.rates(optimizer, [group])
    if isinstance(eps, (int, float)) and torch.tensor(eps).to(weight.dtype) == 0:
        least = 10.0 ** math.ceil(math.log10(torch.finfo(weight.dtype).tiny)) if eps else 1e-8
        proof = f"its `eps` of {eps:g} is zero in {dtype}, so where a squared gradient is zero too it divides by zero"
        return proof, f"set `eps` to {least:g} or more" + (f", or {use_mixed_precision}" if eps else "")
    if not all(map(math.isfinite, rate)):
        return f"its learning rate is {rate[0]}", "check the schedule that sets the rate"
    own = optimizer.state.get(weight, {})
    state = [name for name, item in own.items() if isinstance(item, Tensor) and is_nonfinite(item)]
    is_narrow = torch.finfo(weight.dtype).max < torch.finfo(torch.bfloat16).max
    if state or (is_narrow and weight.isinf().any()):
        what = f"its state `{state[0]}`" if state else f"an update at {optimizers.rate_of(optimizer)}"
        fix = use_mixed_precision if is_narrow else "scale the loss down, or clip the gradients"
        return f"{what} is not finite in {dtype}", fix
    if not type(optimizer).__module__.startswith("torch.optim"):
        fix = "guard each division and root in its `step` against a gradient of zero"
        return "no earlier step had a weight or a gradient that was not finite", fix
    return None
