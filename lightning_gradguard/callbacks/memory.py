"""What the guard remembers from one fit to the next, and stores in a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_gradguard.detect.streaks import Streaks
from lightning_gradguard.findings import from_plain, to_plain
from lightning_gradguard.repair.ledger import Ledger
from lightning_gradguard.report.journal import Journal

STATE_VERSION = 1


@dataclass
class Memory:
    streaks: Streaks
    journal: Journal = field(default_factory=Journal)
    ledger: Ledger = field(default_factory=Ledger)
    #: The parameters that the next step is recorded for.
    suspects: list[str] = field(default_factory=list)
    #: The parameters that began as copies of others; None until the first fit has looked.
    copies: dict[str, list[str]] | None = None
    checks: int = 0
    skipped_steps: int = 0
    #: Whether a non-finite gradient has been let through to the weights.
    poisoned: bool = False

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "findings": [to_plain(finding) for finding in self.journal.findings],
            "repairs": self.ledger.state_dict(),
            "streaks": self.streaks.state_dict(),
            "suspects": list(self.suspects),
            "copies": self.copies,
            "checks": self.checks,
            "skipped_steps": self.skipped_steps,
            "poisoned": self.poisoned,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version("GradGuard", state)
        self.journal = Journal([from_plain(finding) for finding in state["findings"]])
        self.ledger.load_state_dict(state["repairs"])
        self.streaks.load_state_dict(state["streaks"])
        self.suspects, self.copies, self.checks = list(state["suspects"]), state["copies"], state["checks"]
        self.skipped_steps, self.poisoned = state["skipped_steps"], state["poisoned"]


def check_version(owner: str, state: Mapping[str, Any]) -> None:
    if state.get("version") != STATE_VERSION:
        raise ValueError(
            f"The checkpoint holds {owner} state of version {state.get('version')!r}, and this release of "
            f"lightning_gradguard reads version {STATE_VERSION}. Upgrade it, or resume without this callback."
        )
