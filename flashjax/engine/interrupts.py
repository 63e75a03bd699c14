"""Choosing where Ctrl-C, an alarm or SIGTERM may raise, so that no update is left half done."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGALRM", "SIGTERM")]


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


def _handlers() -> Mapping[int, Any]:
    is_main = threading.current_thread() is threading.main_thread()
    return {number: signal.getsignal(number) for number in _SIGNALS if is_main}


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back those signals until the block ends."""
    with contextlib.ExitStack() as stack:
        for number, handler in _handlers().items():
            if callable(handler):
                stack.callback((hold := _Hold(handler)).deliver)
                stack.callback(signal.signal, number, handler)
                signal.signal(number, hold)
        yield


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Lift the innermost `uninterrupted`, for work that may compile or wait for the device."""
    with contextlib.ExitStack() as stack:
        for number, hold in _handlers().items():
            if isinstance(hold, _Hold):
                stack.callback(signal.signal, number, hold)
                signal.signal(number, hold.replaced)
                hold.deliver()
        yield
