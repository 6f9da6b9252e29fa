"""Notices whether weights move, and which began as copies of others, as moving averages and target networks do."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from lightning_gradguard import compat
from lightning_gradguard.verdicts import NONFINITE, elements, read

# A deep model can have hundreds of equal tensors, and the list of each is stored in every checkpoint.
_NAMESAKES = 8
# The most elements in a sample of a weight.
SAMPLED = 256
_MEASURABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)


def fingerprints(parameters: Mapping[str, Tensor], names: Iterable[str]) -> dict[str, float]:
    """A number for each named parameter that changes when it does."""
    ready = [name for name in names if name in parameters and is_measurable(parameters[name])]
    return dict(zip(ready, read([parameters[name].detach() for name in ready]).norms, strict=True))


def is_measurable(parameter: Tensor) -> bool:
    """Frozen parameters may be packed integers or tensors of a library's own class, which have no norm."""
    is_plain = type(parameter) in (Tensor, nn.Parameter) or compat.is_sharded(parameter)
    return is_plain and parameter.dtype in _MEASURABLE and not parameter.is_meta


def find_copies(parameters: Mapping[str, Tensor], prints: Mapping[str, float]) -> dict[str, list[str]]:
    """For each parameter that is equal to a namesake in another module, those namesakes.

    A constant one, such as a norm's weight, equals its namesakes by default. It maps to an empty list, which says
    that it neither shows nor rules out a copied module.
    """
    alike = defaultdict(list)
    for name, number in prints.items():
        alike[name.rpartition(".")[2], parameters[name].shape, number].append(name)
    copies: dict[str, list[str]] = {}
    for names in (names for names in alike.values() if len(names) > 1):
        part = elements(parameters[names[0]])
        varies = bool(part.numel() and torch.ne(*torch.aminmax(part)))
        # A norm in 16 bits has too few digits to tell two layers apart.
        groups = defaultdict(list)
        for name in names:
            groups[checksum(parameters[name]) if varies else 0].append(name)
        for group in (group for group in groups.values() if len(group) > 1):
            copies |= {name: [other for other in group[:_NAMESAKES] if other != name and varies] for name in group}
    return copies


def sample(tensor: Tensor) -> Tensor:
    """A copy of a few evenly spread elements, on the tensor's device. A norm would miss a change in bfloat16."""
    part = elements(tensor)
    while part.numel() > SAMPLED:
        longest = max(range(part.dim()), key=part.size)
        part = part[(*[slice(None)] * longest, slice(None, None, min(8, -(-part.numel() // SAMPLED))))]
    return part.flatten().clone()


def distance(old: Tensor, new: Tensor) -> Tensor:
    """How far two samples are apart, relative to their size. NaN counts as far."""
    if old.shape != new.shape or old.device != new.device:
        return torch.ones(())
    size = torch.maximum(old.abs().max(), new.abs().max()).clamp(min=torch.finfo(old.dtype).tiny)
    moved: Tensor = ((new - old) / size).norm() / (old / size).norm()
    return moved.nan_to_num(1.0, 1.0)


def checksum(tensor: Tensor) -> int:
    """A number that changes when the `sample` does, and that a checkpoint can hold."""
    return zlib.crc32(repr(sample(tensor).tolist()).encode())


def is_nonfinite(tensor: Tensor) -> bool:
    return is_measurable(tensor) and read([tensor.detach()]).verdicts == [NONFINITE]
