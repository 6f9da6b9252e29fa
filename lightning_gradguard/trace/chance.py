"""Saves and restores the random streams that a step may draw from."""

import ctypes
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# The Mersenne Twister's 624 words and its position.
_TWISTER_BYTES = 625 * 4


class RandomState:
    """The state of torch's CPU generator, the given device's, Python's and NumPy's. Cheap enough for every step."""

    __slots__ = ("_cpu", "_device", "_module", "_numpy", "_on_device", "_python")

    def __init__(self, device: torch.device) -> None:
        self._cpu, self._python, self._numpy = torch.get_rng_state(), random.getstate(), _numpy_state()
        self._device = device
        self._module: Any = None if device.type == "cpu" else getattr(torch, device.type, None)
        self._on_device = self._module.get_rng_state(device) if hasattr(self._module, "get_rng_state") else None

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Draw the same numbers again, and afterwards go on as if nothing had been drawn."""
        now, exact_numpy = RandomState(self._device), np.random.get_state(legacy=False)
        self._restore()
        try:
            yield
        finally:
            now._restore()
            np.random.set_state(exact_numpy)

    def _restore(self) -> None:
        torch.set_rng_state(self._cpu)
        random.setstate(self._python)
        if isinstance(self._numpy, bytes):
            words = np.frombuffer(self._numpy, np.uint32)
            np.random.set_state(("MT19937", words[:-1], int(words[-1]), 0, 0.0))
        else:
            np.random.set_state(self._numpy)
        if self._on_device is not None:
            self._module.set_rng_state(self._on_device, self._device)


def _numpy_state() -> Any:
    generator = np.random.get_bit_generator()
    if type(generator) is np.random.MT19937:
        # `get_state` copies the words one by one, which takes longer than all of the guard's other work in a step.
        # This misses only a cached normal deviate, so a replay may draw other normals than the step did.
        return ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES)
    return np.random.get_state(legacy=False)
