"""Notices and progress bars. All of it goes to standard error."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

from rich import progress as bars
from rich.console import Console

from flashjax.utils.notebook import html_bar

LOG_SECONDS = 10.0


class _UntilLoggingIsConfigured(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not (logger.propagate and logging.getLogger().handlers):
            print(f"flashjax: {record.getMessage()}", file=sys.stderr)


logger = logging.getLogger("flashjax")
logger.addHandler(_UntilLoggingIsConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


@contextlib.contextmanager
def progress(label: str, total: int, in_bytes: bool = False) -> Iterator[Callable[[int], None]]:
    """If there are several things to do: a bar for a terminal or a notebook, or else log lines.

    Yields the function that advances it, which any thread may call.
    """
    console, lock = Console(stderr=True), threading.Lock()
    text: Callable[[int], str] = size_text if in_bytes else str
    with contextlib.ExitStack() as stack:
        if total <= 1:
            yield lambda _: None
            return
        if console.is_jupyter:
            advance = html_bar(label, total, text)
        elif console.is_terminal:
            advance = stack.enter_context(_terminal_bar(label, total, in_bytes, console))
        else:
            advance = stack.enter_context(_log_lines(label, total, text))

        def advance_in_turn(amount: int) -> None:
            with lock:
                advance(amount)

        yield advance_in_turn


@contextlib.contextmanager
def _terminal_bar(
    label: str, total: int, in_bytes: bool, console: Console
) -> Iterator[Callable[[int], None]]:
    sizes = [bars.DownloadColumn(), bars.TransferSpeedColumn()]
    with bars.Progress(
        bars.TextColumn(label),
        bars.BarColumn(),
        *(sizes if in_bytes else [bars.MofNCompleteColumn()]),
        bars.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)


@contextlib.contextmanager
def _log_lines(
    label: str, total: int, text: Callable[[int], str]
) -> Iterator[Callable[[int], None]]:
    """From a thread of its own, as one of the things to do may take minutes."""
    done, start, ended = 0, time.monotonic(), threading.Event()

    def advance(amount: int) -> None:
        nonlocal done
        done += amount

    def log() -> None:
        while not ended.wait(LOG_SECONDS):
            seconds = time.monotonic() - start
            line = f"{label.lower()}: {text(done)} of {text(total)} after {_time_text(seconds)}"
            if done and text is size_text:
                line += f", {size_text(done / seconds)}/s"
            if 0 < done < total:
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
