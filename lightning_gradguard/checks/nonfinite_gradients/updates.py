"""An optimizer step that turned finite weights and gradients into NaN or inf."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.checks.base.results import Draft
from lightning_gradguard.checks.base.view import OptimizerView, View
from lightning_gradguard.explain import optimizers
from lightning_gradguard.findings import cause_without_line
from lightning_gradguard.weights import is_nonfinite


def blame_updates(view: View, stepped: list[OptimizerView]) -> Iterator[Draft]:
    """A warning for weights that are not finite after a step whose gradients were, if their optimizer shows why."""
    for optimizer, _, held, *_ in stepped:
        bad = [name for name in view.reportable(held) if name in view.parameters() and is_nonfinite(held[name])]
        groups = optimizers.groups_by_id(optimizer)
        step = f"the last step of {optimizers.name_of(optimizer)}"
        evidence = f"{step} turned finite weights and gradients into NaN or inf"
        for weight in (held[name] for name in bad if id(held[name]) in groups):
            if reason := _reason(optimizer, groups[id(weight)], weight, view.terms.mixed_precision):
                draft = Draft.warning("nonfinite", bad, reason[0], batch_idx=view.batch().position.batch_idx)
                yield draft.caused_by(cause_without_line("nonfinite_update", evidence), reason[1])


def _reason(optimizer: Optimizer, group: dict[str, Any], weight: Tensor, use_mixed: str) -> tuple[str, str] | None:
    """The proof and the fix."""
    eps, dtype, rate = group.get("eps"), optimizers.dtype_name(weight.dtype), optimizers.rates(optimizer, [group])
    if isinstance(eps, (int, float)) and torch.tensor(eps).to(weight.dtype) == 0:
        least = 10.0 ** math.ceil(math.log10(torch.finfo(weight.dtype).tiny)) if eps else 1e-8
        proof = f"its `eps` of {eps:g} is zero in {dtype}, so where a squared gradient is zero too it divides by zero"
        return proof, f"set `eps` to {least:g} or more" + (f", or {use_mixed}" if eps else "")
    if not all(map(math.isfinite, rate)):
        return f"its learning rate is {rate[0]}", "check the schedule that sets the rate"
    own = optimizer.state.get(weight, {})
    state = [name for name, item in own.items() if isinstance(item, Tensor) and is_nonfinite(item)]
    is_narrow = torch.finfo(weight.dtype).max < torch.finfo(torch.bfloat16).max
    if state or (is_narrow and weight.isinf().any()):
        what = f"its state `{state[0]}`" if state else f"an update at {optimizers.rate_of(optimizer)}"
        fix = use_mixed if is_narrow else "scale the loss down, or clip the gradients"
        return f"{what} is not finite in {dtype}", fix
    if not type(optimizer).__module__.startswith("torch.optim"):
        fix = "guard each division and root in its `step` against a gradient of zero"
        return "no earlier step had a weight or a gradient that was not finite", fix
    return None
