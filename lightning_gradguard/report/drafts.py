"""A finding before it is published, in plain data that ranks can exchange, and the wording of its message."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_gradguard.explain.fault import Fault, Hidden
from lightning_gradguard.findings import Finding, Severity, Symptom
from lightning_gradguard.record.recorder import Recorder
from lightning_gradguard.repair.active import Repair
from lightning_gradguard.repair.edits import Edit, plan_edits
from lightning_gradguard.repair.plan import Plan, plan_repair
from lightning_gradguard.replay.proofs import Proof
from lightning_gradguard.report import advice, patches, text


@dataclass(frozen=True)
class DraftFinding:
    """A finding without its message, and all that the message and the policy need."""

    finding: Finding
    #: One sentence on how sure the cause is, or on why there is none.
    proof: str
    #: The tensor that held NaN or inf before the step, if that is the cause.
    holder: str | None = None
    plan: Plan = field(default_factory=Plan)
    #: The changes of the user's source that would cure it.
    edits: tuple[Edit, ...] = ()
    #: The repair to put in force.
    repair: Repair | None = None
    #: What the guard did or could not do, as a line of the message.
    outcome: str | None = None
    #: For how many steps the symptom has lasted.
    lasted: int = 0
    #: Whether it stands for a trace that could not be made.
    is_untraced: bool = False
    #: Whether there was no replay, so that only the record of a real step can tell more.
    lacks_replay: bool = False
    #: Whether its cause makes the backward pass raise.
    stops_backward: bool = False
    #: Whether the user has marked its line, so that it is neither reported nor repaired.
    is_meant: bool = False
    hidden: Hidden | None = None
    #: What to do about it, where that follows from more than the kind of its cause.
    fix: str | None = None

    @classmethod
    def of(
        cls, symptom: Symptom, names: Iterable[str], fault: Fault, proof: Proof, recorder: Recorder
    ) -> "DraftFinding":
        """The warning for an explained fault, with the plan of its repair."""
        finding = Finding(symptom, "warning", tuple(names), cause=fault.cause, certainty=proof.certainty)
        try:
            plan, calls = plan_repair(fault, recorder.record(), recorder.locator.modules)
            edits = tuple(plan_edits(fault, calls, recorder.record()))
            fix = advice.for_layer(plan.layers[0]) if plan.layers else advice.for_fault(fault)
        except Exception as error:  # The finding stands without a repair.
            plan, edits, fix = Plan(refusal=f"planning the repair failed with {error!r}"), (), None
        return cls(
            finding,
            proof.text,
            fault.holder,
            plan,
            edits,
            stops_backward=fault.stops_backward,
            is_meant=fault.is_meant,
            fix=fix,
        )

    @classmethod
    def untraced(cls, symptom: Symptom, severity: Severity, names: Iterable[str], why: str) -> "DraftFinding":
        return cls(Finding(symptom, severity, tuple(names)), why, is_untraced=True)

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.finding.parameters

    @property
    def is_warning(self) -> bool:
        return self.finding.severity == "warning"

    def amended(self, **fields: Any) -> "DraftFinding":
        """A copy whose finding has these fields."""
        return replace(self, finding=replace(self.finding, **fields))

    def worded(self, everyone: Sequence[str], position: str = "", command: str | None = None) -> Finding:
        """The finding with its message.

        `everyone` is all of the model's parameters, and `command` applies its patch.
        """
        finding = self.finding
        if finding.severity == "note":
            return replace(finding, message=text.note(finding, self.proof, everyone))
        lines = [self.outcome] if self.outcome else []
        headline = text.hidden_headline(finding, self.hidden) if self.hidden else text.headline(finding, self.lasted)
        if finding.cause is None:
            return replace(finding, message=text.warning(finding, headline, self.proof, lines, everyone, position))
        change = self.fix or advice.for_cause(finding.cause)
        is_repairable = (
            bool(self.plan.sites or self.plan.layers)
            and self.outcome is None
            and not finding.symptom.startswith("nonfinite")
        )
        if self.repair is None:
            lines.append(f"fix: {advice.with_options(finding, change, is_repairable)}")
        elif finding.patch is None:
            lines.append(f"to make it permanent: {advice.with_options(finding, change, is_repairable=False)}")
        if self.repair is None:
            if finding.symptom == "partial":
                lines.append(text.MARK_HINT)
            elif finding.symptom in ("zero", "missing", "stalled"):
                lines.append(text.ignore_hint(finding.parameters, everyone))
        if finding.patch is not None:
            lines += text.patch_lines(patches.changed_lines(finding.patch), command, self.repair is not None)
        return replace(finding, message=text.warning(finding, headline, self.proof, lines, everyone, position))
