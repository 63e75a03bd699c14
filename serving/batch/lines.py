"""A batch's file of requests."""

import contextlib
import hashlib
import io
import json
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from flashjax.errors import FlashjaxError, explaining


class Lines:
    """The input's non-blank lines as UTF-8 bytes. Any thread may read any line by its index.

    Each is hashed when the file is opened, and one that has changed since is never returned.
    """

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._lock = path, threading.Lock()
        file.seek(0)
        # `_stripped` drops a UTF-8 BOM. Invalid bytes survive, so that only their line fails.
        encoding = json.detect_encoding(file.read(4)).removesuffix("-sig")
        self._text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        self._starts, self._hashes, start = [], [], self._text.seek(0)
        for line in iter(self._text.readline, ""):
            if stripped := _stripped(line):
                self._starts.append(start)
                self._hashes.append(_hash(stripped))
            start = self._text.tell()
        if not self._starts:
            raise FlashjaxError(f"{path} has no requests; put one on each line")
        if self[0] in (b"[", b"{") or (len(self) == 1 and self[0].startswith(b"[")):
            raise FlashjaxError(f"{path} is one JSON document; put each request on its own line")

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> bytes:
        with self._lock, self._reading(), contextlib.suppress(UnicodeError):
            self._text.seek(self._starts[index])
            if _hash(line := _stripped(self._text.readline())) == self._hashes[index]:
                return line
        raise self._changed()

    def record_id(self, index: int) -> str:
        """Ties a result to its request, so that a rerun can tell whose results it has found."""
        return f"batch_req_{index + 1}_{self._hashes[index]}"

    def require_unchanged(self) -> None:
        """Finds what reading cannot: added lines, changes to earlier ones, and a replaced file."""
        if self.path.is_file():
            with contextlib.suppress(FlashjaxError), open_lines(self.path) as now:
                if now._hashes == self._hashes:
                    return
            raise self._changed()

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return explaining(f"cannot read {self.path}", "fix that, and run again to resume", OSError)

    def _changed(self) -> FlashjaxError:
        return FlashjaxError(
            f"{self.path} changed during the run, and the results answer it as it was; "
            "restore it and run again to resume, or name a new file for the results"
        )


@contextlib.contextmanager
def open_lines(path: Path) -> Iterator[Lines]:
    with contextlib.ExitStack() as stack:
        with explaining(f"cannot read {path}", "check it", OSError, UnicodeError):
            file = stack.enter_context(path.open("rb"))
            lines = Lines(path, file if file.seekable() else io.BytesIO(file.read()))
        yield lines


def _stripped(line: str) -> bytes:
    """Concatenated files may have a BOM on any line, and DOS ends a file with Ctrl-Z."""
    text = line.lstrip(" \t\v\f").removeprefix("\ufeff").strip(" \t\x1a\n")
    return text.encode(errors="surrogateescape")


def _hash(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()[:16]
