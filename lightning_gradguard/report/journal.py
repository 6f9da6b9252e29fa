"""The findings of a run, one for each cause."""

from collections.abc import Callable
from dataclasses import replace

from lightning_gradguard.findings import Finding

# Findings are keyed by source line or by parameter, so only generated code can come near this.
_MAX_FINDINGS = 1000


class Journal:
    def __init__(self, findings: list[Finding] | None = None) -> None:
        self.findings = findings or []

    def add(self, finding: Finding) -> tuple[Finding, bool]:
        """File a finding, or merge it into the one with the same cause. Return the result, and whether it is news."""
        for index, known in enumerate(self.findings):
            if finding.severity == "warning" and _key(known) == _key(finding):
                parameters = tuple(dict.fromkeys(known.parameters + finding.parameters))
                is_news = finding.action is not None and finding.action != known.action
                self.findings[index] = replace(finding if is_news else known, parameters=parameters)
                return self.findings[index], is_news
        if len(self.findings) >= _MAX_FINDINGS:
            return finding, False
        self.findings.append(finding)
        return finding, True

    def amend(self, wanted: Callable[[Finding], bool], action: str | None, line: str) -> list[Finding]:
        """Change the action of the wanted findings, add a line to their messages, and return them."""
        indices = [index for index, finding in enumerate(self.findings) if wanted(finding)]
        for index in indices:
            known = self.findings[index]
            self.findings[index] = replace(known, action=action, message=f"{known.message}\n  {line}")
        return [self.findings[index] for index in indices]

    def mentioned(self) -> set[str]:
        """The parameters that have been reported as dead or idle."""
        return {name for finding in self.findings if finding.symptom != "nonfinite" for name in finding.parameters}


def _key(finding: Finding) -> tuple[object, ...]:
    cause, is_spoilt = finding.cause, finding.symptom == "nonfinite"
    if cause is None:
        return finding.severity, is_spoilt, None if is_spoilt else finding.parameters
    # Two batch entries or parameters can hold NaN and be read on one line.
    holder = cause.evidence.partition(" held ")[0] if cause.kind.startswith("nonfinite") else None
    return finding.severity, is_spoilt, cause.kind, cause.file or cause.module, cause.line, holder
