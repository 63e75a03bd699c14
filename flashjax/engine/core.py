"""The loop: schedule, run, record."""

import contextlib
import threading
import traceback
from collections import deque
from collections.abc import Iterator, Sequence

from jax.profiler import TraceAnnotation

from flashjax.cache.offload.manager import Offload
from flashjax.engine.interrupts import uninterrupted
from flashjax.engine.request import Request
from flashjax.engine.runner.model_runner import ModelRunner
from flashjax.engine.scheduler.data_parallel import DataParallelScheduler
from flashjax.engine.scheduler.scheduler import Scheduler
from flashjax.engine.scheduler.spec_decode import DraftPlanner

_IDLE_SECONDS = 0.01


class Engine:
    """Any thread may call it. Whoever takes a step advances every request, not only their own.

    Nobody queues for the lock: it is not fair, and a thread that steps in a loop would keep it.
    """

    def __init__(
        self,
        scheduler: Scheduler | DataParallelScheduler,
        runner: ModelRunner,
        speculation: DraftPlanner,
        offload: Offload | None = None,
    ) -> None:
        self.scheduler, self.speculation, self.offload = scheduler, speculation, offload
        self.runner: ModelRunner | None = runner
        self._arrivals: deque[Request] = deque()
        self._lock = threading.Lock()
        self._released = threading.Condition()
        self._closing = self._step_was_cut_short = False

    def add(self, requests: Sequence[Request]) -> None:
        self._arrivals.extend(requests)

    def step(self) -> None:
        """Take a step, or wait for the one that another thread is taking."""
        with self._turn() as ours:
            if ours:
                try:
                    self._step()
                except BaseException as error:
                    # A notebook keeps its last traceback, which would keep the old cache.
                    traceback.clear_frames(error.__traceback__)
                    raise
                return
        with self._released:
            if self._lock.locked():
                self._released.wait()

    def cancel(self, requests: Sequence[Request]) -> None:
        """Never waits: a dropped stream may be collected during this thread's own step."""
        with uninterrupted(), self._turn() as ours:
            for request in requests:
                request.finish_reason = request.finish_reason or "abort"
            if ours:  # Otherwise the step that is running retires them.
                self._retire()

    def close(self) -> None:
        self._closing = True
        while self.runner:
            self.step()

    def _step(self) -> None:
        with uninterrupted():
            self._retire()
            if self._closing and self.runner:
                self._shut_down()
        if self.runner is None:
            return
        if self._step_was_cut_short:
            # The step used up its cache and returned none, so everyone starts over.
            with uninterrupted():
                self.scheduler.restart()
            self.runner.reset()
        with uninterrupted(), TraceAnnotation("schedule"):
            self.speculation.plan(self.scheduler.running)
            chunks = self.scheduler.schedule()
            self._step_was_cut_short = True
        outcomes = []
        if chunks:
            with self.speculation.timing(chunks):
                outcomes = self.runner.run(chunks, self.scheduler.drain())
        with uninterrupted(), TraceAnnotation("record"):
            for chunk, outcome in zip(chunks, outcomes, strict=True):
                chunk.request.advance(chunk.end, outcome)
                self.scheduler.record(chunk.request)
            self._retire()
            # This may be the last step for some time, and the host may be waiting for a copy.
            if copies := self.scheduler.drain():
                self.runner.run([], copies)
            self._step_was_cut_short = False
        if self.offload and not chunks:
            self.offload.wait(_IDLE_SECONDS)

    def _shut_down(self) -> None:
        self.scheduler.restart()  # No more will be copied, so nothing may wait for that.
        self.runner = None
        if self.offload:
            self.offload.close()

    def _retire(self) -> None:
        while self._arrivals:
            self.scheduler.add(self._arrivals.popleft())
        if self._closing:
            for request in (*self.scheduler.running, *self.scheduler.waiting):
                request.finish("abort")
        self.scheduler.retire()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[bool]:
        """Holds the lock if it is free, and says whether it was."""
        ours = False
        try:
            with uninterrupted():
                ours = self._lock.acquire(blocking=False)
            yield ours
        finally:
            if ours:
                self._lock.release()
                with self._released:
                    self._released.notify_all()
