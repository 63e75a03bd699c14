"""The engine's own thread, and how the event loop hears from it."""

import asyncio
import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence

from flashjax.engine.core import Engine
from flashjax.engine.request import Request
from flashjax.errors import first_line
from flashjax.utils.log import logger
from serving.errors import ApiError, where_raised
from serving.metrics import Metrics, RequestStats


class RequestGroup:
    """The sequences of one HTTP request."""

    def __init__(self, requests: Sequence[Request], streams: bool, arrived: float) -> None:
        self.requests, self.streams = requests, streams
        self.unfinished = [RequestStats(request, arrived) for request in requests]
        self.changed = asyncio.Event()


class AsyncEngine:
    def __init__(self, engine: Engine, metrics: Metrics, step_timeout: float) -> None:
        self._engine, self._metrics, self._step_timeout = engine, metrics, step_timeout
        self._loop = asyncio.get_running_loop()
        self._arrivals: deque[RequestGroup] = deque()
        self._groups: list[RequestGroup] = []  # The thread's own.
        self._open: set[RequestGroup] = set()  # The event loop's own.
        self._wake, self._stopping = threading.Event(), False
        self._step_began: float | None = None
        self._death: str | None = None
        self.died_at = math.inf
        self._waiting = 0
        metrics.observe_engine(engine.scheduler)
        if engine.offload:
            metrics.watch_offload(engine.offload)
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        """Sequences that have no slot yet."""
        return self._waiting + sum(len(group.requests) for group in list(self._arrivals))

    def check(self) -> None:
        """Raises if the engine cannot serve. One that was only slow recovers."""
        if self._death:
            raise ApiError(503, f"the engine has died ({self._death}); the server is exiting")
        began = self._step_began
        if began is not None and time.monotonic() - began > self._step_timeout:
            raise ApiError(503, f"a step has been running for over {self._step_timeout:g} seconds")

    @contextlib.contextmanager
    def running(self, group: RequestGroup) -> Iterator[None]:
        """However the block ends, the ticket's sequences leave the engine."""
        self._open.add(group)
        self._arrivals.append(group)
        self._wake.set()
        try:
            yield
        finally:
            self._open.discard(group)
            for request in group.requests:
                request.finish_reason = request.finish_reason or "abort"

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
                while self._arrivals:
                    self._groups.append(group := self._arrivals[0])
                    self._waiting += len(group.requests)
                    self._engine.add(self._arrivals.popleft().requests)
                if self._groups:
                    self._step()
                elif not self._stopping:
                    self._wake.wait()
        except BaseException as error:
            self._death, self.died_at = first_line(error)[:200], time.monotonic()
            logger.error("the engine has died: %s: %s", self._death, where_raised(error))
            self._loop.call_soon_threadsafe(self.alarm)

    def _step(self) -> None:
        self._step_began = began = time.monotonic()
        self._engine.step()
        self._step_began, now = None, time.monotonic()
        changed, ended = [], []
        for group in self._groups:
            gains = [self._metrics.observe(line, began, now) for line in group.unfinished]
            if done := [line for line in group.unfinished if line.request.finish_reason]:
                group.unfinished = [line for line in group.unfinished if line not in done]
                ended += done
            if done or (group.streams and any(gains)):
                changed.append(group)
        if ended:
            self._engine.cancel([])  # Retires any whose client left after the step's own sweep.
            self._groups = [group for group in self._groups if group.unfinished]
        for line in ended:
            self._metrics.observe_end(line, now)
        scheduler = self._engine.scheduler
        self._waiting = sum(len(t.unfinished) for t in self._groups) - len(scheduler.running)
        self._metrics.observe_engine(scheduler)
        if changed and not self._stopping:
            self._loop.call_soon_threadsafe(_notify, changed)


def _notify(groups: list[RequestGroup]) -> None:
    for group in groups:
        group.changed.set()
