"""Proves the causes that the checks have traced, and plans their patches."""

from dataclasses import replace

from torch import nn

from lightning_gradguard import compat
from lightning_gradguard.checks.base.results import Traced, tracing_failed
from lightning_gradguard.engine.finding_log import FindingLog
from lightning_gradguard.explain.fault import Fault
from lightning_gradguard.repair.edits import plan_edits
from lightning_gradguard.repair.plan import Plan, plan_repair
from lightning_gradguard.replay.proofs import Proof
from lightning_gradguard.replay.runner import NoReplay, Replay
from lightning_gradguard.report.text import PlannedDraft


def proofs_of(drafts: dict[Traced, PlannedDraft], replay: Replay | NoReplay, log: FindingLog) -> dict[Fault, Proof]:
    """The faults are those of one record, and are tested together. One that is refuted is left out."""
    faults, experiment = [traced.fault for traced in drafts], next(iter(drafts)).experiment
    if experiment is None or all(draft.is_meant for draft in drafts.values()):
        return {each.fault: Proof(draft.finding.certainty, draft.finding.proof or "") for each, draft in drafts.items()}
    # A cause that comes again in the same fit, as a bad batch does, is not proved again.
    known = {}
    for traced, draft in drafts.items():
        warning = log.warning_for(traced.fault.key, draft.finding.symptom, only_open=True)
        if warning and warning.certainty == "confirmed" and warning.parameters == draft.parameters and warning.proof:
            known[traced.fault] = Proof(warning.certainty, warning.proof)
    try:
        return known if len(known) == len(faults) else experiment(faults, replay)
    except Exception as error:
        return dict.fromkeys(faults, Proof("suspected", tracing_failed(error)))


def planned(draft: PlannedDraft, traced: Traced, model: nn.Module) -> PlannedDraft:
    """The draft with what a repair would change, in the model and in the source, and without its record."""
    fault, record = traced.fault, traced.record
    draft = replace(draft, traced=None, stops_backward=fault.stops_backward)
    try:
        plan, calls = plan_repair(fault, record, compat.modules_by_name(model))
        draft = replace(draft, plan=plan, edits=tuple(plan_edits(fault, calls, record)))
    except Exception as error:  # The finding stands without a repair.
        return replace(draft, plan=Plan(refusal=f"planning the repair failed with {error!r}"))
    return draft.amended(fix=f'give `{plan.layers[0]}` mode="straight_through"') if plan.layers else draft
