"""Calls that the event loop has the engine's thread make between two steps."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_CHECK_SECONDS = 0.5


class EngineCalls:
    """Another thread that called into a step would take its outputs from the server."""

    def __init__(self, wake: Callable[[], None], check_health: Callable[[], None]) -> None:
        self._wake, self._check_health = wake, check_health
        self._waiting: deque[tuple[Callable[[], Any], Future[Any]]] = deque()

    async def make[T](self, call: Callable[[], T]) -> T:
        """Raises what `check_health` does, if the engine hangs or dies first."""
        self._check_health()
        self._waiting.append((call, future := Future[T]()))
        self._wake()
        result = asyncio.wrap_future(future)
        try:
            while not (await asyncio.wait([result], timeout=_CHECK_SECONDS))[0]:
                self._check_health()
            return result.result()
        finally:
            result.cancel()

    def run_next(self) -> bool:
        """On the engine's thread, where an exception is the engine's death. Says if one waited."""
        if not self._waiting:
            return False
        call, future = self._waiting.popleft()
        if future.set_running_or_notify_cancel():
            future.set_result(call())
        return True
