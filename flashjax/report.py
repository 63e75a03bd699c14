"""Notices and progress bars. All of it goes to standard error."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator

from rich import progress as bars
from rich.console import Console

from flashjax.notebook import html_bar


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
    """A bar for a terminal or a notebook, if there are several things to do.

    Yields the function that advances it.
    """
    console = Console(stderr=True)
    if total > 1 and console.is_jupyter:
        yield html_bar(label, total, size_text if in_bytes else str)
        return
    if total <= 1 or not console.is_terminal:
        yield lambda _: None
        return
    with bars.Progress(
        bars.TextColumn(label),
        bars.BarColumn(),
        bars.DownloadColumn() if in_bytes else bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)
