"""The fits and loops of one process share the command's folder, so its page has to show the findings of all."""

from lightning_gradguard.engine.state import GuardState

_LAST: list[GuardState] = []


def carry_on(state: GuardState) -> None:
    """Give the state of a fit that is about to begin what the earlier ones have found."""
    for last in _LAST:
        state.log, state.edits, state.checked_steps = last.log, last.edits, last.checked_steps
    _LAST[:] = [state]
