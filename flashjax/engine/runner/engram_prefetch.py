"""The rows of Engram tables that are kept off the device.

They depend on token ids alone. So while one chunk of a prompt runs, a thread reads the next's. The
ids of decoding rows come from the device, which is the only one to know their tokens yet.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.profiler import annotate_function

from flashjax.config import ModelConfig
from flashjax.engine.runner.input_batch import Half
from flashjax.engine.runner.request_table import CachedRequestState, Segment
from flashjax.model.transformer import EngramHost
from pallas_kernels.formats import QuantizedArray


class _Ahead(NamedTuple):
    positions: range
    rows: Future[dict[int, Any]]  # By layer.


class EngramPrefetcher:
    def __init__(self, config: ModelConfig, host: EngramHost | None) -> None:
        self._config, self.tables = config, host.tables if host else {}
        self._hasher: Any = host and host.hasher
        self._reader = ThreadPoolExecutor(1, "engram")
        self._prefetching: list[CachedRequestState] = []

    def reader(
        self, half: Half, decode_rows: Sequence[int], device_ids: Callable[[], dict[int, Any]]
    ) -> Callable[[int], QuantizedArray]:
        """A function from a layer to its rows. It waits for `device_ids` if any row decodes."""
        config, shape = self._config, (len(decode_rows), half.size)
        total = len(decode_rows) * half.size
        ids = np.zeros(
            (total, len(config.engram_layer_ids), config.engram_rows_per_token), np.int32
        )
        unread, ready = np.ones(total, bool), []
        for request, start, end, first in half.segments:
            if (ahead := request.engram_rows) and start == ahead.positions.start:
                count = min(end - start, len(ahead.positions))
                ready.append((slice(first, first + count), count, ahead.rows))
                unread[first : first + count], first, start = False, first + count, start + count
            if start < end:
                ids[first : first + end - start] = self._hash(request, start, end)
        unread[0] = True  # A table is never asked for no rows.

        def read(layer: int) -> QuantizedArray:
            own = ids[:, config.engram_layer_ids.index(layer)]
            for rank, count in enumerate(decode_rows if any(decode_rows) else ()):
                own[rank * half.size :][:count] = device_ids()[layer][rank, :count]
            whole = some = self.tables[layer](own[unread])
            if ready:
                whole = jax.tree.map(lambda a: np.empty((total, *a.shape[1:]), a.dtype), some)
                for index, array in enumerate(whole):
                    array[unread] = some[index]
                    for place, count, by_layer in ready:
                        array[place] = by_layer.result()[layer][index][:count]
            return jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), whole)

        return read

    def prefetch(self, segments: Sequence[Segment], budget: int) -> None:
        """Start on what follows these segments, for a next step of `budget` tokens."""
        going = [s for s in segments if s.end < len(s.request.token_ids)]
        while self._prefetching:  # So that no more than a step's rows are held.
            self._prefetching.pop().engram_rows = None
        for request, _, start, _ in going:
            end = min(start + max(budget // len(going), 1), len(request.token_ids))
            try:
                rows = self._reader.submit(self._read_engram_rows, request, start, end)
            except RuntimeError:  # The main thread has ended, and the pool with it.
                return
            request.engram_rows = _Ahead(range(start, end), rows)
            self._prefetching.append(request)

    @annotate_function
    def _read_engram_rows(
        self, request: CachedRequestState, start: int, end: int
    ) -> dict[int, Any]:
        ids = self._hash(request, start, end).swapaxes(0, 1)
        by_layer = dict(zip(self._config.engram_layer_ids, ids, strict=True))
        return {layer: table(by_layer[layer]) for layer, table in self.tables.items()}

    def _hash(self, request: CachedRequestState, start: int, end: int) -> np.ndarray:
        return self._hasher.hash(
            request.recent_tokens(start, end, self._config.engram_max_ngram_size)
        )
