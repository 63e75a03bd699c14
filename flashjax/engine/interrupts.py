"""Choosing where Ctrl-C, an alarm or SIGTERM may raise, so that no update is left half done."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_SIGNALS = [each.value for each in signal.Signals if each.name in ("SIGINT", "SIGALRM", "SIGTERM")]


class _Hold:
    """A signal handler that keeps what it gets for the handlers that it replaced."""

    def __init__(self, replaced: Mapping[int, Callable[..., Any]]) -> None:
        self.replaced, self.is_lifted = replaced, False
        self._held: dict[int, Any] = {}

    def __call__(self, number: int, frame: Any) -> None:
        self._held[number] = frame
        if self.is_lifted:
            self.deliver()

    def deliver(self) -> None:
        if self._held:
            number, frame = self._held.popitem()
            try:
                self.replaced[number](number, frame)
            finally:
                self.deliver()


_holds: list[_Hold] = []  # The main thread's, the innermost last.


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back those signals until the block ends."""
    if not _is_main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    hold = _Hold({number: each for number, each in handlers.items() if callable(each)})
    depth = len(_holds)
    try:
        _holds.append(hold)
        for number in hold.replaced:
            signal.signal(number, hold)
        yield
    finally:
        # A handler that is back may raise before the others are, so from here on it passes all on.
        del _holds[depth:]
        hold.is_lifted = True
        for number, handler in hold.replaced.items():
            signal.signal(number, handler)
        hold.deliver()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Lift the innermost `uninterrupted`, for work that may compile or wait for the device."""
    if not (_holds and _is_main_thread()):
        yield
        return
    hold, was_lifted = _holds[-1], _holds[-1].is_lifted
    try:
        hold.is_lifted = True
        hold.deliver()
        yield
    finally:
        hold.is_lifted = was_lifted
