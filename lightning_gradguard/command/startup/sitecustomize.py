"""Python runs this in each process of `gradguard run`, before the script.

It imports neither torch nor the package, since the script may first set variables that those read. The guard is loaded
when the first optimizer is made.
"""

import atexit
import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_SETTINGS: dict[str, Any] = json.loads(os.environ.get("GRADGUARD_RUN", "{}"))


class _AfterOptimizerImport:
    """A finder that has torch's module of optimizers report each new one."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch.optim.optimizer":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_change(module: Any) -> None:
            execute(module)
            module.Optimizer.__init__ = _reporting(module.Optimizer.__init__)

        spec.loader.exec_module = execute_and_change
        return spec


def _reporting(initialize: Any) -> Any:
    @functools.wraps(initialize)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if (watcher := _watcher()) is not None:
            watcher.note(self)

    return __init__


@functools.cache
def _watcher() -> Any:
    try:
        return importlib.import_module("lightning_gradguard.command.unedited").ScriptWatcher(_SETTINGS)
    except ImportError as error:
        print(
            f"gradguard run: nothing is checked in {sys.executable}, which cannot load the guard: {error}",
            file=sys.stderr,
        )
        return None


def _say_if_nothing_was_watched() -> None:
    if os.getpid() == _SETTINGS["pid"] and not os.path.exists(_SETTINGS["summary"]):
        why = "the script took no training step, or has a guard of its own"
        print(f"gradguard run: nothing was written to {_SETTINGS['log_dir']}: {why}", file=sys.stderr)


def _run_the_one_that_this_hides() -> None:
    others = [path for path in sys.path if os.path.abspath(path) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(sys.modules.setdefault("_hidden_sitecustomize", importlib.util.module_from_spec(spec)))


if __name__ == "sitecustomize":
    if _SETTINGS:
        sys.meta_path.insert(0, _AfterOptimizerImport())
        atexit.register(_say_if_nothing_was_watched)
    _run_the_one_that_this_hides()
