"""A thread for work on a disk that may hang."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue


class DiskThread:
    """Runs jobs in turn. Unlike an executor, it lets the process exit while one is stuck."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = SimpleQueue()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def submit(self, job: Callable[[], None]) -> Future[None]:
        self._jobs.put((job, result := Future[None]()))
        return result

    def stop(self) -> None:
        """After the jobs that it has."""
        self._jobs.put(None)

    def _run(self) -> None:
        for job, result in iter(self._jobs.get, None):
            try:
                job()
            except Exception as error:
                result.set_exception(error)
            else:
                result.set_result(None)
            del job  # It may hold a whole state.
