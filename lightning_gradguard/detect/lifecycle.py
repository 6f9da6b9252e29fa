"""The one state of each parameter, from live through a streak without a gradient to reported or repaired."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from enum import Enum
from typing import Any

from lightning_gradguard.stored import parsed
from lightning_gradguard.verdicts import LIVE

# An idle parameter is due again after twice as many steps, and beyond this streak after four times as many.
_DOUBLING_UNTIL = 64
# The pause between two investigations doubles up to this many steps, so that a late fault is not missed for long.
_LONGEST_PAUSE = 1000
# Nor is it longer than this share of the run so far, so that a short run is looked at often enough.
_PAUSE_SHARE = 0.25


class Stage(Enum):
    """Where a parameter stands. A gradient takes it back to `LIVE` from anywhere."""

    LIVE = "live"
    #: It has no gradient, and is not due for a look yet.
    STREAK = "streak"
    #: The next step is to be recorded for it.
    SUSPECT = "suspect"
    #: The current step is being recorded for it.
    RECORDED = "recorded"
    #: It has had its warning, and nothing more can be done for it.
    REPORTED = "reported"
    #: The user has marked its cut as meant.
    MEANT = "meant"
    #: It has been repaired, and has yet to be checked again.
    REPAIRED = "repaired"


@dataclass(slots=True)
class Life:
    """One parameter's state."""

    stage: Stage = Stage.LIVE
    verdict: int = LIVE
    #: The steps without a gradient so far, and the streak at which it is worth a look.
    streak: int = 0
    due: int = 0
    #: The longest streak from which it has recovered.
    longest_gap: int = 0
    was_live: bool = False
    #: Its fingerprint from a time since which no gradient has moved it.
    fingerprint: float | None = None


class Lifecycle:
    """Every parameter's state, with back-off.

    A parameter is first due after `patience` steps. One that has recovered before must outlast twice its longest gap,
    so that rarely used experts cost nothing. A pause between any two investigations bounds the total.
    """

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._lives: dict[str, Life] = {}
        self._steps = self._investigations = self._paused_until = 0

    def __getitem__(self, name: str) -> Life:
        return self._lives.get(name) or Life()

    def at(self, *stages: Stage) -> list[str]:
        return [name for name, life in self._lives.items() if life.stage in stages]

    def in_streak(self) -> list[str]:
        return [name for name, life in self._lives.items() if life.streak]

    def move(self, names: Iterable[str], stage: Stage) -> None:
        for name in names:
            self._lives.setdefault(name, Life()).stage = stage

    def note_fingerprints(self, fingerprints: Mapping[str, float]) -> None:
        for name, fingerprint in fingerprints.items():
            self._lives.setdefault(name, Life()).fingerprint = fingerprint

    def count(self, checked: Iterable[str], dead: Mapping[str, int], now: int, steps: int = 1) -> None:
        """Count a check at step `now` that stands for `steps` steps."""
        self._steps = now
        for name in checked:
            life = self._lives.get(name) or self._lives.setdefault(name, Life())
            if name in dead:
                self._lengthen(life, dead[name], steps)
            elif life.stage is not Stage.LIVE or not life.was_live:
                self._lives[name] = Life(longest_gap=max(life.streak, life.longest_gap), was_live=True)

    def due(self, names: Collection[str]) -> list[str]:
        """Those of `names` that are worth an investigation now."""
        if self._steps < self._paused_until:
            return []
        return [name for name in names if (life := self[name]).stage is Stage.STREAK and life.streak >= life.due]

    def back_off(self, names: Iterable[str]) -> None:
        """Note that these parameters have just been looked at."""
        self._investigations += 1
        pause = min(2**self._investigations, _LONGEST_PAUSE, int(self._steps * _PAUSE_SHARE))
        self._paused_until = self._steps + pause
        for life in map(self.__getitem__, names):
            life.stage, life.due = Stage.STREAK, life.streak * (2 if life.streak < _DOUBLING_UNTIL else 4)

    def restart(self, names: Iterable[str], stage: Stage = Stage.LIVE) -> None:
        """Forget the streaks of these parameters, and end the pause."""
        for name in names:
            self._lives[name] = replace(self[name], stage=stage, verdict=LIVE, streak=0, due=0)
            self._paused_until = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "lives": {name: asdict(life) | {"stage": life.stage.value} for name, life in self._lives.items()},
            "clock": [self._steps, self._investigations, self._paused_until],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._lives = parsed(dict[str, Life], state["lives"], "parameters")
        self._steps, self._investigations, self._paused_until = parsed(list[int], state["clock"], "clock")

    def _lengthen(self, life: Life, verdict: int, steps: int) -> None:
        if not life.streak:
            life.due = max(self._patience, 2 * life.longest_gap + 1)
        elif life.verdict != verdict:
            # An unused layer that is now called and gives zeros has a new reason.
            life.due = min(life.due, life.streak + self._patience)
        if life.stage in (Stage.LIVE, Stage.REPAIRED):
            life.stage = Stage.STREAK
        life.verdict, life.streak = verdict, life.streak + steps
