"""The fits and loops of one process share the command's folder, so its page has to show the findings of all."""

import logging

from lightning_gradguard.engine.state import GuardState
from lightning_gradguard.report.console import say

_LAST: list[GuardState] = []


def carry_on(state: GuardState) -> None:
    """Give the state of a fit that is about to begin what the earlier ones have found."""
    for last in _LAST:
        say("GradGuard: another fit begins, and the counts in its summary include the earlier ones", logging.INFO)
        state.log, state.edits, state.checked_steps = last.log, last.edits, last.checked_steps
    _LAST[:] = [state]
