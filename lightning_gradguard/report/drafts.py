"""A draft once it has been proved and its repair planned, in plain data that ranks can exchange."""

from dataclasses import dataclass, field

from lightning_gradguard.checks.base.results import Draft
from lightning_gradguard.repair.active import Repair
from lightning_gradguard.repair.edits import Edit
from lightning_gradguard.repair.plan import Plan


@dataclass(frozen=True)
class PlannedDraft(Draft):
    """All that the policy and the message need."""

    #: The name of the check that made it, and the option that holds its policy.
    check: str = ""
    option: str | None = None
    plan: Plan = field(default_factory=Plan)
    #: The changes of the user's source that would cure it.
    edits: tuple[Edit, ...] = ()
    #: Whether its cause makes the backward pass raise.
    stops_backward: bool = False
    #: The repair to put in force.
    repair: Repair | None = None
    #: What the guard did or could not do, as a line of the message.
    outcome: str | None = None
