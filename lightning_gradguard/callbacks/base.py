"""A base class that is a `Callback` of whichever Lightning package the user has imported."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Root
else:

    class _Root:
        """Python does not let a class whose base is `object` take other bases."""


class Callback(_Root):
    """Importing the other package would reroute Lightning's own log messages, so the bases are chosen late."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if not adopt_imported():
            importlib.import_module(_PACKAGES[0] if importlib.util.find_spec("lightning") else _PACKAGES[1])
            adopt_imported()
        return super().__new__(cls)


def adopt_imported() -> bool:
    """Inherit from each imported package's `Callback`, and say whether there is one."""
    bases = tuple(base for name in _PACKAGES if (base := getattr(sys.modules.get(name), "Callback", None)))
    if bases and Callback.__bases__ != bases:
        Callback.__bases__ = bases
    return bool(bases)


def lightning_of(trainer: Any) -> Any:
    """The package that this Trainer comes from."""
    return next(
        module for name in _PACKAGES if (module := sys.modules.get(name)) and isinstance(trainer, module.Trainer)
    )
