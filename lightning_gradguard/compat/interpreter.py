"""What the guard needs of Python itself: signal handlers, threads and trace functions."""

import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any


def is_from_signal_handler(error: BaseException) -> bool:
    """Whether a handler raised it, as a watchdog's does, in the middle of whatever code was running."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


class SharedSwitch:
    """A process-wide change that is in force while anyone, on any thread, is using it."""

    def __init__(self, switched_on: Callable[[], AbstractContextManager[Any]]) -> None:
        self._switched_on, self._stack = switched_on, ExitStack()
        self._lock, self._users = threading.RLock(), 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._stack.enter_context(self._switched_on())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._stack.close()


def frames_of_other_threads() -> list[FrameType]:
    frames = sys._current_frames()
    # This thread's own would form a cycle, and keep its callers' variables alive: the optimizer's gradients among them.
    del frames[threading.get_ident()]
    return list(frames.values())


class LineTracer:
    """The owner of a trace function that need not see this package's own code."""


def pause_tracer() -> Any:
    """Take a `LineTracer`'s function off, and return it for `sys.settrace`; or return None.

    Before Python 3.12 that doubles the speed of Python code. From then on, switching costs more than it saves.
    """
    tracer = sys.gettrace()
    if tracer is None or sys.version_info >= (3, 12) or not isinstance(getattr(tracer, "__self__", None), LineTracer):
        return None
    sys.settrace(None)
    return tracer
