"""The side file of finished records that wait for an earlier line.

Its first line has the format, a hash of the results' first record (or `-` while there is none) and
the model's tag. The records follow in the order in which they finished.
"""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from flashjax.errors import FlashjaxError
from flashjax.utils.log import logger

FORMAT = 1
_MAGIC = "flashjax-pending"
_HEADER = re.compile(rf"{_MAGIC} (\d+) (\S*) ?(.*)\n")
_SPARE_BYTES = 2**22


class PendingFile:
    """Only the run that holds the lock on the results may use it."""

    def __init__(self, results: Path) -> None:
        real = os.path.realpath(results)  # So that any path to the results finds it.
        self.path, self.partial = Path(f"{real}.pending"), Path(f"{real}.pending.partial")
        self._file: BinaryIO | None = None
        self._results, self._most_bytes = results, 0

    @property
    def is_bloated(self) -> bool:
        """Most of it has gone to the results by now."""
        return self._file is not None and self._file.tell() > self._most_bytes

    def read(self, first_result: bytes) -> tuple[str, list[bytes]]:
        """The model's tag and the whole records. There are none if they are for other results."""
        if not os.path.exists(self.path):
            return "", []
        with self.path.open("rb") as file:
            if not (line := file.readline(200).decode(errors="replace")):
                return "", []
            if not (header := _HEADER.fullmatch(line)):
                raise FlashjaxError(
                    f"{self.path} is not a batch's file of pending results; move it away"
                )
            if int(header[1]) != FORMAT:
                raise FlashjaxError(
                    f"{self.path} is in format {header[1]}, and this flashjax reads {FORMAT}; "
                    "upgrade it, or delete the file"
                )
            if header[2] not in ("-", _hash(first_result)):
                return "", []
            return header[3], [record for record in file if record.endswith(b"\n")]

    def rewrite(self, first_result: bytes, tag: str, records: Iterable[bytes]) -> None:
        """Replace the file in one step, so that a kill leaves the old one or the new."""
        self.close()
        try:
            file = self.partial.open("wb")
        except OSError as error:  # The results may be the only file here that can be written.
            logger.warning(
                f"cannot write {self.path} ({error.strerror}), so an interruption will lose the "
                "results that wait for an earlier line"
            )
            return
        self._file = file
        with contextlib.suppress(OSError):  # It is as private as the results, where modes exist.
            shutil.copymode(self._results, self.partial)
        file.write(f"{_MAGIC} {FORMAT} {_hash(first_result)} {tag}\n".encode())
        self.append(records)
        os.fsync(file.fileno())
        self.partial.replace(self.path)
        self._most_bytes = 2 * file.tell() + _SPARE_BYTES

    def append(self, records: Iterable[bytes]) -> None:
        if self._file:
            self._file.writelines(records)
            self._file.flush()

    def remove(self) -> None:
        self.close()
        for path in filter(os.path.exists, (self.path, self.partial)):
            path.unlink()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()


def _hash(first_result: bytes) -> str:
    return hashlib.sha256(first_result).hexdigest()[:16] if first_result else "-"
