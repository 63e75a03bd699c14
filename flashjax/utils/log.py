"""Logging and progress bars. All of it goes to standard error."""

import contextlib
import dataclasses
import logging
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator

from rich.console import Console

from flashjax.utils.terminal import printable

type Advance = Callable[[int], None]
"""Adds to the work that is done."""

LOG_SECONDS = 10.0
_MOST_NOTICES = 1000  # Clients choose the names in them, and must not fill the log or the memory.
_noticed: set[str] = set()


class _UntilLoggingIsConfigured(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not (logger.propagate and logging.getLogger().handlers):
            print(f"flashjax: {record.getMessage()}", file=sys.stderr)


def _escape(record: logging.LogRecord) -> bool:
    """A filter, so that it covers a user's handlers too. An error may hold a traceback's lines."""
    message = record.getMessage()
    if (escaped := printable(message, "\n" if record.levelno >= logging.ERROR else "")) != message:
        record.msg, record.args = escaped, ()
    return True


logger = logging.getLogger("flashjax")
logger.addFilter(_escape)
logger.addHandler(_UntilLoggingIsConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def warn_once(message: str, *names: object) -> None:
    """Warn of each kind of thing once. Each `%s` is a client's word, which is cut and escaped."""
    line = message % tuple(ascii(str(name)[:60]) for name in names)
    if line not in _noticed and len(_noticed) < _MOST_NOTICES:
        _noticed.add(line)
        logger.warning("%s", line)


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


@dataclasses.dataclass(eq=False)
class Stage:
    """Long work that is under way, for a health check to report."""

    label: str
    total: int | None = None
    in_bytes: bool = False
    done: int = 0

    def __str__(self) -> str:
        text = size_text if self.in_bytes else str
        count = f": {text(self.done)} of {text(self.total)}" if self.total else ""
        return self.label.lower() + count


_stages: list[Stage] = []


def current_stage() -> Stage | None:
    """Of those under way in any thread, the one that began last."""
    return next(iter(_stages[-1:]), None)


@contextlib.contextmanager
def stage(label: str, total: int | None = None, in_bytes: bool = False) -> Iterator[Stage]:
    _stages.append(own := Stage(label, total, in_bytes))
    try:
        yield own
    finally:
        _stages.remove(own)


@contextlib.contextmanager
def progress(label: str, total: int | None, in_bytes: bool = False) -> Iterator[Advance]:
    """Show a bar in a terminal or a notebook, and log lines elsewhere. One item shows nothing.

    Yields the function that advances it, which any thread may call. `total` is None if unknown.
    """
    if total is not None and total <= 1:
        yield lambda _: None
        return
    console, lock = Console(stderr=True), threading.Lock()
    display = _bar if console.is_jupyter or console.is_terminal else _log_lines
    with stage(label, total, in_bytes) as own, display(label, total, in_bytes) as advance:

        def advance_locked(amount: int) -> None:
            with lock:
                own.done += amount
                advance(amount)

        yield advance_locked


@contextlib.contextmanager
def _bar(label: str, total: int | None, in_bytes: bool) -> Iterator[Advance]:
    with warnings.catch_warnings(action="ignore"):  # It warns in a notebook with no ipywidgets.
        from tqdm.auto import tqdm

    def clear_bar(_: logging.LogRecord) -> bool:  # Or the log line would be appended to it.
        bar.clear()
        return True

    units = {"unit": "B", "unit_scale": True} if in_bytes else {}
    with tqdm(desc=label, total=total, leave=False, miniters=1, **units) as bar:
        logger.addFilter(clear_bar)
        try:
            yield bar.update
        finally:
            logger.removeFilter(clear_bar)


@contextlib.contextmanager
def _log_lines(label: str, total: int | None, in_bytes: bool) -> Iterator[Advance]:
    """Log from a separate thread, since a single item may take minutes."""
    text = size_text if in_bytes else str
    done, start, ended = 0, time.monotonic(), threading.Event()

    def advance(amount: int) -> None:
        nonlocal done
        done += amount

    def log() -> None:
        while not ended.wait(LOG_SECONDS):
            seconds = time.monotonic() - start
            of_total = f" of {text(total)}" if total else ""
            line = f"{label.lower()}: {text(done)}{of_total} after {_time_text(seconds)}"
            if done and in_bytes:
                line += f", {size_text(done / seconds)}/s"
            if total and 0 < done < total:
                line += f", about {_time_text(seconds * (total - done) / done)} left"
            logger.info(line)

    threading.Thread(target=log, name="progress", daemon=True).start()
    try:
        yield advance
    finally:
        ended.set()
    if (seconds := time.monotonic() - start) > LOG_SECONDS:
        logger.info("%s: done after %s", label.lower(), _time_text(seconds))


def _time_text(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
