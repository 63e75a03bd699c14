"""The threads that read requests, shared so that no request waits long for another."""

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from anyio import CapacityLimiter, to_thread
from starlette.types import Receive

from flashjax.inputs.costly_work import RUNNER
from serving.errors import ApiError
from serving.http.responses import watching_for_disconnect

_AT_ONCE = 8
_PATIENCE_SECONDS = 0.5  # After this long, a request that is being read makes way for the next.
_FREE_SECONDS = 0.3  # Of a request's costly parts: a few screenshots, or a megabyte of text.
_LARGE_BODY_BYTES = 2**20
_MOST_THREADS = 1024


class InputThreads:
    """Each request gets a thread. Past an allowance, its costly parts take turns with others'.

    Those parts run at a low priority, on at most half of the cores, to leave the engine its share.
    """

    def __init__(self) -> None:
        # Not a `ThreadPoolExecutor`: in bursts it loses count of its idle threads, and adds more.
        self._threads = CapacityLimiter(_MOST_THREADS)
        workers = min(max((os.cpu_count() or 1) // 2, 1), _AT_ONCE)
        self._costly = ThreadPoolExecutor(workers, "costly input", _lower_priority)
        self._small, self._large = asyncio.Semaphore(_AT_ONCE), asyncio.Semaphore(_AT_ONCE)

    async def run[T](self, job: Callable[[], T], size: int, receive: Receive) -> T:
        """`size` is the body's. If the client leaves, the job ends at its next costly part."""
        loop, makes_way, spent = asyncio.get_running_loop(), asyncio.Event(), 0.0
        with watching_for_disconnect(receive) as client_left:

            def unless_left[R](work: Callable[[], R]) -> R:
                if client_left.done():
                    raise ApiError(499, "the client has left")
                return work()

            def run_costly(work: Callable[[], Any], seconds: float) -> Any:
                nonlocal spent
                spent += seconds
                if not seconds or spent <= _FREE_SECONDS:
                    return unless_left(work)
                loop.call_soon_threadsafe(makes_way.set)
                return self._costly.submit(unless_left, work).result()

            def run_job() -> T:
                RUNNER.set(run_costly)
                return unless_left(job)

            async with self._large if size > _LARGE_BODY_BYTES else self._small:
                result = asyncio.create_task(to_thread.run_sync(run_job, limiter=self._threads))
                result.add_done_callback(lambda _: makes_way.set())
                timer = loop.call_later(_PATIENCE_SECONDS, makes_way.set)
                await makes_way.wait()
                timer.cancel()
            return await result


def _lower_priority() -> None:
    if sys.platform == "linux":  # Elsewhere a thread has no priority of its own.
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
