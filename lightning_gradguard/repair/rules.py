"""The surrogate of each operation. A rule gets the call and its hard result, and returns the smooth twin."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_gradguard import surrogates
from lightning_gradguard.nested import tensors_in
from lightning_gradguard.record.ops import FIRST
from lightning_gradguard.record.spellings import by_name
from lightning_gradguard.repair import lookups
from lightning_gradguard.repair.carries import Carry, Chain, Choice, Operands, Soft

Twin = Tensor | Carry | None
_Rule = Callable[[Operands, Tensor], Twin]


def _compare(of_margin: Callable[[Tensor], Tensor], call: Operands, hard: Tensor) -> Twin:
    left, right = call.args[0], call.get(1, "other")
    choice = call.carries.get(left)
    if isinstance(choice, Choice):
        wanted = torch.as_tensor(right, device=left.device).unsqueeze(-1)
        holds: Tensor = getattr(torch, call.op.name)(choice.candidates(left), wanted)
        return (choice.weights() * holds).sum(-1)
    return of_margin(call.smooth(left) - call.smooth(right))


def _logic(combine: Callable[[Tensor, Tensor], Tensor], call: Operands, hard: Tensor) -> Twin:
    return combine(call.smooth(call.args[0]) * 1.0, call.smooth(call.get(1, "other", 0)) * 1.0)


def _any_or_all(reduce: Callable[..., Tensor], call: Operands, hard: Tensor) -> Twin:
    return reduce(call.smooth(call.args[0]), call.get(1, "dim", ()), call.get(2, "keepdim", False))


def _shifted(offset: float, call: Operands, hard: Tensor) -> Twin:
    """The identity. An offset of half a step keeps a soft forward pass centred on `floor` or `ceil`."""
    x: Tensor = call.smooth(call.args[0])
    return x + offset


def _floor_divide(call: Operands, hard: Tensor) -> Twin:
    left, right = call.smooth(call.args[0]), call.smooth(call.get(1, "other"))
    quotient: Tensor = right / left if call.swapped else left / right
    return quotient


def _cast(call: Operands, hard: Tensor) -> Twin:
    x, carry = call.args[0], call.carries.get(call.args[0])
    if isinstance(carry, Choice) and not hard.is_floating_point():
        return carry.to(hard.device)
    smooth: Tensor = call.smooth(x).to(hard.device)
    return 1 - surrogates.soft_equal(smooth) if hard.dtype == torch.bool and x.dtype != torch.bool else smooth


def _bucket(call: Operands, hard: Tensor) -> Twin:
    named = by_name(call.func, call.args, call.kwargs)
    x, edges = named[FIRST], named.get("boundaries", named.get("sorted_sequence"))
    if edges is None or edges.dim() != 1:
        raise lookups.NoSurrogateError("the boundaries have more than one dimension")
    return surrogates.soft_bucket(call.smooth(x), edges.to(x.dtype))


def _reparametrized(call: Operands, hard: Tensor) -> Twin:
    mean, spread = call.get(0, "mean"), call.get(1, "std", 1.0)
    return mean + spread * ((hard - mean) / spread).detach()  # type: ignore[no-any-return]


def _mean_of_draw(call: Operands, hard: Tensor) -> Tensor:
    mean: Tensor = call.get(1, "p") if call.in_place else call.args[0]
    return mean


def _probabilities(call: Operands, hard: Tensor) -> Twin:
    weights = call.args[0]
    table = (weights / weights.sum(-1, keepdim=True)).unsqueeze(-2).expand(*hard.shape, -1)
    return _chosen(call, table, hard)


def _best(sign: int, call: Operands, hard: Tensor) -> Twin:
    scores, dim = call.smooth(call.args[0]), call.get(1, "dim")
    scores = scores.flatten() if dim is None else scores.movedim(dim, -1)
    return _chosen(call, surrogates.soft_choice(scores if sign > 0 else -scores), hard)


def _ranked(dim_slot: int, call: Operands, hard: Tensor) -> Twin:
    dim = call.get(dim_slot, "dim", -1) % hard.dim()
    scores = call.smooth(call.args[0])
    table = surrogates.soft_ranks(scores.movedim(dim, -1), scores.gather(dim, hard).movedim(dim, -1))
    return _chosen(call, table.movedim(-2, dim), hard)


def _chosen(call: Operands, table: Tensor, hard: Tensor) -> Choice:
    choice = Choice.of(table, hard)
    call.carries.loose.append(choice)
    return choice


def _where(call: Operands, hard: Tensor) -> Twin:
    named = by_name(call.func, call.args, call.kwargs)
    return _select(call, hard, named["other"], named["condition"], named[FIRST])


def _masked_fill(call: Operands, hard: Tensor) -> Twin:
    return _select(call, hard, call.args[0], call.get(1, "mask"), call.get(2, "value"))


def _setitem(call: Operands, hard: Tensor) -> Twin:
    base, mask, level = call.args
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        return lookups.setitem(call, hard)
    if isinstance(level, Tensor) and level.numel() > 1:
        raise lookups.NoSurrogateError("the assigned values exist only where the mask is true")
    return _select(call, hard, base, mask, level, trailing=hard.dim() - mask.dim())


def _select(call: Operands, hard: Tensor, base: Any, mask: Tensor, level: Any, trailing: int = 0) -> Twin:
    """One more link of a `Chain`. The mask of an assignment covers the first axes, and lacks `trailing` ones."""
    if call.carries.get(mask) is None:
        return None if isinstance(call.carries.get(base), Chain) else _generic(call, hard)
    mask, share = (part.reshape((*part.shape, *[1] * trailing)) for part in (mask, call.smooth(mask)))
    if isinstance(call.carries.get(level), Chain) or (_is_tracked(level) and not _is_tracked(base)):
        base, level, mask, share = level, base, ~mask, 1 - share
    level = call.other(level) if call.carries.get(level) is None else call.smooth(level)
    earlier = call.carries.get(base)
    if not isinstance(earlier, Chain):
        start = call.smooth(base) if isinstance(base, Tensor) else share.new_tensor(base)
        return Chain(start, hard, share * level, share, mask)
    # Bins that do not overlap add up; a mask that covers earlier ones overrides them.
    kept = 1 - share * (mask & earlier.written).any()
    levels, weight = earlier.levels * kept + share * level, earlier.weight * kept + share
    return Chain(earlier.base, hard, levels, weight, mask | earlier.written)


def chain_value(call: Operands, chain: Chain) -> Tensor:
    """The smooth value of a chain so far."""
    blended: Tensor = chain.levels + (1 - chain.weight) * call.other(chain.base)
    if not any(isinstance(call.carries.get(arg), Chain) for arg in (*call.args, *call.kwargs.values())):
        return blended
    # When the bins cover everything, the base is gone, and must not pull the outermost bins towards itself.
    return torch.where(chain.written.all(), chain.levels / chain.weight.clamp(min=1e-4), blended)


def _getitem(call: Operands, hard: Tensor) -> Twin:
    return lookups.getitem(call, hard) if call.carries.get(call.args[0]) is None else _generic(call, hard)


def _add(call: Operands, hard: Tensor) -> Twin:
    """An offset that is added to chosen indices leaves the choice as it is."""
    carries = [carry for x in tensors_in((call.args, call.kwargs)) if (carry := call.carries.get(x))]
    if len(carries) == 1 and isinstance(carries[0], Choice) and not hard.is_floating_point():
        return replace(carries[0], rows=carries[0].rows.expand(hard.shape))
    return _generic(call, hard)


def _generic(call: Operands, hard: Tensor) -> Twin:
    """Any other call on a carrying tensor is simply made again on its twin."""
    carrying = [(x, carry) for x in tensors_in((call.args, call.kwargs)) if (carry := call.carries.get(x))]
    if not carrying:
        return None
    first, carry = carrying[0]
    if isinstance(carry, Choice) and len(carrying) == 1 and not hard.is_floating_point() and call.op.rearranges:
        return replace(carry, rows=call.again(lambda x: carry.rows.contiguous() if x is first else x)).to(hard.device)
    call = replace(call, kwargs={name: arg for name, arg in call.kwargs.items() if name != "dtype"})
    twin: Tensor = call.again(lambda x: call.other(x) if call.carries.get(x) is None else call.smooth(x))
    return twin


def _is_tracked(item: Any) -> bool:
    return isinstance(item, Tensor) and item.requires_grad


#: The rules, by the name that a row of the table of operations gives as its `surrogate`.
RULES: dict[str, _Rule] = {
    "above": partial(_compare, surrogates.soft_step),
    "below": partial(_compare, lambda margin: surrogates.soft_step(-margin)),
    "equal": partial(_compare, surrogates.soft_equal),
    "unequal": partial(_compare, lambda margin: 1 - surrogates.soft_equal(margin)),
    "not": partial(_logic, lambda left, _: 1 - left),
    "and": partial(_logic, lambda left, right: left * right),
    "or": partial(_logic, lambda left, right: left + right - left * right),
    "xor": partial(_logic, lambda left, right: left + right - 2 * left * right),
    "any": partial(_any_or_all, torch.amax),
    "all": partial(_any_or_all, torch.amin),
    "identity": partial(_shifted, 0.0),
    "half_below": partial(_shifted, -0.5),
    "half_above": partial(_shifted, 0.5),
    "quotient": _floor_divide,
    "sign": lambda call, hard: surrogates.soft_sign(call.smooth(call.args[0])),
    "step": lambda call, hard: surrogates.soft_step(call.smooth(call.args[0])),
    "cast": _cast,
    "offset": _add,
    "bucket": _bucket,
    "mean_of_draw": _mean_of_draw,
    "reparametrized": _reparametrized,
    "probabilities": _probabilities,
    "highest": partial(_best, 1),
    "lowest": partial(_best, -1),
    "top_ranks": partial(_ranked, 2),
    "ranks": partial(_ranked, 1),
    "where": _where,
    "masked_fill": _masked_fill,
    "setitem": _setitem,
    "getitem": _getitem,
    "gather": lookups.gather,
    "take_along_dim": lookups.take_along_dim,
    "embedding": lookups.embedding,
    "index_select": lookups.index_select,
    "take": lookups.take,
    "scatter": lookups.scatter,
    "one_hot": lookups.one_hot,
}


def twin_of(call: Operands, hard: Tensor) -> Twin:
    """The smooth twin of `hard`, or None when nothing that the call takes has a gradient to pass on."""
    twin = (RULES[call.op.surrogate] if call.op.surrogate else _generic)(call, hard)
    if isinstance(twin, Soft):
        twin = twin.value
    return twin if not isinstance(twin, Tensor) or twin.requires_grad else None
