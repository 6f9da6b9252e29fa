"""The `GradGuard` callback."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_gradguard import policies
from lightning_gradguard.callbacks.base import Callback
from lightning_gradguard.callbacks.fit import Options
from lightning_gradguard.callbacks.identity import LastModel
from lightning_gradguard.callbacks.memory import Memory
from lightning_gradguard.callbacks.ranks import Mailbox
from lightning_gradguard.callbacks.setups import Check, Setup
from lightning_gradguard.callbacks.watch import SKIPPING, Watch
from lightning_gradguard.detect.streaks import Streaks
from lightning_gradguard.findings import Finding
from lightning_gradguard.policies import Warmup
from lightning_gradguard.report.console import say


class GradGuard(Callback):
    """Find the line that stops a gradient or turns it to NaN, and optionally repair the run.

    With the default policies the run is bit-identical to one without the guard. To prove a fault, `training_step`
    runs again on copies of the model's state; what it does outside the model then happens twice.

    Args:
        on_dead: What to do about parameters whose gradient is cut: `"warn"`, `"straight_through"`, a `Warmup`,
            `"stop"` or `"raise"`. Or a mapping from globs on parameter names to these, where the first match wins
            and no match means `"warn"`.
        on_nonfinite: What to do about NaN or inf gradients: `"warn"`, `"skip"`, `"safe_backward"`,
            `"stop"` or `"raise"`.
        patience: Optimizer steps without a gradient before the guard looks for a cause.
        ignore: A glob or globs on the names of parameters that are never reported.
        replay: With False, `training_step` never runs twice, and causes are not proved.
        max_skips: Skipped steps in a row after which `GradientError` is raised.
        every_n_steps: Check only every n-th optimizer step. Refused with `"skip"` and `"safe_backward"`.

    Example:
        >>> guard = GradGuard(on_dead="straight_through", on_nonfinite="skip")
        >>> guard.findings
        ()
    """

    def __init__(
        self,
        *,
        on_dead: str | Warmup | Mapping[str, str | Warmup] = "warn",
        on_nonfinite: str = "warn",
        patience: int = 3,
        ignore: str | Sequence[str] = (),
        replay: bool = True,
        max_skips: int = 25,
        every_n_steps: int = 1,
    ) -> None:
        if not isinstance(replay, bool):
            raise TypeError(f"`replay` must be True or False, got {replay!r}")
        self._options = options = Options(
            policies.DeadPolicies(on_dead),
            policies.policy_name("on_nonfinite", on_nonfinite, policies.NONFINITE_POLICIES),
            policies.whole_number("patience", patience),
            policies.globs("ignore", ignore),
            replay,
            policies.whole_number("max_skips", max_skips),
            policies.whole_number("every_n_steps", every_n_steps),
        )
        if options.every_n_steps > 1 and options.on_nonfinite in SKIPPING:
            raise ValueError(
                f"`on_nonfinite={on_nonfinite!r}` has to see every step, "
                f"so `every_n_steps` must be 1, got {every_n_steps!r}"
            )
        self._memory = Memory(Streaks(options.patience))
        self._mailbox = Mailbox()
        self._model = LastModel()
        self._is_evaluating = False
        self._watch: Watch | None = None
        self._posts = False
        #: The monitors, which are given each check instead of reading the gradients again.
        self._listeners: list[Callable[[Check], None]] = []

    @property
    def findings(self) -> Sequence[Finding]:
        """The warnings and notes so far, oldest first, the same on every rank."""
        return tuple(self._collected().journal.findings)

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Before `load_state_dict`, so that this never wipes what a checkpoint restores.
        self._listeners, self._is_evaluating = [], stage != "fit"
        if stage == "fit" and self._model.is_replaced_by(pl_module):
            self._memory = Memory(Streaks(self._options.patience))

    @override
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._is_evaluating = False

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._close(completed=False)
        self._posts = self._mailbox.away and trainer.local_rank == 0
        self._watch = Watch(Setup(trainer, pl_module), self._options, self._memory, self._post)

    @override
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if self._watch is not None:
            self._watch.before_backward(loss)

    @override
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        if self._watch is not None:
            self._watch.before_optimizer_step(optimizer, self._listeners)

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._watch is not None:
            self._watch.end_batch()

    @override
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close(completed=True)

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        try:
            if self._watch is not None:
                self._watch.explain_crash(exception)
        finally:
            self._close(completed=False)

    @override
    def state_dict(self) -> dict[str, Any]:
        return self._collected().state_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Testing an earlier checkpoint must not erase what the fit found after it.
        if not (self._is_evaluating and self._collected().checks):
            self._collected().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._collected()
        return {**vars(self), "_watch": None, "_listeners": []}

    def _close(self, completed: bool) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.close(completed)
            self._post()

    def _post(self) -> None:
        if self._posts:
            try:
                self._mailbox.post(self._memory.state_dict())
            except OSError as error:
                self._posts = False
                say(f"GradGuard: the findings cannot be handed to the main process ({error!r})")

    def _collected(self) -> Memory:
        if (state := self._mailbox.collect()) is not None:
            self._memory.load_state_dict(state)
        return self._memory
