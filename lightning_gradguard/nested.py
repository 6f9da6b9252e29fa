"""Walks the lists, tuples, dicts and dataclasses in which tensors travel."""

import copy
import dataclasses
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

_ATOMS = {int, float, bool, str, type(None)}
_FLAT, _LEAVES = {list, tuple, dict}, {Tensor, *_ATOMS}
# A dataclass may point back at its parent.
_RECORD_DEPTH = 3
# So may a mapping, though real ones are nested deeper than dataclasses.
_MAPPING_DEPTH = 12
#: Stands for an array or a long list.
MANY_NUMBERS = ...


def tensors_in(item: Any, depth: int = 0) -> list[Tensor]:
    if isinstance(item, Tensor):
        return [item]
    if type(item) in _ATOMS:
        return []
    if isinstance(item, (list, tuple)):
        found = []
        for part in item:
            if type(part) is Tensor:
                found.append(part)
            elif type(part) not in _ATOMS:
                found += tensors_in(part, depth)
        return found
    if isinstance(item, slice):
        return tensors_in((item.start, item.stop, item.step))
    return [tensor for _, part in _fields(item, depth) for tensor in tensors_in(part, depth + 1)]


def numbers_in(item: Any, most: int = 16) -> tuple[float, ...] | None:
    """The Python numbers in `item`; None if there are more than `most`, or an array."""
    if isinstance(item, (int, float)):
        return (item,)
    if isinstance(item, (slice, range)):
        item = (item.start, item.stop, item.step)
    if not isinstance(item, (list, tuple)):
        return None if not isinstance(item, Tensor) and hasattr(type(item), "__array__") else ()
    numbers: tuple[float, ...] = ()
    for part in item:
        if type(part) is Tensor:
            continue
        inner = (part,) if type(part) in (int, float) else numbers_in(part, most)
        if inner is None or len(numbers := numbers + inner) > most:
            return None
    return numbers


def plain(item: Any) -> Any:
    """What a record keeps of an argument: a number, text or None as it is, and of anything else the numbers in it."""
    if type(item) in _ATOMS:
        return item
    numbers = numbers_in(item)
    return MANY_NUMBERS if numbers is None else numbers


def named_tensors(item: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Each tensor with the expression that reaches it, such as `batch['image'][0]`."""
    if isinstance(item, Tensor):
        yield name, item
    elif isinstance(item, (list, tuple)):
        for index, part in enumerate(item):
            yield from named_tensors(part, f"{name}[{index}]", depth)
    else:
        for key, part in _fields(item, depth):
            path = f"{name}[{key!r}]" if isinstance(item, Mapping) else f"{name}.{key}"
            yield from named_tensors(part, path, depth + 1)


def map_tensors(item: Any, change: Callable[[Tensor], Any], depth: int = 0) -> Any:
    """A copy of the containers in `item`, with `change` applied to each tensor.

    A container of another class is left as it is: it may refuse to be rebuilt, or share its contents with a copy.
    """
    if isinstance(item, Tensor):
        return change(item)
    if isinstance(item, (list, tuple)):
        parts = [map_tensors(part, change, depth) for part in item]
        return parts if type(item) is list else rebuilt(item, parts)
    if type(item) in (dict, OrderedDict, defaultdict) or isinstance(item, UserDict):
        twin = copy.copy(item)
        contents = twin.data if isinstance(twin, UserDict) else twin
        contents.update({key: map_tensors(part, change, depth) for key, part in contents.items()})
        return twin
    if isinstance(item, Mapping) or not (fields := _fields(item, depth)):
        return item
    record = copy.copy(item)
    for key, part in fields:
        object.__setattr__(record, key, map_tensors(part, change, depth + 1))
    return record


def with_new_containers(item: Any) -> Any:
    """A copy of the containers in `item`, with the same tensors."""
    if type(item) in _FLAT:
        for part in item.values() if type(item) is dict else item:
            if type(part) not in _LEAVES:
                break
        else:
            return item if type(item) is tuple else item.copy()
    return map_tensors(item, lambda tensor: tensor)


def loss_of(output: Any) -> Tensor | None:
    """The loss in what a step returns: a tensor, or a mapping with the key `"loss"`."""
    loss = output if isinstance(output, Tensor) or not isinstance(output, Mapping) else output.get("loss")
    return loss if isinstance(loss, Tensor) else None


def rebuilt(sequence: list[Any] | tuple[Any, ...], parts: list[Any]) -> Any:
    """A tuple, named tuple or torch result of the same type with other parts; any other subclass as it is."""
    kind: Any = type(sequence)
    if kind is tuple or hasattr(kind, "n_fields"):
        return kind(parts)
    return kind._make(parts) if hasattr(kind, "_make") else sequence


def _fields(item: Any, depth: int) -> list[tuple[Any, Any]]:
    if isinstance(item, Mapping):
        return list(item.items()) if depth < _MAPPING_DEPTH else []
    if depth < _RECORD_DEPTH and dataclasses.is_dataclass(type(item)):
        return [(field.name, getattr(item, field.name, None)) for field in dataclasses.fields(item)]
    return []
