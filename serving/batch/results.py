"""A batch's file of results."""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from flashjax.errors import FlashjaxError, explaining
from serving.batch.lines import Lines
from serving.batch.pending import PendingFile
from serving.batch.provenance import Provenance
from serving.protocols.json_writer import json_pieces

_RECORD_ID = re.compile(r"batch_req_([1-9]\d{0,17})_[0-9a-f]{16}")
_NEW_FILE = "name a new file for the results"


class Results:
    """The output file, with a record for each input line, in order. It resumes a cut-off run.

    Records may come in any order. Nothing on disk changes before `begin`.
    """

    def __init__(self, file: BinaryIO, path: Path, lines: Lines, side: PendingFile) -> None:
        self._file, self._path, self._lines, self._side = file, path, lines, side
        self.provenance = Provenance(path)
        self.count = self._whole_bytes = 0
        self.pending: dict[int, bytes] = {}  # By the index of their line.
        self._first = b""
        self._read_results()
        self._read_pending()

    @property
    def missing(self) -> list[int]:
        return [i for i in range(self.count, len(self._lines)) if i not in self.pending]

    def begin(self, model_tag: str) -> None:
        self._tag = model_tag
        self._file.truncate(self._whole_bytes)  # A kill may have cut the last record off.
        self._write_those_due()
        if self.count < len(self._lines):
            self._rewrite_side()

    def add(self, records: Mapping[int, dict[str, Any]]) -> None:
        """When this returns, the records are in one of the two files."""
        self._require_in_place()
        for index, record in records.items():
            whole = {"id": self._lines.record_id(index), **record}
            self.pending[index] = "".join(json_pieces(whole, separators=None)).encode() + b"\n"
        was_empty = not self.count
        self._write_those_due()
        self._side.append(self.pending[index] for index in records if index in self.pending)
        if self._side.is_bloated or (was_empty and self.count):
            self._rewrite_side()

    def finish(self) -> None:
        os.fsync(self._file.fileno())
        self._side.remove()

    def _write_those_due(self) -> None:
        while record := self.pending.pop(self.count, None):
            self._file.write(record)
            self.count, self._first = self.count + 1, self._first or record
        self._file.flush()

    def _rewrite_side(self) -> None:
        os.fsync(self._file.fileno())  # The side file is about to forget these.
        self._side.rewrite(self._first, self._tag, self.pending.values())

    def _require_in_place(self) -> None:
        """Or this run would write to no file, and over the side file of the next run."""
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(self._path.stat(), os.fstat(self._file.fileno())):
                return
        raise FlashjaxError(f"{self._path} was removed or replaced during the run; run again")

    def _read_results(self) -> None:
        self._file.seek(0)
        for line in self._file:
            wanted = self._record_id(self.count, self._path)
            if not line.endswith(b"\n"):
                start, found = f'{{"id":"{wanted}"'.encode(), line[:100].replace(b" ", b"")
                if found[: len(start)] != start[: len(found)]:
                    raise self._foreign(self.count, self._path)
            elif (record := _parse(line)).get("id") == wanted:
                self.provenance.add_record(record)
                self.count, self._first = self.count + 1, self._first or line
                self._whole_bytes += len(line)
            else:
                raise self._foreign(self.count, self._path)

    def _read_pending(self) -> None:
        self._tag, lines = self._side.read(self._first)
        for line in lines:
            record = _parse(line)
            found = _RECORD_ID.fullmatch(str(record.get("id")))  # A damaged one is computed again.
            if found and (index := int(found[1]) - 1) >= self.count:
                if found[0] != self._record_id(index, self._side.path):
                    raise self._foreign(index, self._side.path)
                self.provenance.add_record(record)
                self.pending[index] = line
        if self.count or self.pending:  # Errors carry no tag of their own.
            self.provenance.add_tag(self._tag)

    def _record_id(self, index: int, path: Path) -> str:
        if index >= len(self._lines):
            raise FlashjaxError(
                f"{path} has a record {index + 1}, which is not the result of any request, as "
                f"{self._lines.path} ends at {len(self._lines)}; restore the input, or {_NEW_FILE}"
            )
        return self._lines.record_id(index)

    def _foreign(self, index: int, path: Path) -> FlashjaxError:
        return FlashjaxError(
            f"record {index + 1} of {path} is not the result of request {index + 1} of "
            f"{self._lines.path}; restore the input, or {_NEW_FILE}"
        )


@contextlib.contextmanager
def open_results(path: Path, lines: Lines) -> Iterator[Results]:
    with explaining(f"cannot write {path}", "fix that, and run again to resume", OSError):
        side = PendingFile(path)
        for own in filter(os.path.exists, (path, side.path, side.partial)):
            if own.samefile(lines.path):
                raise FlashjaxError(f"the results would overwrite the input, {own}; {_NEW_FILE}")
        if not path.exists():  # Before it is made, or a kill could leave the two as a pair.
            side.read(b"")  # Only a file of ours may be removed.
            side.remove()
        with path.open("a+b") as file, contextlib.closing(side):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FlashjaxError(f"another run is writing {path}; wait for it to end") from None
            yield Results(file, path, lines, side)


def _parse(line: bytes) -> dict[str, Any]:
    """A damaged record gives an empty one. Integers stay text, as Python refuses very long ones."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line, parse_int=str), dict):
            return record
    return {}
