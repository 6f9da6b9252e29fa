"""What a record shows about weights that may not train."""

from lightning_gradguard.record.graph import Call, Edge, Record, Value, ancestors
from lightning_gradguard.record.ops import FIRST

# An initialisation is a few calls long.
_INITIALISATION = 12


def with_gradient(record: Record) -> set[str]:
    """The parameters to which a backward pass sent something."""
    return {name for name, values in record.parameters.items() if any(_got_gradient(value, record) for value in values)}


def reached_by(loss: Value, record: Record) -> set[str]:
    """The parameters that the graph of one loss leads to."""
    linked = ancestors([loss], lambda call, edge: edge.linked)
    return {value.name for value in linked if value.is_parameter and value.name}


def made_in_step(record: Record) -> list[Call]:
    """The calls that make a random `nn.Parameter` which gets a gradient, and which the step itself makes no use of."""
    weights = [value for call in record.calls for value in call.outputs if value.is_unregistered]
    if not weights or any(call.op.differentiates for call in record.calls):
        return []
    inspected, users, makers = {value for call in record.calls for value in call.inspects}, record.users, []
    for value in weights:
        is_used = value in inspected or any(call.in_place for call, _ in users.get(value, ()))
        if _got_gradient(value, record) and not is_used and (maker := _random_maker(value)) is not None:
            makers.append(maker)
    return makers


def _got_gradient(value: Value, record: Record) -> bool:
    return any(edge.sent is not None and not edge.sent.zero for _, edge in record.users.get(value, ()))


def _random_maker(value: Value) -> Call | None:
    """The call that gave a value its random contents, if nothing from outside the step went into them."""

    def is_kept(call: Call, edge: Edge) -> bool:
        return not (call.in_place and call.op.overwrites and edge.slot == FIRST)

    for each in ancestors([value], is_kept, _INITIALISATION):
        if each.call is None:
            return None
        if each.call.op.draws:
            return value.call
    return None
