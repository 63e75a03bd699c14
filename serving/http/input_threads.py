"""The threads that read requests, shared so that no request waits long for another."""

import asyncio
import contextlib
import contextvars
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.types import Receive

from flashjax.inputs.costly_work import RUNNER
from serving.errors import ApiError
from serving.http.responses import watching_for_disconnect

_AT_ONCE = 8
_SMALL_SECONDS, _LARGE_SECONDS = 0.05, 1  # After this long, a body makes way for the next.
_LARGE_BODY_BYTES = 2**20
_MOST_THREADS = 1024


class InputThreads:
    """Each request gets a thread, and its costly parts take turns with those of the others.

    Those parts run at a low priority, on at most half of the cores, to leave the engine its share.
    """

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "input")
        workers = min(max((os.cpu_count() or 1) // 2, 1), _AT_ONCE)
        self._costly = ThreadPoolExecutor(workers, "costly input", _lower_priority)
        self._small, self._large = asyncio.Semaphore(_AT_ONCE), asyncio.Semaphore(_AT_ONCE)

    async def run[T](self, job: Callable[[], T], size: int, receive: Receive) -> T:
        """`size` is the body's. If the client leaves, the job ends at its next costly part."""
        is_large = size > _LARGE_BODY_BYTES
        with watching_for_disconnect(receive) as client_left:

            def unless_left[R](work: Callable[[], R]) -> R:
                if client_left.done():
                    raise ApiError(499, "the client has left")
                return work()

            def run_costly(work: Callable[[], Any], takes_a_turn: bool) -> Any:
                if takes_a_turn:
                    return self._costly.submit(unless_left, work).result()
                return unless_left(work)

            def run_job() -> T:
                RUNNER.set(run_costly)
                return unless_left(job)

            async with self._large if is_large else self._small:
                result = asyncio.wrap_future(
                    self._threads.submit(contextvars.Context().run, run_job)
                )
                await asyncio.wait([result], timeout=_LARGE_SECONDS if is_large else _SMALL_SECONDS)
            return await result


def _lower_priority() -> None:
    if sys.platform == "linux":  # Elsewhere a thread has no priority of its own.
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
