"""The `GradientMonitor` callback."""

import importlib.util
import io
from typing import TYPE_CHECKING, Any

import fsspec
import numpy as np
import torch
from torch.optim import Optimizer
from typing_extensions import override

from lightning_gradguard import compat, policies
from lightning_gradguard.callbacks.base import Callback
from lightning_gradguard.callbacks.fit import log_folder
from lightning_gradguard.callbacks.guard import GradGuard
from lightning_gradguard.callbacks.ranks import Mailbox
from lightning_gradguard.callbacks.setups import Setup
from lightning_gradguard.callbacks.tally import Tally
from lightning_gradguard.report.console import say
from lightning_gradguard.report.history import History
from lightning_gradguard.report.plot import draw

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PICTURE = "gradguard.png"


class GradientMonitor(Callback):
    """Log gradient health and norms under `gradguard/`, and draw them at the end of the fit.

    It logs at the Trainer's `log_every_n_steps`, and `EarlyStopping` and `ModelCheckpoint` can monitor every value.
    Beside a `GradGuard` it uses the guard's reading of the gradients, and logs the guard's counts too.

    Args:
        max_modules: The most per-module norms to log. With more modules, neighbours share one.

    Example:
        >>> callbacks = [GradGuard(), GradientMonitor()]
    """

    def __init__(self, *, max_modules: int = 64) -> None:
        self._max_modules = policies.whole_number("max_modules", max_modules)
        self._mailbox = Mailbox()
        self._history: History | None = None
        self._guard: GradGuard | None = None
        self._tally: Tally | None = None
        self._folder: str | None = None

    def plot(self) -> "Figure":
        """Draw modules against steps, coloured by gradient norm, with faults and findings marked. Needs matplotlib."""
        if (state := self._mailbox.collect()) is not None:
            self._history = History.from_state(state)
        if self._history is None or self._history.last_step < self._history.first_step:
            raise RuntimeError("There is nothing to draw until a fit with this monitor has made an optimizer step.")
        return draw(self._history, self._guard.findings if self._guard else ())

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        setup = Setup(trainer, pl_module)
        self._guard = next((callback for callback in trainer.callbacks if isinstance(callback, GradGuard)), None)
        self._tally = Tally(setup, self._max_modules, self._history)
        self._history, self._folder = self._tally.history, log_folder(setup)
        if self._guard is not None:
            self._guard._listeners.append(self._tally.add)

    @override
    @compat.never_compiled
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        if self._tally is None or self._guard is not None or self._tally.setup.is_stalled():
            return
        if (check := self._tally.setup.check(optimizer)) is not None:
            self._tally.add(check)

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._tally is None or not self._tally.is_fresh:
            return
        step, every = trainer.fit_loop.epoch_loop._batches_that_stepped, trainer.log_every_n_steps
        if every and (step + 1) % every == 0:
            values = self._update(trainer, reset=True)
            for logger in trainer.loggers:
                logger.log_metrics(values, step=step)
        elif "gradguard/norm" not in trainer._logger_connector._callback_metrics:
            self._update(trainer)

    @override
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._update(trainer)

    @override
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._update(trainer)

    @override
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish(trainer)

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(trainer)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tally": None}

    def _update(self, trainer: Any, reset: bool = False) -> dict[str, float]:
        """Offer the values to the callbacks that monitor them. `self.log` would repeat old values at later steps."""
        if self._tally is None or not self._tally.is_fresh:
            return {}
        values = self._tally.values(reset)
        if self._guard is not None:
            memory = self._guard._memory
            warnings = sum(finding.severity == "warning" for finding in memory.journal.findings)
            values |= {
                "findings": warnings,
                "skipped_steps": memory.skipped_steps,
                "repairs": len(memory.ledger.repairs),
            }
        values = {f"gradguard/{name}": float(value) for name, value in values.items()}
        trainer.callback_metrics.update(zip(values, torch.tensor(list(values.values())), strict=True))
        return values

    def _finish(self, trainer: Any) -> None:
        tally, self._tally = self._tally, None
        if tally is None or tally.history.last_step < tally.history.first_step:
            return
        try:
            if self._mailbox.away and trainer.local_rank == 0:
                self._mailbox.post(tally.history.state_dict())
            if trainer.is_global_zero and self._folder is not None and importlib.util.find_spec("matplotlib"):
                self._save(trainer, self._folder)
        except Exception as error:
            say(f"GradientMonitor: the picture was not saved in {self._folder!r} ({error!r})")

    def _save(self, trainer: Any, folder: str) -> None:
        from matplotlib.image import imread

        picture = io.BytesIO()
        self.plot().savefig(picture, format="png")
        with fsspec.open(f"{folder}/{PICTURE}", "wb") as file:
            file.write(picture.getvalue())
        pixels = np.asarray(imread(io.BytesIO(picture.getvalue())))[..., :3]
        for logger in trainer.loggers:
            if any(kind.__name__ == "TensorBoardLogger" for kind in type(logger).__mro__):
                logger.experiment.add_image("gradguard/gradients", pixels, trainer.global_step, dataformats="HWC")
