"""One step's verdict on each gradient, from one fused pass and one host transfer per device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gradguard import compat
from lightning_gradguard.findings import Symptom

# Ordered so that the maximum over ranks is the verdict on the whole parameter: an empty or zero shard is outvoted.
MISSING, ZERO, LIVE, NONFINITE = range(4)
SYMPTOMS: dict[int, Symptom] = {MISSING: "missing", ZERO: "zero", NONFINITE: "nonfinite"}


class Reading(NamedTuple):
    """A verdict and an L2 norm for each gradient, in the order given."""

    verdicts: list[int]
    norms: list[float]
    all_live: bool


def read(grads: Sequence[Tensor | None]) -> Reading:
    """Judge gradients of any device, dtype and layout. Of a sharded gradient it reads this rank's part."""
    norms = _dense_norms(grads)
    if norms is not None and min(norms) > 0 and math.isfinite(sum(norms)):
        return Reading([LIVE] * len(norms), norms, True)

    parts = {index: elements(grad) for index, grad in enumerate(grads) if grad is not None}
    by_device = defaultdict(list)
    for index, part in parts.items():
        if part.numel():
            by_device[part.device].append(index)
    if norms is None:
        norms = [0.0] * len(grads)
        for indices in by_device.values():
            for index, norm in zip(indices, compat.fused_norms([parts[i] for i in indices]).tolist(), strict=True):
                norms[index] = norm

    verdicts = [MISSING if grad is None else ZERO for grad in grads]
    for indices in by_device.values():
        for index in indices:
            verdicts[index] = NONFINITE if math.isnan(norms[index]) else LIVE
        # Squares underflow and overflow, so a norm of zero or inf only makes the tensor a suspect.
        suspects = [index for index in indices if norms[index] in (0, math.inf)]
        for index, peak in zip(suspects, _peaks([parts[index] for index in suspects]), strict=True):
            if peak == 0 or not math.isfinite(peak):
                verdicts[index] = ZERO if peak == 0 else NONFINITE
            else:
                norms[index] = peak * float(torch.linalg.vector_norm(parts[index] / peak, dtype=_wide(parts[index])))
    return Reading(verdicts, norms, all(verdict == LIVE for verdict in verdicts))


def elements(tensor: Tensor) -> Tensor:
    """The locally stored elements as a dense, real tensor, without a copy."""
    tensor = compat.local_part(tensor)
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.layout != torch.strided or tensor.is_nested:
        tensor = compat.sparse_values(tensor)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _dense_norms(grads: Sequence[Tensor | None]) -> list[float] | None:
    """The usual case with no Python work per tensor; None when the gradients have to be sorted first."""
    if set(map(type, grads)) != {Tensor}:
        return None
    try:
        norms: list[float] = compat.fused_norms(grads).tolist()  # type: ignore[arg-type]
    except RuntimeError:  # a sparse gradient, or several devices
        return None
    return norms


def _peaks(tensors: list[Tensor]) -> list[float]:
    if not tensors:
        return []
    bounds = torch.stack([bound for tensor in tensors for bound in torch.aminmax(tensor)])
    peaks: list[float] = bounds.view(-1, 2).abs().amax(1).tolist()
    return peaks


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
