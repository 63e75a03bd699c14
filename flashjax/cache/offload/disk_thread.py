"""A thread for work on a disk that may hang."""

import atexit
import concurrent.futures
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from flashjax.utils.log import logger


class DiskThread:
    """Runs jobs in order, until it is stopped or its owner is gone.

    The process waits for them at exit, but unlike an executor's, not for one that is stuck.
    """

    def __init__(self, name: str, owner: object, timeout: float) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = SimpleQueue()
        self._timeout, self._last_progress, self._is_stopped = timeout, time.monotonic(), False
        threading.Thread(target=self._run, name=name, daemon=True).start()
        weakref.finalize(owner, self.stop).atexit = False
        atexit.register(self.wait)

    def submit(self, job: Callable[[], None]) -> Future[None]:
        self._jobs.put((job, result := Future[None]()))
        return result

    def show_progress(self) -> None:
        """A long job calls this, so that it is not taken for one that is stuck."""
        self._last_progress = time.monotonic()

    def wait(self) -> None:
        """Wait for the jobs submitted so far, unless the disk stops making progress."""
        if self._is_stopped:
            return
        start, last = time.monotonic(), self.submit(lambda: None)
        while (left := max(start, self._last_progress) + self._timeout - time.monotonic()) > 0:
            if concurrent.futures.wait([last], left).done:
                return
        logger.warning("the disk of kv_offloading_dir hangs, so the latest KV cache may be lost")

    def stop(self) -> None:
        self._is_stopped = True
        atexit.unregister(self.wait)
        self._jobs.put(None)

    def _run(self) -> None:
        for job, result in iter(self._jobs.get, None):
            try:
                job()
            except Exception as error:
                result.set_exception(error)
            else:
                result.set_result(None)
            del job, result  # They would keep the owner alive.
