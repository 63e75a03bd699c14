"""Reading a checkpoint's files in place.

All the files are mapped end to end as one array. So every layer has operands of one shape and
shares one compile, and JAX keeps the mapping alive for as long as a step may read it.
"""

import contextlib
import ctypes
import functools
import itertools
import math
import mmap
import os
import sys
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Int32, UInt64

from flashjax.checkpoint.safetensors_format import Tensor, corrupt_file_error

_ROW = 2**21  # A huge page: a file that starts on one can be mapped by them.
_MAP_FIXED = 0x10
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25


class MappedFiles:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        sizes = {path: path.stat().st_size for path in sorted({tensor.path for tensor in tensors})}
        rows_per_file = (math.ceil(size / _ROW) for size in sizes.values())
        *starts, rows = itertools.accumulate(rows_per_file, initial=0)
        self._first_row = dict(zip(sizes, starts, strict=True))
        # Read-only memory is not counted as committed, so this only reserves addresses.
        room = mmap.mmap(-1, (rows + 1) * _ROW, mmap.MAP_PRIVATE, mmap.PROT_READ)
        room_bytes = np.frombuffer(room, np.uint8)
        self._room, self._skipped = room, -room_bytes.ctypes.data % _ROW
        whole = room_bytes[self._skipped :][: rows * _ROW].reshape(rows, _ROW)
        for path, size in sizes.items():
            try:
                with path.open("rb") as file:
                    _map_at(whole[self._first_row[path]].ctypes.data, size, file.fileno())
            except OSError as error:
                raise corrupt_file_error(path, f"cannot be mapped into memory ({error})") from error
        self._bytes = whole.reshape(-1)

    @functools.cached_property
    def array(self) -> jax.Array:
        """Only for a CPU device. A GPU would be sent a copy."""
        return jax.device_put(self._bytes.reshape(-1, _ROW), may_alias=True)

    def addresses(self, tensors: Sequence[Tensor]) -> UInt64[np.ndarray, " tensors"]:
        """They hold for as long as this object does."""
        first = self._bytes.ctypes.data
        return np.array([first + self._start(tensor) for tensor in tensors], np.uint64)

    def places(self, tensors: Sequence[Tensor]) -> Int32[np.ndarray, "tensors 2"]:
        """The row and column of `array` at which each tensor starts."""
        return np.array([divmod(self._start(tensor), _ROW) for tensor in tensors], np.int32)

    def touch(self, tensor: Tensor) -> None:
        """Fault the tensor's pages in now, and not during a request."""
        self._advise(tensor, _MADV_HUGEPAGE)
        self._bytes[self._start(tensor) :][: tensor.spec.size : mmap.PAGESIZE].max()
        self._advise(tensor, _MADV_COLLAPSE)

    def _advise(self, tensor: Tensor, advice: int) -> None:
        """Ask Linux for huge pages, which spare TLB misses. Not every file system has them."""
        start = self._start(tensor) // _ROW * _ROW
        size = math.ceil((self._start(tensor) + tensor.spec.size) / _ROW) * _ROW - start
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._room.madvise(advice, self._skipped + start, size)

    def _start(self, tensor: Tensor) -> int:
        return self._first_row[tensor.path] * _ROW + tensor.start


def _map_at(address: int, size: int, descriptor: int) -> None:
    """Python's own mmap cannot choose the address. Closing the reservation unmaps this too."""
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    if call(address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
