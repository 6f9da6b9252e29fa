"""Walks the lists, tuples, dicts and dataclasses in which tensors travel."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

_NUMBERS = (int, float, bool)


def tensors_in(item: Any) -> list[Tensor]:
    if isinstance(item, Tensor):
        return [item]
    if isinstance(item, (list, tuple)):
        return [tensor for part in item if type(part) not in _NUMBERS for tensor in tensors_in(part)]
    if isinstance(item, slice):
        return tensors_in((item.start, item.stop, item.step))
    return [tensor for _, part in _fields(item) for tensor in tensors_in(part)]


def numbers_in(item: Any, most: int = 16) -> tuple[float, ...] | None:
    """The Python numbers in `item`; None if there are more than `most`, or an array."""
    if isinstance(item, (int, float)):
        return (item,)
    if isinstance(item, (slice, range)):
        item = (item.start, item.stop, item.step)
    if not isinstance(item, (list, tuple)):
        return None if not isinstance(item, Tensor) and hasattr(item, "__array__") else ()
    numbers: tuple[float, ...] = ()
    for part in item:
        inner = numbers_in(part, most)
        if inner is None or len(numbers := numbers + inner) > most:
            return None
    return numbers


def named_tensors(item: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Each tensor with the expression that reaches it, such as `batch['image'][0]`."""
    if isinstance(item, Tensor):
        yield name, item
    elif isinstance(item, (list, tuple)):
        for index, part in enumerate(item):
            yield from named_tensors(part, f"{name}[{index}]")
    else:
        for key, part in _fields(item):
            yield from named_tensors(part, f"{name}[{key!r}]" if isinstance(item, Mapping) else f"{name}.{key}")


def map_tensors(item: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy of the containers in `item`, with `change` applied to each tensor."""
    if isinstance(item, Tensor):
        return change(item)
    if isinstance(item, (list, tuple)):
        parts = [map_tensors(part, change) for part in item]
        return parts if type(item) is list else rebuilt(item, parts)
    if isinstance(item, MutableMapping):
        twin = copy.copy(item)
        for key, part in item.items():
            twin[key] = map_tensors(part, change)
        return twin
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        record = copy.copy(item)
        for key, part in _fields(item):
            object.__setattr__(record, key, map_tensors(part, change))
        return record
    return item


def rebuilt(sequence: list[Any] | tuple[Any, ...], parts: list[Any]) -> Any:
    """A list, tuple or named tuple of the same type with other parts."""
    kind: Any = type(sequence)
    return kind(*parts) if kind is not tuple and hasattr(kind, "_make") else kind(parts)


def _fields(item: Any) -> list[tuple[Any, Any]]:
    if isinstance(item, Mapping):
        return list(item.items())
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return [(field.name, getattr(item, field.name, None)) for field in dataclasses.fields(item)]
    return []
