"""A cap on the host memory that KV transfers in flight may take."""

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
        """Call `make` for buffers of about `size` bytes, which count until they are collected.

        The transport does not report when a buffer has been pulled, so there is no other signal.
        """
        with self._lock:
            if self.held + size > self.capacity:
                raise KVTransferError("failed", "there is no memory for another KV transfer")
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
