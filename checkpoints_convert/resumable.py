"""A folder that is written over one run or several, and cannot be opened until it is complete."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from flashjax.checkpoint.source import INCOMPLETE
from flashjax.checkpoint.writer import require_empty
from flashjax.errors import FlashjaxError, first_line
from flashjax.utils.log import size_text


@contextlib.contextmanager
def destination(folder: Path, job: str, size: int) -> Iterator[None]:
    """Lock a folder for `job`, which names the source and the format. Only it may resume there."""
    marker = folder / INCOMPLETE
    if not marker.exists():
        require_empty(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with marker.open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.seek(0)
            if (earlier := file.read()) not in ("", job):
                raise FlashjaxError(
                    f"{folder} holds part of another conversion, or the source has changed; "
                    "delete it, or name a new folder"
                )
            file.write("" if earlier else job)
            file.flush()
            os.fsync(file.fileno())
            needed = size - sum(p.stat().st_size for p in folder.rglob("*") if p.is_file())
            if needed > (free := shutil.disk_usage(folder).free):
                raise OSError(f"it takes {size_text(needed)} more, and {size_text(free)} is free")
            yield
            marker.unlink()
    except BlockingIOError:
        raise FlashjaxError(f"another conversion is writing {folder}; wait for it") from None
    except OSError as error:
        raise FlashjaxError(
            f"cannot write to {folder} ({first_line(error)[:200]}); fix that, and run the same "
            "command to resume"
        ) from error


def write_whole(path: Path, pieces: Iterable[Any]) -> None:
    """Write a file atomically: it appears only once all of it is on the disk."""
    partial = path.with_name(f"{path.name}.partial")
    path.parent.mkdir(exist_ok=True)
    with partial.open("wb") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
    partial.rename(path)
