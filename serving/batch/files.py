"""A batch's file of requests, and its file of results."""

import contextlib
import fcntl
import hashlib
import io
import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from flashjax.errors import FlashjaxError, explaining


class Lines:
    """The input's non-blank lines as UTF-8 bytes. Any thread may read any line by its index."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._lock = path, threading.Lock()
        # `_stripped` drops a UTF-8 BOM. Invalid bytes survive, so that only their line fails.
        encoding = json.detect_encoding(file.read(4)).removesuffix("-sig")
        self._text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        self._starts, start = [], self._text.seek(0)
        for line in iter(self._text.readline, ""):
            if _stripped(line):
                self._starts.append(start)
            start = self._text.tell()
        if not self._starts:
            raise FlashjaxError(f"{path} has no requests; put one on each line")
        if self[0] in (b"[", b"{") or (len(self) == 1 and self[0].startswith(b"[")):
            raise FlashjaxError(f"{path} is one JSON document; put each request on its own line")

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> bytes:
        with self._lock:
            self._text.seek(self._starts[index])
            return _stripped(self._text.readline()).encode(errors="surrogateescape")

    def record_id(self, index: int) -> str:
        """Ties a result to its request, so that a rerun can tell whose results it has found."""
        return f"batch_req_{index + 1}_{hashlib.sha256(self[index]).hexdigest()[:16]}"


@contextlib.contextmanager
def open_lines(path: Path) -> Iterator[Lines]:
    with contextlib.ExitStack() as stack:
        with explaining(f"cannot read {path}", "check it", OSError, UnicodeError):
            file = stack.enter_context(path.open("rb"))
            lines = Lines(path, file if file.seekable() else io.BytesIO(file.read()))
        yield lines


def _stripped(line: str) -> str:
    """Concatenated files may have a BOM on any line, and DOS ends a file with Ctrl-Z."""
    return line.lstrip(" \t\v\f").removeprefix("\ufeff").strip(" \t\x1a\n")


class Results:
    """The output file, with a record for each input line, in order. It resumes a cut-off run."""

    def __init__(self, file: BinaryIO, path: Path, lines: Lines) -> None:
        self._file, self._lines = file, lines
        self.count = end = 0
        file.seek(0)
        for record in file:
            start = self._start_of_record() if self.count < len(lines) else None
            if start is None or record[: len(start)] != start[: len(record)]:
                raise FlashjaxError(
                    f"line {self.count + 1} of {path} is not the result of request "
                    f"{self.count + 1} of {lines.path}; name a new file for the results"
                )
            if record.endswith(b"\n"):
                self.count, end = self.count + 1, end + len(record)
        file.truncate(end)  # A kill may have cut the last record off.

    def write(self, record: dict[str, Any]) -> None:
        record = {"id": self._lines.record_id(self.count), **record}
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()
        self.count += 1

    def _start_of_record(self) -> bytes:
        return json.dumps({"id": self._lines.record_id(self.count)})[:-1].encode()


@contextlib.contextmanager
def open_results(path: Path, lines: Lines) -> Iterator[Results]:
    failure, fix = f"cannot write {path}", "fix that, and run again to resume"
    with explaining(failure, fix, OSError), path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FlashjaxError(f"another run is writing {path}; wait for it to end") from None
        yield Results(file, path, lines)
        os.fsync(file.fileno())
