"""The loop: schedule, run, record."""

import contextlib
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence

from flashjax.engine.request import Request
from flashjax.engine.runner import Runner
from flashjax.engine.scheduler import Scheduler


class Engine:
    """Any thread may call it. Whoever takes a step advances every request, not only their own."""

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler = scheduler
        self.runner: Runner | None = runner
        self._lock = threading.Lock()
        self._step_was_cut_short = False

    def add(self, requests: Iterable[Request]) -> None:
        with self._lock, _uninterrupted():
            for request in requests:
                self.scheduler.add(request)
                if self.runner is None:
                    request.finish("abort")

    def step(self) -> None:
        with self._lock:
            if self.runner is None:
                return
            if self._step_was_cut_short:
                # The step used up its cache and returned none, so everyone starts over.
                with _uninterrupted():
                    while self.scheduler.running:
                        self.scheduler.preempt()
                self.runner.reset()
            with _uninterrupted():
                chunks = self.scheduler.schedule()
                self._step_was_cut_short = bool(chunks)
            if not chunks:
                return
            outcomes = self.runner.run(chunks)
            with _uninterrupted():
                for chunk, outcome in zip(chunks, outcomes, strict=True):
                    chunk.request.advance(chunk.end, outcome)
                self.scheduler.retire()
                self._step_was_cut_short = False

    def cancel(self, requests: Sequence[Request]) -> None:
        """Never waits: a dropped stream may be collected during this thread's own step."""
        with _uninterrupted():
            for request in requests:
                request.finish_reason = request.finish_reason or "abort"
            if self._lock.acquire(blocking=False):  # Otherwise that step retires them.
                try:
                    self.scheduler.retire()
                finally:
                    self._lock.release()

    def close(self) -> None:
        with self._lock:
            for request in (*self.scheduler.running, *self.scheduler.waiting):
                request.finish("abort")
            self.scheduler.retire()
            self.runner = None


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C until the books balance again."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
