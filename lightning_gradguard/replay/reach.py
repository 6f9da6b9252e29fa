"""Finds the objects that a line of code can touch, without running any code of theirs."""

import inspect
import sys
import traceback
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_gradguard import compat
from lightning_gradguard.compat import interpreter
from lightning_gradguard.record.places import is_user_file
from lightning_gradguard.replay.bytecode import Line, lines_of

_LEAVES = {int, float, bool, complex, str, bytes, type(None), range, slice, Tensor, nn.Parameter}
# Of a longer container, only the items are followed whose keys the line names or holds in a variable.
_FEW_ITEMS = 64


def attribute_tables(item: Any) -> list[dict[str, Any]]:
    """The dictionaries that hold an object's own attributes."""
    if issubclass(type(item), type) or not type(item).__dictoffset__:
        return []
    table = object.__getattribute__(item, "__dict__")
    return [table, *compat.registries(table)] if issubclass(type(item), nn.Module) else [table]


def reachable(
    roots: Iterable[Any], line: Line, keys: Collection[Any] = (), every_item: bool = False
) -> Iterator[tuple[Any, bool]]:
    """Each object that the names of the line lead to, and whether it is held by another rather than one of the roots.

    Args:
        roots: The values of the line's variables.
        line: The line.
        keys: Values that the line may use as a key, an index or the name of an attribute.
        every_item: Whether to follow all the items of a container, however long it is.
    """
    pending = [(root, False) for root in roots]
    names, seen = line.names.union(key for key in keys if type(key) is str), set[int]()
    while pending:
        item, is_held = pending.pop()
        if type(item) in _LEAVES or id(item) in seen:
            continue
        seen.add(id(item))
        yield item, is_held
        pending += [(part, True) for part in _attributes(item, names)]
        if line.looks_inside or every_item:
            pending += [(part, True) for part in _items(item, [*keys, *line.names], every_item)]


def _attributes(item: Any, names: set[str]) -> list[Any]:
    kind = type(item)
    if kind is MethodType or kind is type([].append):
        return [item.__self__] if not isinstance(item.__self__, ModuleType) else []
    tables: list[Any] = attribute_tables(item)
    found = tables[:1] if "__dict__" in names else []
    found += [kind] if "__class__" in names and kind is not type else []
    bases = (item if issubclass(kind, type) else kind).__mro__[:-1]
    tables += [vars(base) for base in bases if base.__module__ != "builtins"]
    for part in (table[name] for table in tables for name in names if name in table):
        with suppress(AttributeError, TypeError):  # an empty slot, or one of a class rather than of an instance
            found.append(part.__get__(item) if type(part) is MemberDescriptorType else part)
    return found


def _items(item: Any, keys: list[Any], every_item: bool) -> list[Any]:
    if issubclass(type(item), dict):
        if dict.__len__(item) <= _FEW_ITEMS or every_item:
            return list(dict.values(item))
        return [dict.get(item, key) for key in keys if type(key) in (int, str, tuple) and _is_hashable(key)]
    base: Any = next((base for base in (list, tuple, deque) if issubclass(type(item), base)), None)
    if base is None:
        return []
    size = base.__len__(item)
    if size <= _FEW_ITEMS or every_item:
        return list(base.__iter__(item))
    return [base.__getitem__(item, key) for key in (0, -1, *keys) if type(key) is int and -size <= key < size]


def _is_hashable(key: Any) -> bool:
    return type(key) is not tuple or all(type(part) in (int, str) for part in key)


class OtherThreads(NamedTuple):
    """What the user's code on other threads can touch. A change to it may be theirs, and must not be undone."""

    objects: dict[int, Any]
    attributes: set[str]


def other_threads() -> OtherThreads:
    every = [frame for top in interpreter.frames_of_other_threads() for frame, _ in traceback.walk_stack(top)]
    frames = [frame for frame in every if is_user_file(frame.f_code.co_filename) and frame.f_code.co_name != "<module>"]
    everything, objects = Line(), dict[int, Any]()
    scopes = [{**frame.f_globals, **frame.f_locals} for frame in frames]
    codes: set[CodeType] = set()
    pending = [frame.f_code for frame in frames]
    while pending:
        for code in pending:
            codes.add(code)
            for line in lines_of(code).values():
                everything.merge(line)
        roots = [scope[name] for scope in scopes for name in everything.variables | everything.globals if name in scope]
        objects = {id(item): item for item, _ in reachable(roots, everything)}
        functions = [inspect.unwrap(item) for item in objects.values() if type(item) is FunctionType]
        pending = list({code for each in functions if is_user_file((code := each.__code__).co_filename)} - codes)
    return OtherThreads(objects, everything.set_attributes | everything.set_globals)


def is_users(item: Any) -> bool:
    """Whether a class or a module is the user's own."""
    module = item if isinstance(item, ModuleType) else sys.modules.get(item.__module__)
    file = getattr(module, "__file__", None)
    return is_user_file(file) if file else module is None or module.__name__ == "__main__"
