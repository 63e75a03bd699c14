"""A cap on the host memory that state takes on its way between workers."""

import threading
import weakref
from collections.abc import Callable, Sequence

from flashjax.cache.serialization import Bytes
from serving.kv_transfer.handles import KVTransferError


class Budget:
    def __init__(self, capacity: float) -> None:
        self.capacity, self.held = capacity, 0
        self._lock = threading.RLock()  # A collection may free a buffer while this is held.

    def spend(self, size: int, make: Callable[[], Sequence[Bytes]]) -> Sequence[Bytes]:
        """Buffers of about this size in all, which count for as long as they live.

        Nobody says when state has been claimed, so there is no other way to know.
        """
        with self._lock:
            if self.held + size > self.capacity:
                raise KVTransferError("failed", "there is no memory for more state on its way")
            self._count(size)
        try:
            buffers = make()
            for buffer in buffers:
                weakref.finalize(buffer, self._count, -len(buffer))
            size -= sum(map(len, buffers))
            return buffers
        finally:
            self._count(-size)

    def _count(self, size: int) -> None:
        with self._lock:
            self.held += size
