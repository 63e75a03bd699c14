"""Where a server's log goes, as text or as JSON."""

import contextlib
import datetime
import json
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator

from flashjax.errors import FlashjaxError
from flashjax.utils.log import logger

_MOST_WAITING_LINES = 20_000
_FLUSH_SECONDS = 2
_STDERR = 2


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        fields = getattr(record, "fields", {})
        line = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": "request" if fields else super().format(record),
        }
        return json.dumps(line | fields)


class _BackgroundHandler(logging.Handler):
    """Writes on its own thread, so that a pipe that nobody reads stalls no reply."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[bytes | threading.Event | None] = queue.Queue()
        self._num_dropped = 0
        self._has_stopped = False
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= _MOST_WAITING_LINES:
            self._num_dropped += 1
            return
        if dropped := self._num_dropped:
            self._num_dropped, text = 0, f"{dropped} lines were dropped, as the log was not read"
            self.emit(logger.makeRecord(logger.name, logging.WARNING, "", 0, text, (), None))
        try:
            self._lines.put(f"{self.format(record)}\n".encode(errors="backslashreplace"))
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        if not self._has_stopped:
            self._lines.put(written := threading.Event())
            written.wait(_FLUSH_SECONDS)

    def stop(self) -> None:
        self.flush()
        self._has_stopped = True
        self._lines.put(None)

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            if isinstance(line, threading.Event):
                line.set()
                continue
            with contextlib.suppress(OSError):
                while line:  # Not through sys.stderr, whose lock would then hold up an exit.
                    line = line[os.write(_STDERR, line) :]


@contextlib.contextmanager
def server_log(format: str, level: str) -> Iterator[None]:
    """With JSON, other libraries' lines and the error that ends the server are JSON too."""
    is_json, background = format == "json", _BackgroundHandler()
    # In a terminal, a line must be written while the progress bar is cleared.
    handler = logging.StreamHandler() if sys.stderr.isatty() else background
    handler.setFormatter(
        _JsonFormatter() if is_json else logging.Formatter("%(name)s: %(message)s")
    )
    loggers = [logger, logging.getLogger("uvicorn"), *[logging.getLogger()] * is_json]
    before = [(each.handlers, each.propagate, each.level) for each in loggers]
    for each in loggers:
        each.handlers, each.propagate = [handler], False
    logger.setLevel(level.upper())
    logging.captureWarnings(is_json)
    try:
        yield
    except Exception as error:
        if not is_json:
            raise
        is_ours = isinstance(error, FlashjaxError)
        logger.critical("error: %s", error, exc_info=not is_ours)
        sys.exit(2 if is_ours else 1)
    finally:
        background.stop()
        logging.captureWarnings(False)
        for each, (handlers, propagates, old_level) in zip(loggers, before, strict=True):
            each.handlers, each.propagate = handlers, propagates
            each.setLevel(old_level)
