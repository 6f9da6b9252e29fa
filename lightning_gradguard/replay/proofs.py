"""Proves a cause: changes that one operation in a replay, and sees whether the fault goes."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import torch

from lightning_gradguard.explain.fault import Fault
from lightning_gradguard.findings import Certainty
from lightning_gradguard.replay.interventions import Bridge, NanFilter, Nudge
from lightning_gradguard.replay.runner import NoReplay, Outcome, Replay

# Faults that lie on each other's paths need a replay each. Beyond this many, the rest stay suspected.
_MOST_ROUNDS = 3
_SAME_LOSS = 1e-5
_NOT_TESTED = "it lies behind several other cuts, so no replay tested it"


class Proof(NamedTuple):
    """How sure a cause is, and one sentence on why."""

    certainty: Certainty
    text: str


CURED = Proof("confirmed", "with NaN and inf kept from leaving this operation, the gradients are finite")


def prove_dead(faults: Sequence[Fault], replay: Replay | NoReplay) -> dict[Fault, Proof]:
    """The proof of each fault. One that turns out not to reach the loss at all is left out."""
    if isinstance(replay, NoReplay):
        return dict.fromkeys(faults, Proof("suspected", replay.reason))
    if not faults:
        return {}
    baseline = replay.baseline()
    if isinstance(baseline, NoReplay):
        return prove_dead(faults, baseline)
    real = _that_reach_the_loss(faults, replay, baseline)
    proofs = dict.fromkeys(real, Proof("suspected", "a replay of the step did not reproduce the fault"))
    waiting = [fault for fault in real if fault.hidden or fault.leaves_noise or not baseline.live(fault.parameters)]
    for _ in range(_MOST_ROUNDS):
        together = _independent(waiting)
        proofs |= _bridged(together, replay, baseline) if together else {}
        waiting = [fault for fault in waiting if fault not in together]
    return proofs | {fault: Proof("suspected", _NOT_TESTED + _other_cut(fault)) for fault in waiting}


def prove_nonfinite(faults: Sequence[Fault], replay: Replay | NoReplay) -> dict[Fault, Proof]:
    if isinstance(replay, NoReplay):
        return dict.fromkeys(faults, Proof("suspected", replay.reason))
    # All at once, since causes that share a parameter hide each other's cure.
    outcome = replay.under(lambda model: NanFilter(model, faults)) if faults else None
    return {fault: _cured(fault, faults, outcome) for fault in faults if outcome is not None}


def _that_reach_the_loss(faults: Sequence[Fault], replay: Replay, baseline: Outcome) -> list[Fault]:
    """A link through Python numbers is read from the source, and is wrong if other numbers give the same loss."""
    real = []
    for fault in faults:
        exits = [[hop.call for cut in cuts for hop in cut.hops if hop.result.sort == "python"] for cuts in fault.paths]
        calls = [call for path in exits for call in path]
        nudged = (replay.under(partial(Nudge, calls=calls, direction=direction)) for direction in (1, -1))
        if not all(exits) or not all(_has_same_losses(outcome, baseline) for outcome in nudged):
            real.append(fault)
    return real


def _has_same_losses(outcome: Outcome | NoReplay, baseline: Outcome) -> bool:
    if isinstance(outcome, NoReplay) or [x.shape for x in outcome.losses] != [x.shape for x in baseline.losses]:
        return False
    # Kernels with atomics add in any order, so two runs differ in the last bits.
    return all(
        torch.allclose(new.float(), old.float(), _SAME_LOSS if old.itemsize > 2 else torch.finfo(old.dtype).eps, 0)
        for new, old in zip(outcome.losses, baseline.losses, strict=True)
    )


def _independent(faults: Sequence[Fault]) -> dict[Fault, None]:
    """Faults of which none has another's cut on its own way to the loss, those with the fewest cuts first."""
    others = {fault: {cut.line for cuts in fault.paths for cut in cuts if cut.line != cuts[0].line} for fault in faults}
    chosen: dict[Fault, None] = {}
    bridged, crossed = set[object](), set[object]()
    for fault in sorted(faults, key=lambda fault: len(others[fault])):
        own = {cuts[0].line for cuts in fault.paths}
        if own.isdisjoint(crossed) and bridged.isdisjoint(others[fault]):
            chosen[fault] = None
            bridged |= own
            crossed |= others[fault]
    return chosen


def _bridged(faults: Collection[Fault], replay: Replay, baseline: Outcome) -> dict[Fault, Proof]:
    crossed: set[Fault] = set()
    outcome = replay.under(lambda model: Bridge(model, faults, crossed))
    if isinstance(outcome, NoReplay):
        return dict.fromkeys(faults, Proof("suspected", outcome.reason))
    proofs = {}
    for fault in faults:
        revived, total = len(outcome.gained(fault.parameters, baseline)), len(fault.parameters)
        if revived and fault in crossed:
            share = "the parameter gets" if total == 1 else f"{revived} of {total} parameters get"
            more = "another" if fault.hidden and not fault.hidden.is_noise else "a"
            result = f"with a gradient carried across this operation, {share} {more} gradient"
            proofs[fault] = Proof("confirmed", result)
        else:
            failure = "carrying a gradient across this operation alone does not bring it back"
            proofs[fault] = Proof("suspected", failure + _other_cut(fault))
    return proofs


def _other_cut(fault: Fault) -> str:
    other = next((cut.cause for cuts in fault.paths for cut in cuts if cut.line != cuts[0].line), None)
    return f": `{other.op}` on line {other.line} stops it too" if other else ""


def _cured(fault: Fault, faults: Sequence[Fault], outcome: Outcome | NoReplay) -> Proof:
    if isinstance(outcome, NoReplay):
        return Proof("suspected", outcome.reason)
    if outcome.nonfinite(fault.parameters):
        return Proof("suspected", "keeping NaN and inf from leaving this operation does not make every gradient finite")
    is_alone = all(other is fault or set(other.parameters).isdisjoint(fault.parameters) for other in faults)
    together = "with NaN and inf kept from leaving this operation and the other reported ones, the gradients are finite"
    return CURED if is_alone else Proof("confirmed", together)
