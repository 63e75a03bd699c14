"""The C++ experts outside XLA, on the host of a device that does not hold them.

They have threads of their own, since XLA's neither stay on a NUMA node nor exist for a GPU.
"""

import ctypes
import os
import weakref
from collections.abc import Mapping, Sequence
from ctypes import POINTER, byref, c_char, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float32, Int32, UInt64

from pallas_kernels.aligned import aligned
from pallas_kernels.backend import Backend
from pallas_kernels.cpp.library import function, instruction_sets
from pallas_kernels.formats import BLOCK, CODES_PER_WORD, QuantizedArray
from pallas_kernels.moe.types import ExpertWeights

_CPUS = Path("/sys/devices/system/cpu")
_ERRORS = {1: (ValueError, "an expert id is out of range"), 2: (MemoryError, "in the C++ experts")}


class HostLayer(NamedTuple):
    """Where one layer's experts are in this process's memory."""

    addresses: UInt64[np.ndarray, "experts 6"]  # The data and the scales of gate, up and down.
    top_k: int
    hidden: int
    width: int
    limit: float


class _Layer(ctypes.Structure):
    _fields_ = (
        ("parts", c_void_p),
        *((name, c_int64) for name in ("count", "top_k", "hidden", "width")),
        ("limit", ctypes.c_float),
        *((name, ctypes.c_bool) for name in ("rounds", "on_disk")),
    )


def usable_cpus() -> list[tuple[int, int]]:
    """Each CPU that this process may use and its NUMA node, with a node's CPUs together."""
    has_mask = hasattr(os, "sched_getaffinity")
    cpus = os.sched_getaffinity(0) if has_mask else range(os.cpu_count() or 1)

    def node_of(cpu: int) -> int:
        links = _CPUS.glob(f"cpu{cpu}/node[0-9]*")
        return next((int(link.name.removeprefix("node")) for link in links), 0)

    return [(cpu, node) for node, cpu in sorted((node_of(cpu), cpu) for cpu in cpus)]


class HostExperts:
    """Every layer's routed experts. Any thread may call it, and calls take turns."""

    def __init__(
        self,
        layers: Mapping[int, HostLayer],
        memory: object,
        backend: Backend,
        on_disk: bool,
        most_threads: int | None = None,
    ) -> None:
        """It keeps `memory`, which owns the addresses. `on_disk` prefetches before each use."""
        self.layers, self._memory = layers, memory
        self._structures = {
            layer: _Layer(
                *(own.addresses.ctypes.data, len(own.addresses), *own[1:]),
                *(backend.rounds(own.hidden * own.width), on_disk),
            )
            for layer, own in layers.items()
        }
        types = c_int, c_void_p, POINTER(_Layer), c_void_p, c_int64, c_void_p
        self._functions = {name: function(name, *types) for name in ("host_experts", "host_gather")}
        cpus = np.array(usable_cpus(), np.int32)
        if most_threads and most_threads < len(cpus):  # Evenly, so that the nodes share them.
            cpus = cpus[np.arange(most_threads) * len(cpus) // most_threads]
        self.num_threads, self.num_nodes = len(cpus), len(set(cpus[:, 1]))
        start = function("host_start", c_void_p, c_int, c_void_p, c_int)
        self._host = start(instruction_sets().index(backend.target), cpus.ctypes.data, len(cpus))
        if not self._host:
            raise RuntimeError(f"cannot start {len(cpus)} threads for the experts")
        # At exit, another thread may still be in a call.
        weakref.finalize(self, function("host_stop", None, c_void_p), self._host).atexit = False

    def run(
        self, layer: int, rows: Int32[np.ndarray, "tokens hidden+2*top_k"]
    ) -> Float32[np.ndarray, "tokens hidden"]:
        """A row has the bits of a float32 input, its experts' ids and their float32 weights.

        An id below zero is skipped.
        """
        own = self.layers[layer]
        if rows.shape[1:] != (own.hidden + 2 * own.top_k,) or rows.itemsize != 4:
            raise ValueError(f"{rows.dtype} rows of shape {rows.shape} are not this layer's")
        out = np.empty((len(rows), own.hidden), np.float32)
        self._call("host_experts", layer, rows, out)
        return out

    def gather(self, layer: int, ids: Sequence[int], slots: int) -> ExpertWeights:
        """New stacks of `slots` experts, that start with these. The other slots hold anything."""
        if len(ids) > slots:
            raise ValueError(f"{len(ids)} experts do not fit in {slots} slots")
        _, _, hidden, width, _ = self.layers[layer]
        matrices: Any = [
            (
                aligned(np.empty, (slots, rows, inner // CODES_PER_WORD), np.uint32),
                aligned(np.empty, (slots, rows, inner // BLOCK), np.uint8),
            )
            for rows, inner in ((width, hidden), (width, hidden), (hidden, width))
        ]
        targets = np.array([part.ctypes.data for parts in matrices for part in parts], np.uint64)
        self._call("host_gather", layer, np.array(ids, np.int32), targets)
        return ExpertWeights(*(QuantizedArray(*parts) for parts in matrices))

    def place(self, layer: int) -> int:
        """Read a layer onto the NUMA nodes that use it. Returns the bytes that are on others."""
        misplaced = c_int64()
        place = function("host_place", c_int, c_void_p, POINTER(_Layer), POINTER(c_int64))
        _check(place(self._host, self._structures[layer], misplaced))
        return misplaced.value

    def _call(self, name: str, layer: int, items: np.ndarray, out: np.ndarray) -> None:
        call, own = self._functions[name], self._structures[layer]
        # NumPy's own pointers take longer to make than a decoding step's rows do to copy.
        _check(call(self._host, own, items.tobytes(), len(items), byref(c_char.from_buffer(out))))


def _check(status: int) -> None:
    if status:
        kind, message = _ERRORS[status]
        raise kind(message)
