"""Saves the Python state that a replay changes, just before the line that changes it.

A trace function sees each line before it runs. The line's bytecode says which variables and attributes it names and
whether it writes, so only what the step touches is ever looked at, however much the model holds.
"""

import functools
import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from functools import lru_cache, partial
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import torch

from lightning_gradguard.compat import interpreter
from lightning_gradguard.record import places
from lightning_gradguard.replay import snapshots
from lightning_gradguard.replay.bytecode import Line, lines_of
from lightning_gradguard.replay.reach import attribute_tables, is_users, other_threads, reachable
from lightning_gradguard.replay.undo import UndoLog

_Tracer = Callable[[FrameType, str, Any], Any]
_ABSENT = object()


class _Code(Enum):
    """Whose code a file holds, which decides how closely it is followed."""

    USER = auto()
    OURS = auto()
    #: Its globals are its own caches, and are left alone.
    LIBRARY = auto()
    #: torch's modules and optimizers, in which only the lines that write are followed.
    TORCH = auto()
    #: Not followed, though the functions that it calls are.
    PLUMBING = auto()
    #: Not followed, nor is anything that it calls: it builds things that outlive the step.
    OPAQUE = auto()


_IN_TORCH = {
    **dict.fromkeys(("nn/functional.py", "_dynamo/eval_frame.py", "_dynamo/external_utils.py"), _Code.PLUMBING),
    **dict.fromkeys(("nn/", "optim/", "ao/", "utils/hooks.py", "utils/data/", "quasirandom.py"), _Code.TORCH),
    **dict.fromkeys(("_dynamo/", "_inductor/", "_higher_order_ops/", "fx/"), _Code.OPAQUE),
}


class PythonState(interpreter.LineTracer):
    """Follows the Python code of one replay, on this thread."""

    def __init__(self, undo: UndoLog) -> None:
        self._undo, self._threads = undo, other_threads()
        self._lines: dict[int, tuple[CodeType, dict[int, Line]]] = {}
        #: Functions that were defined during the replay, so that their closures are the step's own.
        self._inner: set[int] = set()
        # An object that was there before cannot take the `id` of one that the replay has made and freed.
        self._constructed: set[int] = set()
        #: Called before any function that is not this package's own.
        self.on_foreign_call: Callable[[], None] | None = None
        self._paused_in: FrameType | None = None

    def is_shared(self, attribute: str) -> bool:
        """Whether another thread may set an attribute of this name."""
        return attribute in self._threads.attributes

    @contextmanager
    def followed(self) -> Iterator[None]:
        outer = sys.gettrace()
        try:
            sys.settrace(self._on_call)
            yield
        finally:
            sys.settrace(outer)

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> _Tracer | None:
        code = frame.f_code
        kind = _kind_of(code.co_filename)
        if kind is _Code.OURS:
            return None
        if self.on_foreign_call is not None:
            self.on_foreign_call()
        if kind is _Code.PLUMBING or self._paused_in is not None:
            return None
        if code.co_filename == "<string>" and code.co_name in ("__init__", "<lambda>") and _is_ours(frame):
            return None
        if kind is _Code.OPAQUE or self._builds_something_lasting(frame, kind):
            self._paused_in, frame.f_trace_lines = frame, False
            return self._on_paused
        return self._on_line if self._lines_of(code, kind) else None

    def _on_paused(self, frame: FrameType, event: str, arg: Any) -> _Tracer:
        if event == "return":
            self._paused_in = None
        return self._on_paused

    def _builds_something_lasting(self, frame: FrameType, kind: _Code) -> bool:
        """An import, a cached function or a library's constructor, which an undo would leave hollow."""
        code = frame.f_code
        if code.co_name in ("__init__", "__post_init__") and code.co_argcount:
            instance = frame.f_locals.get(code.co_varnames[0])
            if not any(attribute_tables(instance)):
                self._constructed.add(id(instance))
            return kind is not _Code.USER
        return code.co_name in ("<module>", "__new__") or (id(code) not in self._lines and _is_cached(frame))

    def _lines_of(self, code: CodeType, kind: _Code) -> dict[int, Line]:
        known = self._lines.get(id(code))
        if known is None:
            follows_calls = kind is not _Code.TORCH
            lines = {at: line for at, line in _lines_of(code).items() if line.writes or (line.calls and follows_calls)}
            known = self._lines[id(code)] = code, lines
            self._inner.update(id(constant) for constant in code.co_consts if type(constant) is CodeType)
        return known[1]

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> _Tracer:
        try:
            if event == "line":
                if (line := self._lines[id(frame.f_code)][1].get(frame.f_lineno)) is not None:
                    self._before(frame, line)
            elif event == "return" and (caller := frame.f_back) is not None and id(caller.f_code) in self._lines:
                # A property or a getter has handed the calling line an object that no variable leads to.
                line = self._lines[id(caller.f_code)][1].get(caller.f_lineno)
                if line is not None and not _is_built_by(frame.f_code):
                    self._protect([arg], [], line, [])
        except Exception as error:
            self._undo.refuse(f"has state that could not be saved ({error!r})")
        return self._on_line

    def _before(self, frame: FrameType, line: Line) -> None:
        code, variables = frame.f_code, frame.f_locals
        is_user = _kind_of(code.co_filename) is _Code.USER
        closed_over = () if id(code) in self._inner else code.co_freevars
        own = [variables[name] for name in line.variables if name in variables and name not in closed_over]
        held = [variables[name] for name in line.variables if name in variables and name in closed_over]
        held += [frame.f_globals[name] for name in line.globals if name in frame.f_globals] if is_user else []
        keys = [item for item in (*own, *held) if type(item) in (int, str, tuple)]
        if snapshots.opens_for_writing(line, keys):
            self._undo.refuse("opens a file for writing")
        if is_user:
            for name in line.set_globals:
                self._save_attribute([frame.f_globals], name)
        for name in line.set_cells.intersection(closed_over):
            self._save_cell(code, name)
        self._protect(own, held, line, keys)

    def _protect(self, own: list[Any], held: list[Any], line: Line, keys: list[Any]) -> None:
        attributes = line.set_attributes
        if line.sets_by_name:
            attributes = attributes | line.names | {key for key in keys if type(key) is str}
        for item, is_held in reachable([*own, *held], line, keys):
            lasts = is_held or any(item is root for root in held)
            if not lasts and snapshots.is_borrowed(item):
                continue
            if what := snapshots.irreversible(item, line, lasts):
                self._undo.refuse(what)
            elif snapshots.is_bound_mutator(item):
                self._save_contents(item.__self__, line)
            elif snapshots.might_change(item, line):
                self._save_contents(item, line)
            if attributes and id(item) not in self._constructed:
                self._save_attributes(item, attributes)

    def _save_contents(self, item: Any, line: Line) -> None:
        if id(item) not in self._threads.objects:
            if self._undo.is_new(id(item)):
                self._undo.add(snapshots.restorer(item))
        elif line.mutates:
            self._undo.refuse(f"may change a `{type(item).__name__}` that another thread uses")

    def _save_attributes(self, item: Any, names: set[str]) -> None:
        is_class = issubclass(type(item), type)
        if (is_class or type(item) is ModuleType) and not is_users(item):
            return
        # A backend that is written in Python keeps its memory alive there, and results must outlast the replay.
        if issubclass(type(item), torch.UntypedStorage):
            return
        for name in names:
            slot = next((vars(base)[name] for base in type(item).__mro__ if name in vars(base)), None)
            if not is_class and type(slot) is not MemberDescriptorType:
                self._save_attribute(attribute_tables(item), name)
            elif self._undo.is_new((id(item), name)):
                setter = type if is_class else object
                value = vars(item).get(name, _ABSENT) if is_class else getattr(item, name, _ABSENT)
                self._undo.add(partial(_put_attribute, setter, item, name, value))

    def _save_attribute(self, tables: list[dict[str, Any]], name: str) -> None:
        if self.is_shared(name):
            self._undo.refuse(f"sets `{name}`, which another thread sets too")
        for table in tables:
            self._undo.save_item(table, name)

    def _save_cell(self, code: CodeType, name: str) -> None:
        # A frame does not lead to its function, and so not to its cells.
        if self._undo.is_new((id(code), name)):
            functions = [f for f in gc.get_referrers(code) if type(f) is FunctionType and f.__code__ is code]
            if not functions:
                self._undo.refuse(f"sets `{name}` in a closure that cannot be found")
            for cell in (each.__closure__[code.co_freevars.index(name)] for each in functions if each.__closure__):
                with suppress(ValueError):  # an empty cell
                    self._undo.add(partial(setattr, cell, "cell_contents", cell.cell_contents))


