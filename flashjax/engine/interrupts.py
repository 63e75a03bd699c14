"""Choosing where Ctrl-C may land, so that it never leaves the scheduler's state half updated."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


class _Hold:
    """A signal handler that keeps what it gets for the handler that it replaced."""

    def __init__(self, replaced: Callable[..., Any]) -> None:
        self.replaced = replaced
        self._held: list[tuple[Any, ...]] = []

    def __call__(self, *arguments: Any) -> None:
        self._held = [arguments]

    def deliver(self) -> None:
        if self._held:
            self.replaced(*self._held.pop())


def _handler() -> Any:
    is_main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if is_main else None


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C until the block ends."""
    if not callable(handler := _handler()):
        yield
        return
    signal.signal(signal.SIGINT, hold := _Hold(handler))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        hold.deliver()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Lift the innermost `uninterrupted`, for work that may compile or wait for the device."""
    if not isinstance(hold := _handler(), _Hold):
        yield
        return
    try:
        signal.signal(signal.SIGINT, hold.replaced)
        hold.deliver()
        yield
    finally:
        signal.signal(signal.SIGINT, hold)
