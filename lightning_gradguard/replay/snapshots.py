"""For each kind of Python object: how to put it back, or why that cannot be done."""

import array
import ctypes
import io
import mmap
import os
import random
import re
import signal
import subprocess
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from itertools import islice
from operator import is_
from types import BuiltinMethodType
from typing import Any

import numpy as np
import torch

from lightning_gradguard.replay.bytecode import Line

# An array this small is saved whenever a line names it, since a function in C may write it unseen.
_SMALL_ARRAY_BYTES = 2**16
# A larger one is not worth a copy: the finding then stands without a replay.
_LARGEST_ARRAY_BYTES = 2**24
CONTAINERS = (list, dict, deque, set, bytearray, array.array, np.ndarray)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
# Packages whose objects lead to another thread, process or machine.
_CHANNELS = {"queue", "_queue", "subprocess", "multiprocessing", "concurrent"}
_CHANNELS |= {"socket", "ssl", "zmq", "sqlite3", "_csv"}
_EFFECTS = (os.kill, os.system, os.remove, os.unlink, os.rename, os.replace, os.write, signal.raise_signal)
_EFFECT_IDS = {*map(id, _EFFECTS), id(subprocess.run), id(subprocess.call), id(subprocess.check_call)}
_WRITING_MODE = re.compile(r"[wax][bt]?\+?[bt]?|r[bt]?\+[bt]?")


def might_change(item: Any, line: Line) -> bool:
    """Whether running the line might change the contents of `item`."""
    kind = type(item)
    if issubclass(kind, _GENERATORS):
        return not issubclass(kind, random.SystemRandom)
    if issubclass(kind, np.ndarray):
        return bool(item.flags.writeable and (line.mutates or item.nbytes <= _SMALL_ARRAY_BYTES))
    return issubclass(kind, CONTAINERS) and (line.mutates or (line.looks_inside and issubclass(kind, defaultdict)))


def is_borrowed(item: Any) -> bool:
    """Whether it is an array over a bare address, whose memory may be freed while the array lives."""
    if not issubclass(type(item), np.ndarray):
        return False
    while isinstance(item, (np.ndarray, memoryview)):
        if isinstance(item, np.ndarray) and item.flags.owndata:
            return False
        item = item.base if isinstance(item, np.ndarray) else item.obj
    if isinstance(item, ctypes.Array):
        return not (item._b_needsfree_ or item._objects)
    return not isinstance(item, (torch.Tensor, bytearray, array.array, mmap.mmap))


def is_bound_mutator(item: Any) -> bool:
    """Whether it is something like `seen.append`, kept in a variable, whose call no name gives away."""
    return type(item) is BuiltinMethodType and issubclass(type(item.__self__), CONTAINERS)


def irreversible(item: Any, line: Line, is_held: bool) -> str | None:
    """What the line does with `item` that cannot be put back. What is not `is_held` may be the step's own."""
    kind: Any = type(item)
    if id(item) in _EFFECT_IDS:
        return f"calls `{item.__name__}`"
    if issubclass(kind, np.ndarray) and item.nbytes > _LARGEST_ARRAY_BYTES and might_change(item, line):
        return f"may write into an array of {item.nbytes >> 20} MiB"
    if issubclass(kind, set) and "pop" in line.names:
        return "pops from a set, whose order cannot be put back"
    if not is_held:
        return None
    if issubclass(kind, io.IOBase):
        return None if item in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__) else "uses an open file"
    return _irreversible_kind(kind)


def opens_for_writing(line: Line, keys: Collection[Any]) -> bool:
    if "open" not in line.globals and "open" not in line.names:
        return False
    return any(type(mode) is str and _WRITING_MODE.fullmatch(mode) for mode in (*line.names, *keys))


def restorer(item: Any) -> Callable[[], object]:
    """A function that gives `item` its contents of now again, and leaves it alone if they have not changed."""
    if isinstance(item, random.Random):
        return partial(item.setstate, item.getstate())
    if isinstance(item, np.random.Generator):
        return partial(setattr, item.bit_generator, "state", item.bit_generator.state)
    if isinstance(item, (np.random.RandomState, torch.Generator)):
        generator: Any = item
        return partial(generator.set_state, generator.get_state())
    if isinstance(item, np.ndarray):
        return partial(_restore_array, item, item.copy())
    if isinstance(item, (bytearray, array.array)):
        return partial(item.__setitem__, slice(None), item[:])
    # The methods of the built-in base reach the contents even where a subclass forbids edits.
    base: Any = next(kind for kind in (OrderedDict, dict, list, deque, set) if isinstance(item, kind))
    if isinstance(item, dict):
        return partial(_restore_dict, base, item, list(base.keys(item)), list(base.values(item)))
    if base is set:
        return partial(_restore_set, item, set.copy(item))
    return partial(_restore_sequence, base, item, list(base.__iter__(item)))


def restore_from(item: Any, copy: Any) -> None:
    """Give a plain list, deque or dict the contents of its copy."""
    if isinstance(item, dict):
        _restore_dict(dict, item, list(copy), list(copy.values()))
    else:
        _restore_sequence(type(item), item, list(copy))


@lru_cache(maxsize=1024)
def _irreversible_kind(kind: type) -> str | None:
    if any(base.__module__.partition(".")[0] in _CHANNELS for base in kind.__mro__) and not issubclass(kind, type):
        return f"uses a `{kind.__name__}`, which leads outside the step"
    # An iterator that is written in Python keeps its place in attributes, which are put back like any others.
    advance = getattr(kind, "__next__", None)
    if advance is not None and not hasattr(advance, "__code__"):
        return "takes from an iterator that cannot be rewound"
    return None


def _restore_array(item: Any, saved: Any) -> None:
    if item.dtype.hasobject or item.tobytes() != saved.tobytes():
        item[...] = saved


def _restore_set(item: Any, saved: set[Any]) -> None:
    for member in set.difference(item, saved):
        set.discard(item, member)
    for member in saved.difference(item):
        set.add(item, member)


def _restore_sequence(base: Any, item: Any, saved: list[Any]) -> None:
    if base.__len__(item) >= len(saved) and all(map(is_, base.__iter__(item), saved)):
        while base.__len__(item) > len(saved):
            base.pop(item)
    elif base is list:
        base.__setitem__(item, slice(None), saved)
    else:
        base.__init__(item, saved, item.maxlen)


def _restore_dict(base: Any, item: Any, keys: list[Any], values: list[Any]) -> None:
    in_place = next((index for index, same in enumerate(map(is_, base.keys(item), keys)) if not same), None)
    in_place = min(base.__len__(item), len(keys)) if in_place is None else in_place
    # From the first key that is out of order on, the keys have to be entered again.
    for key in list(islice(base.keys(item), in_place, None)):
        base.__delitem__(item, key)
    for key, value in zip(keys, values, strict=True):
        if dict.get(item, key, item) is not value:
            base.__setitem__(item, key, value)
