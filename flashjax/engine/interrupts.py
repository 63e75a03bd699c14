"""Choosing where Ctrl-C, an alarm or SIGTERM may raise, so that no update is left half done."""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGALRM", "SIGTERM")]


class _Gate:
    """Stands in for the main thread's signal handlers, and keeps what comes while it is shut."""

    def __init__(self) -> None:
        self.replaced: dict[int, Callable[..., Any]] = {}
        self.holds = 0
        self.thread: int | None = None  # The main thread's id, while the gate is in place.
        self._held: dict[int, Any] = {}

    def __call__(self, number: int, frame: Any) -> None:
        self._held[number] = frame
        self.deliver()

    def deliver(self) -> None:
        if self._held and self.holds <= 0:
            number, frame = self._held.popitem()
            try:
                self.replaced[number](number, frame)
            finally:
                self.deliver()


_gate = _Gate()


@contextlib.contextmanager
def routing_signals() -> Iterator[None]:
    """This alone holds nothing back. Inside it, `uninterrupted` needs no system call."""
    if _gate.thread or threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in _SIGNALS}
    own = {n: each for n, each in handlers.items() if callable(each) and each is not _gate}
    _gate.replaced |= own
    try:
        _gate.thread, _gate.holds = threading.get_ident(), 0
        for number in own:
            signal.signal(number, _gate)
        yield
    finally:
        # A handler that is back may raise before the others are. The gate then stays, and is open.
        _gate.thread, _gate.holds = None, 0
        for number, handler in _gate.replaced.items():
            if signal.getsignal(number) is _gate:
                signal.signal(number, handler)
        _gate.deliver()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back those signals until the block ends."""
    with contextlib.nullcontext() if _gate.thread else routing_signals():
        if _gate.thread != threading.get_ident():
            yield
            return
        before = _gate.holds
        try:
            _gate.holds = before + 1
            yield
        finally:
            _gate.holds = before
            _gate.deliver()


def interruptible[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Lift the innermost `uninterrupted`, for work that may compile or wait for the device."""

    @functools.wraps(function)
    def lifted(*arguments: P.args, **named: P.kwargs) -> T:
        if _gate.thread != threading.get_ident():
            return function(*arguments, **named)
        before = _gate.holds
        try:
            _gate.holds = before - 1
            _gate.deliver()
            return function(*arguments, **named)
        finally:
            _gate.holds = before

    return lifted
