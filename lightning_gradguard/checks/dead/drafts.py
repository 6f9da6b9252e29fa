"""Turns the record of a step into a warning for each cut, and a note for each reason to be idle."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from lightning_gradguard.checks.base.results import Draft, Traced
from lightning_gradguard.checks.base.view import Batch
from lightning_gradguard.explain import advice
from lightning_gradguard.explain.dead import Circumstances, Idle, explain_dead, unused
from lightning_gradguard.findings import Finding, Symptom
from lightning_gradguard.record.graph import Record, Value, ancestors
from lightning_gradguard.replay.proofs import prove_dead
from lightning_gradguard.verdicts import SYMPTOMS

_WORDS = {"zero": "all-zero gradients", "missing": "no gradient"}


def explained(
    record: Record, batch: Batch, dead: Mapping[str, int], known: Circumstances, is_only_step: bool = False
) -> Iterator[Draft]:
    """`dead` holds the verdict on each parameter that has no gradient."""
    faults, idle = explain_dead(record, dead, known)
    if (raising := _raising(record)) and not any(fault.stops_backward for fault in faults):
        # The error costs every parameter its gradient, whatever other paths it has.
        faults, idle = explain_dead(record, dead, known, raising)[0], {}
    order = {name: index for index, name in enumerate(dead)}
    for fault in faults:
        names = sorted(fault.parameters + fault.consequences, key=order.__getitem__)
        traced = Traced(fault, record, batch, prove_dead, if_refuted=note(names, dead, unused(read=True)))
        symptom = _symptom(names, dead)
        yield Draft.of(symptom, names, traced, headline=headline(symptom), exempt_by="ignore")
    notes: dict[tuple[Idle, int], list[str]] = defaultdict(list)
    for name in sorted(idle, key=order.__getitem__):
        # In a fit, the streak has shown that it did not end.
        if not (is_only_step and idle[name].ends_soon):
            notes[idle[name], dead[name]].append(name)
    for (why, _), names in notes.items():
        yield note(names, dead, why)


def note(names: Iterable[str], dead: Mapping[str, int], why: Idle) -> Draft:
    names = tuple(names)
    draft = Draft(Finding(_symptom(names, dead), "note", names, proof=why.reason))
    return draft.caused_by(why.cause, None) if why.cause else draft


def headline(symptom: Symptom, steps: int = 0) -> tuple[str, str]:
    state = f"had {_WORDS[symptom]} for {steps} steps" if steps > 1 else _WORDS[symptom]
    return f"has {state}", f"have {state}"


def before_crash(draft: Draft, consequence: str) -> Draft:
    """The draft as a warning that says what is about to happen, also if its parameters are only idle."""
    cause = draft.finding.cause
    if draft.traced is not None and draft.traced.if_refuted is not None:
        traced = replace(draft.traced, if_refuted=before_crash(draft.traced.if_refuted, consequence))
        return replace(draft, traced=traced, consequence=consequence)
    warning = replace(draft.amended(severity="warning"), headline=headline(draft.finding.symptom))
    if cause is None:
        return replace(warning, consequence=consequence)
    return replace(warning.amended(proof=consequence, fix=advice.for_cause(cause)), exempt_by="ignore")


def _raising(record: Record) -> list[Value]:
    """The results on the way of the backward pass whose derivative raises."""
    reached = ancestors(record.losses, lambda call, edge: edge.linked)
    return [value for value in reached if value.tracked and value.call and value.call.op.derivative_raises]


def _symptom(names: Iterable[str], dead: Mapping[str, int]) -> Symptom:
    return SYMPTOMS[max(dead[name] for name in names)]
