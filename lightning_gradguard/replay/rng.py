"""Saves and restores the random streams that a step may draw from."""

import json
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_CPU = torch.default_generator


class RandomState:
    """The state of torch's generators on the CPU and on `device`, and with `host`, of Python's and NumPy's.

    The last two take longer to copy than the guard's whole check of a small model, so they can be left out for steps
    that are known not to use them.
    """

    __slots__ = ("_cpu", "_device", "_host", "_on_device")

    def __init__(self, device: torch.device | None, host: bool = True) -> None:
        self._cpu, self._device = _CPU.clone_state(), device
        self._host = _host_state() if host else None
        self._on_device = None if device is None else getattr(torch, device.type).get_rng_state(device)

    def to_plain(self) -> dict[str, Any]:
        """Tensors, numbers and containers, which `weights_only=True` loads."""
        host = self._host and [self._host[0], json.dumps(self._host[1], default=np.ndarray.tolist)]
        kind = self._device and self._device.type
        return {"cpu": self._cpu.get_state(), "device": self._on_device, "device_type": kind, "host": host}

    @classmethod
    def from_plain(cls, plain: dict[str, Any], device: torch.device) -> "RandomState":
        """The stream of another kind of device is left out."""
        state = cls(with_own_stream(device) if device.type == plain["device_type"] else None, host=False)
        state._cpu, state._on_device = torch.Generator().set_state(plain["cpu"]), plain["device"]
        state._host = plain["host"] and (plain["host"][0], json.loads(plain["host"][1]))
        return state

    def host_has_moved(self) -> bool:
        """Whether anything has drawn from Python's or NumPy's stream since."""
        if self._host is None:
            return False
        now = _host_state()
        return now[0] != self._host[0] or pickle.dumps(now[1]) != pickle.dumps(self._host[1])

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Draw the same numbers again, and afterwards go on as if nothing had been drawn."""
        now = RandomState(self._device)
        self._restore()
        try:
            yield
        finally:
            now._restore()

    def _restore(self) -> None:
        _CPU.set_state(self._cpu.get_state())
        if self._host is not None:
            random.setstate(self._host[0])
            np.random.set_state(self._host[1])
        if self._device is not None:
            getattr(torch, self._device.type).set_rng_state(self._on_device, self._device)


def with_own_stream(device: torch.device) -> torch.device | None:
    """The device, if it has a generator of its own."""
    return device if device.type != "cpu" and hasattr(getattr(torch, device.type, None), "get_rng_state") else None


def _host_state() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state(legacy=False)


def disturbed_by_rewinding(model: torch.nn.Module) -> str | None:
    """cuDNN keeps the dropout of a recurrent layer in a stream of its own, which setting CUDA's state seeds anew."""
    for name, module in model.named_modules():
        has_dropout = isinstance(module, torch.nn.RNNBase) and module.num_layers > 1 and module.dropout > 0
        if has_dropout and torch.backends.cudnn.enabled and any(each.is_cuda for each in module.parameters()):
            return f"one would change the dropout that cuDNN draws for `{name}`"
    return None
