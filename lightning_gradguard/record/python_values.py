"""Follows values that left their tensors for Python numbers, lists or NumPy, until they come back.

Numbers cannot be marked without changing their type, so the link is read from the source: starting at the
expression that took the number out, which names hold something computed from it, and which later call reads one?
"""

import ast
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile
from types import CodeType

from lightning_gradguard.record import source
from lightning_gradguard.record.graph import Call, Edge, Value
from lightning_gradguard.record.ops import TABLE
from lightning_gradguard.record.places import Place
from lightning_gradguard.record.source import Spot

PYTHON = "python"
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_STORING_METHODS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "put"}
# A number that is not back after this many candidate calls went to a log. The bound keeps the search linear.
_REACH = 5000


@dataclass
class _Slice:
    """What one function computes from the number."""

    seed: ast.AST
    names: set[str] = field(default_factory=set)
    #: Statements that run or not depending on it.
    steered: set[ast.AST] = field(default_factory=set)


class _Spread:
    """Everything in the functions of one call stack that is computed from the number taken out at its end."""

    def __init__(self, place: Place) -> None:
        self._slices: dict[tuple[str, int], _Slice] = {}
        self._attributes: set[str] = set()
        self._verdicts: dict[tuple[Place, bool], bool] = {}
        self._own, self._line = set(place.spots), [(spot.code, spot.line) for spot in place.spots[-1:]]
        self.readable = bool(place.spots) and bool(source.enclosing(place.spots[-1]))
        for spot in _statement_spots(place):
            nodes = source.enclosing(spot)
            if not nodes:
                break
            is_returned = self._follow(_scope(nodes), self._slices.setdefault(_key(spot), _Slice(nodes[-1])))
            if not is_returned and spot.code.co_name != "<lambda>":
                break

    def reaches(self, call: Call) -> bool:
        # A call can only be handed the number as a Python argument, or inside a tensor of unknown origin.
        open_to_it = call.op.constructs or any(map(_is_foreign, call.inputs))
        if not self.readable:
            on_same_line = [(spot.code, spot.line) for spot in call.place.spots[-1:]] == self._line
            return open_to_it or (on_same_line and call.numbers != ())
        open_to_it = open_to_it or _takes_computed_number(call)
        key = (call.place, open_to_it)
        if key not in self._verdicts:
            self._verdicts[key] = any(self._reaches(s, open_to_it) for s in call.place.spots if s not in self._own)
        return self._verdicts[key]

    def _reaches(self, spot: Spot, open_to_it: bool) -> bool:
        nodes = source.enclosing(spot)
        if not nodes:
            return False
        found = self._slices.get(_key(spot)) or _Slice(ast.Pass())
        if found.steered.intersection(nodes):
            return True
        # An assignment to a subscript is positioned at its target, but reads the whole statement.
        stored = isinstance(getattr(nodes[-1], "ctx", None), ast.Store)
        return open_to_it and self._reads(_evaluated(nodes[-2] if stored else nodes[-1]), found)

    def _follow(self, scope: ast.AST, found: _Slice) -> bool:
        """Grow the slice until it is stable, and say whether the function returns any of it."""
        returned, size = False, -1
        while size < (size := len(found.names) + len(found.steered) + len(self._attributes)):
            for node in ast.walk(scope):
                if not (node is found.seed or node in found.steered or self._reads(_inputs(node), found)):
                    continue
                returned |= isinstance(node, (ast.Return, ast.Yield))
                if isinstance(node, (ast.If, ast.While)):
                    found.steered.update(node.body, node.orelse)
                elif isinstance(node, ast.IfExp):
                    found.steered.update((node.body, node.orelse))
                for target in _targets(node):
                    self._store(target, found)
        return returned

    def _reads(self, expressions: Iterable[ast.AST], found: _Slice) -> bool:
        return any(
            node is found.seed
            or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in found.names)
            or (isinstance(node, ast.Attribute) and node.attr in self._attributes)
            for expression in expressions
            for node in ast.walk(expression)
        )

    def _store(self, target: ast.AST, found: _Slice) -> None:
        if isinstance(target, ast.Name):
            found.names.add(target.id)
        elif isinstance(target, ast.Attribute):
            self._attributes.add(target.attr)
        elif isinstance(target, (ast.Subscript, ast.Starred)):
            self._store(target.value, found)
        elif isinstance(target, (ast.Tuple, ast.List)):
            for part in target.elts:
                self._store(part, found)


