"""Makes one list of the drafts that the checks and the ranks have made on one step."""

from collections.abc import Iterable

from lightning_gradguard.engine.finding_log import key_of
from lightning_gradguard.report.drafts import PlannedDraft


def merged(drafts: Iterable[PlannedDraft]) -> list[PlannedDraft]:
    """One draft for each cause, from the first rank that has one. The warnings come first."""
    drafts = list(drafts)
    from_outside = {draft.finding.symptom for draft in drafts if draft.is_from_outside}
    drafts = [draft for draft in drafts if from_outside.isdisjoint(draft.explains)]
    explaining = [draft for draft in drafts if draft.explains and not draft.is_meant]
    causes = [draft for draft in drafts if draft.is_warning and draft.finding.cause is not None]

    def gives_way(draft: PlannedDraft) -> bool:
        if any(other.check != draft.check and draft.finding.symptom in other.explains for other in explaining):
            return True
        # A rank that found no cause says so, in case no other has found one either.
        is_unexplained = draft.is_warning and draft.finding.cause is None
        return is_unexplained and any(
            other.check == draft.check and not set(other.parameters).isdisjoint(draft.parameters) for other in causes
        )

    by_key: dict[object, PlannedDraft] = {}
    for draft in sorted((draft for draft in drafts if not gives_way(draft)), key=lambda draft: not draft.is_warning):
        key = key_of(draft.finding, draft.holder) if draft.is_warning else id(draft)
        first = by_key.setdefault(key, draft)
        if first.check == draft.check:
            by_key[key] = first.amended(parameters=tuple(dict.fromkeys(first.parameters + draft.parameters)))
    return list(by_key.values())
