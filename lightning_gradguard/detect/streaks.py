"""Counts steps without a gradient, and decides when a parameter is worth an investigation."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import astuple, dataclass
from typing import Any

_DOUBLING_UNTIL = 64
_LONGEST_PAUSE = 1000


@dataclass
class _Streak:
    verdict: int
    length: int
    due: int


class Streaks:
    """Per-parameter streaks with back-off.

    A parameter is first due after `patience` steps. One that turns out idle is due again after twice as long,
    later after four times as long. One that has recovered before must outlast twice its longest gap, so that
    rarely used experts cost nothing. A pause between any two investigations bounds the total.
    """

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._streaks: dict[str, _Streak] = {}
        self._longest_gap: dict[str, int] = {}
        self._never_live: set[str] = set()
        self._seen: set[str] = set()
        self._steps = self._investigations = self._paused_until = 0

    def __contains__(self, name: str) -> bool:
        return name in self._streaks

    def __bool__(self) -> bool:
        return bool(self._streaks)

    def length(self, name: str) -> int:
        return self._streaks[name].length if name in self._streaks else 0

    def was_live(self, name: str) -> bool:
        return name not in self._never_live

    def update(self, checked: Collection[str], dead: Mapping[str, int], now: int, steps: int = 1) -> list[str]:
        """Count a check at step `now` that stands for `steps` steps, and return the parameters that are due."""
        self._steps = now
        for name in [name for name in self._streaks if name not in dead and name in checked]:
            self._longest_gap[name] = max(self._streaks.pop(name).length, self._longest_gap.get(name, 0))
            self._never_live.discard(name)
        due = []
        for name, verdict in dead.items():
            streak = self._streaks.get(name)
            if streak is None:
                first_look = max(self._patience, 2 * self._longest_gap.get(name, 0) + 1)
                streak = self._streaks[name] = _Streak(verdict, 0, first_look)
                if name not in self._seen:
                    self._never_live.add(name)
            elif streak.verdict != verdict:
                # An unused layer that is now called and gives zeros has a new reason.
                streak.verdict, streak.due = verdict, min(streak.due, streak.length + self._patience)
            streak.length += steps
            if streak.length >= streak.due:
                due.append(name)
        self._seen.update(checked)
        return due if self._steps >= self._paused_until else []

    def back_off(self, names: Iterable[str]) -> None:
        """Note that these parameters have just been looked at."""
        self._investigations += 1
        pause = min(2 ** min(self._investigations, 10), _LONGEST_PAUSE, self._steps // 4)
        self._paused_until = self._steps + pause
        for streak in (self._streaks[name] for name in names if name in self._streaks):
            streak.due = streak.length * (2 if streak.length < _DOUBLING_UNTIL else 4)

    def restart(self, names: Iterable[str]) -> None:
        """Start afresh for parameters that were repaired."""
        for name in names:
            self._streaks.pop(name, None)
        self._paused_until = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "streaks": {name: list(astuple(streak)) for name, streak in self._streaks.items()},
            "longest_gap": dict(self._longest_gap),
            "never_live": sorted(self._never_live),
            "seen": sorted(self._seen),
            "clock": [self._steps, self._investigations, self._paused_until],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._streaks = {name: _Streak(*fields) for name, fields in state["streaks"].items()}
        self._longest_gap = dict(state["longest_gap"])
        self._never_live, self._seen = set(state["never_live"]), set(state["seen"])
        self._steps, self._investigations, self._paused_until = state["clock"]
