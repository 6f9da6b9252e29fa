"""Causes of a NaN that the tensors themselves show: one that was there already, and one that an update made."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.engine.parameters import ParameterIndex
from lightning_gradguard.engine.steps import Step
from lightning_gradguard.explain.nonfinite import in_rows
from lightning_gradguard.findings import Cause, Finding, Kind, Symptom
from lightning_gradguard.record.graph import Positions
from lightning_gradguard.report import optimizers
from lightning_gradguard.report.drafts import DraftFinding
from lightning_gradguard.verdicts import NONFINITE, elements, read
from lightning_gradguard.weights import is_measurable


def held_nonfinite(
    symptom: Symptom, names: list[str], index: ParameterIndex, steps: list[Step], why: str
) -> list[tuple[Step, DraftFinding]]:
    """The first parameter or batch entry that holds NaN or inf, if any does. `why` says why nothing proves it."""
    for step, kind, holder, tensor in _given(index, steps):
        if _is_nonfinite(tensor):
            rows = in_rows(Positions(elements(tensor))) if kind == "nonfinite_input" else ""
            cause = Cause(kind, None, None, None, None, (), f"{holder} held NaN or inf{rows} before the step used it")
            return [
                (
                    step,
                    DraftFinding(
                        Finding(symptom, "warning", tuple(names), cause=cause, certainty="suspected"), why, holder
                    ),
                )
            ]
    return []


def blame_update(optimizer: Optimizer, parameters: dict[str, Tensor], precision_advice: str) -> DraftFinding | None:
    """The finding for weights that are not finite after a step whose gradients were, if the optimizer shows why."""
    bad = {name: tensor for name, tensor in parameters.items() if _is_nonfinite(tensor)}
    groups = {id(tensor): group for group in optimizer.param_groups for tensor in group["params"]}
    reasons = (
        _reason(optimizer, groups[id(tensor)], tensor, precision_advice)
        for tensor in bad.values()
        if id(tensor) in groups
    )
    if (reason := next(filter(None, reasons), None)) is None:
        return None
    evidence = f"the last step of {optimizers.name_of(optimizer)} turned finite weights and gradients into NaN or inf"
    finding = Finding(
        "nonfinite",
        "warning",
        tuple(bad),
        cause=Cause("nonfinite_update", None, None, None, None, (), evidence),
        certainty="suspected",
    )
    return DraftFinding(finding, reason[0], fix=reason[1])


def _reason(
    optimizer: Optimizer, group: dict[str, object], weight: Tensor, precision_advice: str
) -> tuple[str, str] | None:
    eps, dtype, rate = group.get("eps"), optimizers.dtype_name(weight.dtype), optimizers.rates(optimizer, [group])
    if isinstance(eps, (int, float)) and torch.tensor(eps).to(weight.dtype) == 0:
        least = 10.0 ** math.ceil(math.log10(torch.finfo(weight.dtype).tiny)) if eps else 1e-8
        fix = f"set `eps` to {least:g} or more" + (f", or {precision_advice}" if eps else "")
        return (
            f"its `eps` of {eps:g} is zero in {dtype}, so where a squared gradient is zero too it divides by zero",
            fix,
        )
    if not all(map(math.isfinite, rate)):
        return f"its learning rate is {rate[0]}", "check the schedule that sets the rate"
    state = [
        name
        for name, item in optimizer.state.get(weight, {}).items()
        if isinstance(item, Tensor) and _is_nonfinite(item)
    ]
    is_narrow = torch.finfo(weight.dtype).max < torch.finfo(torch.bfloat16).max
    if state or (is_narrow and weight.isinf().any()):
        what = f"its state `{state[0]}`" if state else f"an update at {optimizers.rate_of(optimizer)}"
        return (
            f"{what} is not finite in {dtype}",
            precision_advice if is_narrow else "scale the loss down, or clip the gradients",
        )
    if not type(optimizer).__module__.startswith("torch.optim"):
        return (
            "no earlier step had a weight or a gradient that was not finite",
            "guard each division and root in its `step` against a gradient of zero",
        )
    return None


def _given(index: ParameterIndex, steps: Iterable[Step]) -> Iterator[tuple[Step, Kind, str, Tensor]]:
    kept = list(steps)
    for name, tensor in index.by_name.items():
        yield kept[-1], "nonfinite_parameter", f"the parameter `{name}`", tensor
    for step in kept:
        for name, tensor in step.batch_entries():
            yield step, "nonfinite_input", f"`{name}`", tensor


def _is_nonfinite(tensor: Tensor) -> bool:
    return is_measurable(tensor) and read([tensor.detach()]).verdicts == [NONFINITE]
