"""A batch's file of requests, and its file of results."""

import codecs
import contextlib
import fcntl
import hashlib
import json
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from flashjax.errors import FlashjaxError, first_line

_FILLED_LINE = re.compile(rb"[^\s][^\r\n]*")


class Lines:
    """The lines that are not blank, for reading at random."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                mappable = path.is_file() and path.stat().st_size
                data: Any = (
                    mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                    if mappable
                    else file.read()
                )
            if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # As PowerShell saves it.
                data = data[:].decode("utf-16").encode()
        except (OSError, UnicodeError) as error:
            raise FlashjaxError(f"cannot read {path} ({first_line(error)}); check it") from None
        self._data = data
        self._spans = [line.span() for line in _FILLED_LINE.finditer(data) if _bare(line[0])]
        if not self._spans:
            raise FlashjaxError(f"{path} has no requests; put one on each line")
        if self[0] in (b"[", b"{") or (len(self) == 1 and self[0].startswith(b"[")):
            raise FlashjaxError(
                f"{path} is one JSON document; put each request on a line of its own"
            )

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> bytes:
        return _bare(self._data[slice(*self._spans[index])])

    def record_id(self, index: int) -> str:
        """Ties a result to its request, so that a rerun can tell whose results it has found."""
        return f"batch_req_{index + 1}_{hashlib.sha256(self[index]).hexdigest()[:16]}"


def _bare(line: bytes) -> bytes:
    """Files that were joined may have a BOM on any line, and DOS ends one with Ctrl-Z."""
    return line.removeprefix(codecs.BOM_UTF8).strip(b" \t\x1a")


class Results:
    """A record for each line, in order."""

    def __init__(self, file: BinaryIO, path: Path, lines: Lines) -> None:
        self._file, self._path, self._connections_ = file, path, lines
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
        record = {"id": self._connections_.record_id(self.count), **record}
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()
        self.count += 1

    def _start_of_record(self) -> bytes:
        return json.dumps({"id": self._connections_.record_id(self.count)})[:-1].encode()


@contextlib.contextmanager
def open_results(path: Path, lines: Lines) -> Iterator[Results]:
    try:
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield Results(file, path, lines)
            os.fsync(file.fileno())
    except BlockingIOError:
        raise FlashjaxError(f"another run is writing {path}; wait for it to end") from None
    except OSError as error:
        raise FlashjaxError(
            f"cannot write {path} ({first_line(error)}); mend that, and run again to go on"
        ) from None