_lines_of = lru_cache(maxsize=4096)(lines_of)


@functools.cache
def _kind_of(file: str) -> _Code:
    if places.is_ours(file):
        return _Code.OURS
    if file.startswith("<frozen importlib"):
        return _Code.OPAQUE
    if (inside := places.path_in_torch(file)) is not None:
        inside = inside.replace(os.sep, "/")
        return next((kind for prefix, kind in _IN_TORCH.items() if inside.startswith(prefix)), _Code.PLUMBING)
    return _Code.USER if places.is_user_file(file) else _Code.LIBRARY if places.is_installed(file) else _Code.PLUMBING


def _is_ours(frame: FrameType) -> bool:
    """Whether a generated constructor, of a dataclass or a named tuple, was called by this package."""
    return frame.f_back is not None and str(frame.f_back.f_globals.get("__name__")).startswith("lightning_gradguard.")


def _is_built_by(code: CodeType) -> bool:
    """Whether a function is a comprehension, whose result is always new."""
    return code.co_name in ("<listcomp>", "<dictcomp>", "<setcomp>")


def _is_cached(frame: FrameType) -> bool:
    """Whether the function keeps its result in a cache of `functools`, which no replay can empty again."""
    code = frame.f_code
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    wrappers = [table.get(code.co_name) for table in (frame.f_globals, *map(vars, type(first).__mro__))]
    return any(type(wrapper) in (type(_lines_of), functools.cached_property) for wrapper in wrappers)


def _put_attribute(setter: Any, item: Any, name: str, value: Any) -> None:
    with suppress(AttributeError):  # it was never set, or cannot be
        setter.__delattr__(item, name) if value is _ABSENT else setter.__setattr__(item, name, value)
