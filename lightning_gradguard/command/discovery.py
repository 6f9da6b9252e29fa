"""Finds the model that a script's optimizers train."""

import sys
from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gradguard import compat
from lightning_gradguard.loops.wrappers import inner_model


def parameters_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    return [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]


def model_of(optimizers: Sequence[Optimizer], modules: Sequence[nn.Module]) -> nn.Module:
    """The outermost of the `modules` that hold what these train, as one model."""
    trained = parameters_of(optimizers)
    wanted = set(map(id, trained))
    # A module whose `__init__` has not run, or has failed, has no tables.
    whole = {id(inner := inner_model(each)): inner for each in modules if compat.registries(vars(each))}
    held = {key: wanted.intersection(map(id, module.parameters())) for key, module in whole.items()}
    outermost: list[nn.Module] = []
    # The largest first, so that a part, or a second module around the same weights, adds nothing.
    for key in sorted(filter(held.get, held), key=lambda key: (-len(held[key]), -len(list(whole[key].modules())))):
        if held[key] & wanted:
            outermost.append(whole[key])
            wanted -= held[key]
    if len(outermost) == 1 and not wanted:
        return outermost[0]
    model, names = nn.Module(), {id(item): name for name, item in vars(sys.modules["__main__"]).items()}
    for module in outermost:
        model.add_module(_free_name(model, names.get(id(module), type(module).__name__)), module)
    for tensor in trained:
        if id(tensor) in wanted and isinstance(tensor, nn.Parameter):
            model.register_parameter(_free_name(model, names.get(id(tensor), "parameter")), tensor)
    return model


def _free_name(model: nn.Module, name: str) -> str:
    candidates = (f"{name}_{number}" if number > 1 else name for number in range(1, sys.maxsize))
    return next(each for each in candidates if not hasattr(model, each))
