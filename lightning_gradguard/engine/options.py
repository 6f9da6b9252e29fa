"""The guard's options. Their names, types and defaults stand here alone, and each host takes this signature."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec

from lightning_gradguard import policies
from lightning_gradguard.policies import Count, Warmup

_P = ParamSpec("_P")


class Options:
    """The arguments of `GradGuard`, each in one form. A bad one raises an error that quotes it."""

    def __init__(
        self,
        *,
        on_dead: str | Warmup | Mapping[str, str | Warmup] = "warn",
        on_nonfinite: str = "warn",
        on_partial: str | bool | Warmup | Mapping[str, str | bool | Warmup] = "warn",
        on_stalled: str | bool = "warn",
        on_divergence: str | bool = "warn",
        save_bad_step: bool = False,
        patience: Count = 3,
        ignore: str | Sequence[str] | None = (),
        replay: bool = True,
        max_skips: Count = 25,
        every_n_steps: Count = 1,
    ) -> None:
        self.on_dead = policies.DeadPolicies(on_dead)
        self.on_nonfinite = policies.policy_name("on_nonfinite", on_nonfinite, policies.NONFINITE_POLICIES)
        self.on_partial = policies.DeadPolicies(on_partial, "on_partial", policies.PARTIAL_POLICIES)
        self.on_stalled = policies.policy_name("on_stalled", on_stalled, policies.PLAIN_POLICIES)
        self.on_divergence = policies.policy_name("on_divergence", on_divergence, policies.PLAIN_POLICIES)
        self.save_bad_step = policies.switch("save_bad_step", save_bad_step)
        self.patience = policies.whole_number("patience", patience)
        self.ignore = policies.globs("ignore", ignore)
        self.replay = policies.switch("replay", replay)
        self.max_skips = policies.whole_number("max_skips", max_skips)
        self.every_n_steps = policies.whole_number("every_n_steps", every_n_steps)
        if self.every_n_steps > 1 and self.on_nonfinite in policies.SKIPPING:
            raise ValueError(
                f"`on_nonfinite={on_nonfinite!r}` has to see every step, "
                f"so `every_n_steps` must be 1, got {every_n_steps!r}"
            )

    @property
    def only_warns(self) -> bool:
        """Whether the run has to stay what it would be without the guard."""
        plain = (self.on_nonfinite, self.on_stalled, self.on_divergence)
        return not (self.on_dead.acts or self.on_partial.acts) and set(plain) <= {"warn", "off"}

    def to_plain(self) -> dict[str, Any]:
        """Arguments that give these options again."""
        return {
            name: value.to_plain() if isinstance(value, policies.DeadPolicies) else value
            for name, value in vars(self).items()
        }


def signature_of(
    original: Callable[Concatenate[Any, _P], None],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, _P], None]]:
    """Show the parameters of `original` on a constructor that passes them on, to `help`, editors and LightningCLI."""
    return functools.wraps(original, assigned=("__annotations__",))
