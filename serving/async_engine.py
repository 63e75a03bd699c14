"""The engine's own thread, and how the event loop hears from it."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Iterator, Sequence

from flashjax.engine.core import Engine
from flashjax.engine.output_processor import RequestState
from flashjax.engine.request import Request
from flashjax.errors import first_line
from flashjax.utils.log import logger
from serving.errors import ApiError, where_raised
from serving.metrics import Metrics, RequestStats


class RequestGroup:
    """The sequences of one HTTP request."""

    def __init__(self, requests: Sequence[Request], streams: bool, arrived: float) -> None:
        self.requests, self.streams, self.arrived = requests, streams, arrived
        self.num_unfinished = len(requests)
        self.changed = asyncio.Event()


class AsyncEngine:
    """Owns the thread that steps the engine, counts metrics and wakes the replies.

    The event loop makes it and calls its public methods.
    """

    def __init__(self, engine: Engine, metrics: Metrics, step_timeout: float) -> None:
        self._engine, self._metrics, self._step_timeout = engine, metrics, step_timeout
        self._loop = asyncio.get_running_loop()
        # By request id. The event loop adds to it, and the thread removes.
        self._unfinished: dict[int, tuple[RequestGroup, RequestStats]] = {}
        self._open: set[RequestGroup] = set()  # The event loop's own.
        self._wake, self._stopping = threading.Event(), False
        self._step_began: float | None = None
        self._death: str | None = None
        self.died_at, self._num_running = math.inf, 0
        metrics.observe_engine(engine.stats())
        if engine.offload:
            metrics.watch_offload(engine.offload)
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        """Sequences that had no slot after the last step, or have come since."""
        return len(self._unfinished) - self._num_running

    def check(self) -> None:
        """Raises if the engine cannot serve. One that was only slow recovers."""
        if self._death:
            raise ApiError(503, f"the engine has died ({self._death}); the server is exiting")
        began = self._step_began
        if began is not None and time.monotonic() - began > self._step_timeout:
            raise ApiError(503, f"a step has been running for over {self._step_timeout:g} seconds")

    @contextlib.contextmanager
    def running(self, group: RequestGroup) -> Iterator[list[RequestState]]:
        """However the block ends, the group's sequences leave the engine."""
        for request in group.requests:
            self._unfinished[request.id] = group, RequestStats(request.prompt_length, group.arrived)
        self._open.add(group)
        try:
            states = self._engine.add_requests(group.requests)
            self._wake.set()
            yield states
        finally:
            self._open.discard(group)
            if group.num_unfinished:
                self._engine.abort(request.id for request in group.requests)

    def alarm(self) -> None:
        """If the engine has failed, wake everyone who waits for it."""
        try:
            self.check()
        except ApiError:
            _notify(list(self._open))

    def stop(self, seconds: float) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join(seconds)

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._wake.clear()
                if self._unfinished:
                    self._step()
                elif not self._stopping:
                    self._wake.wait()
        except BaseException as error:
            self._death, self.died_at = first_line(error)[:200], time.monotonic()
            logger.error("the engine has died: %s: %s", self._death, where_raised(error))
            self._loop.call_soon_threadsafe(self.alarm)

    def _step(self) -> None:
        self._step_began = began = time.monotonic()
        outputs = self._engine.step()
        self._step_began, now = None, time.monotonic()
        stats, changed = self._engine.stats(), set()
        self._metrics.observe_engine(stats)
        self._num_running = stats.total.num_running
        for output in outputs:
            if output.id not in self._unfinished:  # It was there before this server.
                continue
            group, request_stats = self._unfinished[output.id]
            self._metrics.observe(request_stats, output, began, now)
            if output.finish_reason:
                del self._unfinished[output.id]
                group.num_unfinished -= 1
            if output.finish_reason or (group.streams and output.token_ids):
                changed.add(group)
        if changed and not self._stopping:
            self._loop.call_soon_threadsafe(_notify, list(changed))


def _notify(groups: list[RequestGroup]) -> None:
    for group in groups:
        group.changed.set()
