"""The tiers of KV cache offloading: host memory and disk. Each evicts the least recently used.

Any thread may ask whether a name is there.
"""

import contextlib
import math
import os
import re
import tempfile
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from flashjax.cache.serialization import HostKV, Unreadable, content_tag, decode, encode
from flashjax.errors import explaining, first_line
from flashjax.utils.log import logger, size_text

# Nothing else in the folder is counted or removed.
_OURS = re.compile(r"[0-9a-f]{16}/[0-9a-f]{2}/[0-9a-f]{64}\.(page|window\d+)(?P<partial>\.\w+)?")
_FINGERPRINTS = "[0-9a-f]" * 16
_QUIET_SECONDS = 600  # Between warnings.


class LRUCache[T]:
    """A thread-safe LRU cache, with a cap on the sum of its entries' sizes."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size = capacity, 0
        self._entries: OrderedDict[str, tuple[int, T]] = OrderedDict()
        self._lock = threading.RLock()

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def get(self, name: str) -> T | None:
        return self._entries.get(name, (0, None))[1]

    def touch(self, name: str) -> bool:
        with self._lock:
            if found := name in self._entries:
                self._entries.move_to_end(name)
            return found

    def make_room(self, size: int) -> list[str]:
        """Evict until `size` more fits, and return the evicted names."""
        dropped = []
        with self._lock:
            while self._entries and self.size + size > self.capacity:
                dropped.append(next(iter(self._entries)))
                self.remove(dropped[-1])
        return dropped

    def add(self, name: str, size: int, value: T) -> list[str]:
        """Returns the evicted names, or this entry's own name if it can never fit."""
        if size > self.capacity:
            return [name]
        with self._lock:
            self.remove(name)
            dropped = self.make_room(size)
            self._entries[name], self.size = (size, value), self.size + size
        return dropped

    def remove(self, name: str) -> None:
        with self._lock:
            self.size -= self._entries.pop(name, (0, None))[0]


class DiskStore:
    """Owns the offload folder, with a file for each page and each window.

    `Offload` reads and writes it on its disk threads. The cap covers other checkpoints' files too.
    """

    def __init__(self, path: Path, fingerprint: bytes, capacity: int) -> None:
        self._path, self._fingerprint, self._prefix = path, fingerprint, fingerprint[:8].hex()
        self.files: LRUCache[None] = LRUCache(capacity)
        self._warned = -math.inf
        for _, place, size in sorted(self._scan()):
            self._delete(self.files.add(place, size, None))
        logger.info("%s holds %s of KV cache", path, size_text(self.files.size))

    def __contains__(self, name: str) -> bool:
        return self._place(name) in self.files

    def read(self, name: str) -> HostKV | None:
        """Returns None for a missing or corrupt file, which is then removed from the store."""
        path = self._path / (place := self._place(name))
        try:
            return decode(np.fromfile(path, np.uint8), self._tag(name))
        except FileNotFoundError:
            pass
        except (OSError, Unreadable) as error:
            logger.warning("%s is dropped from the offloading folder: %s", path, first_line(error))
        self.files.remove(place)
        self._delete([place])
        return None

    def spare(self, name: str) -> None:
        """Keep the next writes from evicting this file. It does no disk I/O."""
        self.files.touch(self._place(name))

    def touch(self, name: str) -> bool:
        if found := self.files.touch(place := self._place(name)):
            with contextlib.suppress(OSError):  # The order of use is kept over a restart.
                os.utime(self._path / place)
        return found

    def write(self, name: str, kv: HostKV) -> None:
        data, place = encode(kv, self._tag(name)), self._place(name)
        if len(data) > self.files.capacity:
            return
        self._delete(self.files.make_room(len(data)))
        try:
            _write_atomically(self._path / place, data.data)
        except OSError as error:
            if time.monotonic() - self._warned > _QUIET_SECONDS:
                cause = first_line(error)
                logger.warning("the KV cache cannot be written to %s (%s)", self._path, cause)
                self._warned = time.monotonic()
        else:
            self.files.add(place, len(data), None)

    def _scan(self) -> Iterator[tuple[int, str, int]]:
        """Each file's modification time, relative path and size. Partial files are removed."""
        for folder in self._path.glob(f"{_FINGERPRINTS}/*/"):
            prefix = f"{folder.parent.name}/{folder.name}/"
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    if match := _OURS.fullmatch(place := prefix + entry.name):
                        if match["partial"]:
                            self._delete([place])
                        else:
                            yield (stat := entry.stat()).st_mtime_ns, place, stat.st_size

    def _place(self, name: str) -> str:
        return f"{self._prefix}/{name[:2]}/{name}"

    def _tag(self, name: str) -> bytes:
        return content_tag(self._fingerprint, name.encode())

    def _delete(self, places: list[str]) -> None:
        for place in places:
            with contextlib.suppress(OSError):
                (self._path / place).unlink()


def writable_folder(name: str | os.PathLike[str]) -> Path:
    """The folder's absolute path. It is created if it does not exist."""
    path = Path(name).expanduser().absolute()
    with explaining(f"kv_offloading_dir cannot be {path}", "name a folder of your own", OSError):
        path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
            raise PermissionError("permission denied")
    return path


def _write_atomically(path: Path, data: memoryview) -> None:
    """Only its owner can read the file. There is no fsync: a corrupt file is just a cache miss."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(partial, path)
    except OSError:
        os.unlink(partial)
        raise
