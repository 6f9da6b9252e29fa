"""Brings the guard's stored state from the version that wrote it up to the current one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning_gradguard.verdicts import LIVE

STATE_VERSION = 2


def upgraded(state: Mapping[str, Any]) -> Mapping[str, Any]:
    return _from_version_1(state) if state["version"] == 1 else state


@contextmanager
def damage_reported(owner: str, state: Any, latest: int) -> Iterator[None]:
    """Check the version of stored state, and turn a failure to read it inside the block into an error that says so."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if type(version) is int and version > latest:
        raise ValueError(
            f"The stored state of {owner} has version {version}, and this release of lightning_gradguard reads "
            f"up to version {latest}. Upgrade it, or resume without this callback."
        )
    try:
        if type(version) is not int or version < 1:
            raise ValueError(f"its version is {version!r}")
        yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        what = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"The stored state of {owner} is damaged: {what}. Resume from another checkpoint, or without this callback."
        ) from error


def _from_version_1(old: Mapping[str, Any]) -> dict[str, Any]:
    streaks, lives = old["streaks"], {}
    never_live, suspects = set(streaks["never_live"]), set(old["suspects"])
    for name in dict.fromkeys([*streaks["seen"], *streaks["streaks"]]):
        verdict, streak, due = streaks["streaks"].get(name, (LIVE, 0, 0))
        lives[name] = {
            "stage": "suspect" if name in suspects else "streak" if streak else "live",
            "verdict": verdict,
            "streak": streak,
            "due": due,
            "longest_gap": streaks["longest_gap"].get(name, 0),
            "was_live": name not in never_live,
        }
    return {
        **{key: old[key] for key in ("repairs", "copies", "checks", "skipped_steps", "poisoned")},
        "version": 2,
        "progress": {},
        "policies": {},
        "growths": {},
        "edits": [],
        "trained_elsewhere": [],
        "findings": [{**finding, "holder": _holder_in_version_1(finding["cause"])} for finding in old["findings"]],
        "parameters": {"lives": lives, "clock": streaks["clock"]},
    }


def _holder_in_version_1(cause: Mapping[str, Any] | None) -> str | None:
    """Version 1 kept it only in the wording of the evidence, which can no longer change."""
    if cause is None or cause["kind"] not in ("nonfinite_input", "nonfinite_parameter"):
        return None
    return str(cause["evidence"]).partition(" held ")[0]