def link_python_values(calls: Sequence[Call], losses: Sequence[Value], sources: Iterable[Value]) -> list[Call]:
    """Make each number computed from `sources` an input of the first later call that uses it and reaches a loss.

    Returns the calls that it has inferred: a loss that no recorded call made, as from `torch.from_numpy`, is taken to
    hold the last number that was taken out.
    """
    if not any(call.op.to_python for call in calls):
        return []
    derived = set(sources)
    for call in calls:
        if any(edge.value in derived for edge in call.inputs) or any(map(_is_foreign, call.inputs)):
            derived.update(call.outputs)

    spreads: dict[Place, _Spread] = {}
    reaching = set(losses)
    later: list[Call] = []
    # Backwards, since one number may reach the loss only through a later one.
    for call in reversed(calls):
        number = call.outputs[0]
        if number.sort == PYTHON and number in derived:
            spread = spreads[call.place] = spreads.get(call.place) or _Spread(call.place)
            user = _first_user(filter(spread.reaches, reversed(later[-_REACH:])))
            if user is not None and all(edge.value is not number for edge in user.inputs):
                user.inputs = (*user.inputs, Edge(PYTHON, number))
                reaching.add(number)
        if reaching.intersection(call.outputs):
            reaching.update(edge.value for edge in call.inputs)
            if number.sort != PYTHON:
                later.append(call)
    exits = [call for call in calls if call.outputs[0].sort == PYTHON and call.outputs[0] in derived]
    inferred = []
    for loss in losses:
        if exits and loss.call is None and loss.name is None:
            edge = Edge(PYTHON, exits[-1].outputs[0])
            loss.call = Call(TABLE["tensor"], exits[-1].place, (edge,), (loss,), implicit=True)
            inferred.append(loss.call)
    return inferred


def _first_user(users: Iterator[Call]) -> Call | None:
    """Python 3.10 gives only the statement.

    Of its calls, arithmetic is likelier to take a number than a function is.
    """
    first = next(users, None)
    if first is None or first.op.constructs or first.op.looks_up or (statement := _statement_alone(first)) is None:
        return first
    alike = chain([first], takewhile(lambda call: _statement_alone(call) is statement, users))
    return next((call for call in alike if call.op.adds or call.op.scales), first)


def _statement_alone(call: Call) -> ast.AST | None:
    """The user's statement that holds the call, if its expression is not known."""
    nodes = source.enclosing(call.place.user_spot) if call.place.user_spot else ()
    return nodes[-1] if nodes and isinstance(nodes[-1], ast.stmt) else None


def _takes_computed_number(call: Call) -> bool:
    """Whether a Python argument is anything but a literal of the call's own expression."""
    if not call.numbers:
        return call.numbers is None
    nodes = source.enclosing(call.place.spots[-1])[-1:] if call.place.spots else ()
    literals = Counter(literal for node in nodes for literal in _literals(node))
    given = Counter[object](abs(number) for number in call.numbers if not isinstance(number, bool))
    return bool(given - literals)


def _literals(node: ast.AST) -> Iterator[object]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Constant):
            yield child.value
        elif isinstance(child, (ast.Tuple, ast.List, ast.Slice, ast.UnaryOp, ast.keyword)):
            yield from _literals(child)
        elif isinstance(node, ast.stmt) and isinstance(child, ast.expr):
            # Python 3.10 gives only the statement.
            yield from (each.value for each in ast.walk(child) if isinstance(each, ast.Constant))


def _is_foreign(edge: Edge) -> bool:
    value = edge.value
    return (value.call is None and value.name is None) or (value.call is not None and value.call.implicit)


def _statement_spots(place: Place) -> Iterator[Spot]:
    """The frames from the inside out. A comprehension belongs to the function that it is written in."""
    last: CodeType | None = None
    for spot in reversed(place.spots):
        if last is None or last.co_name not in _COMPREHENSIONS:
            yield spot
        last = spot.code


def _scope(nodes: tuple[ast.AST, ...]) -> ast.AST:
    return next((node for node in reversed(nodes) if isinstance(node, (*source.FUNCTIONS, ast.Lambda))), nodes[0])


def _key(spot: Spot) -> tuple[str, int]:
    return spot.code.co_filename, getattr(_scope(source.enclosing(spot)), "lineno", 0)


def _evaluated(node: ast.AST) -> list[ast.AST]:
    """The expression itself, or for a statement with a body, its header."""
    return _inputs(node) if hasattr(node, "body") and isinstance(node, ast.stmt) else [node]


def _inputs(node: ast.AST) -> list[ast.AST]:
    """What decides the targets or the control flow of a node."""
    if isinstance(node, (ast.If, ast.While, ast.IfExp)):
        return [node.test]
    if isinstance(node, (ast.For, ast.comprehension)):
        return [node.iter]
    if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.NamedExpr, ast.Return, ast.Yield, ast.Expr)):
        return [node]
    return []


def _targets(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.Assign):
        return list(node.targets)
    if isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr, ast.For, ast.comprehension)):
        return [node.target]
    call = node.value if isinstance(node, ast.Expr) else None
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.func.attr in _STORING_METHODS:
        return [call.func.value]
    return []
