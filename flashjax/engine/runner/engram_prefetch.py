"""What a step's Engram layers take: row ids, or the rows themselves of a table off the device.

Such rows depend on token ids alone. So while one chunk of a prompt runs, a thread reads the next's.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.profiler import annotate_function

from flashjax.config import ModelConfig
from flashjax.engine.runner.request_table import CachedRequestState, Segment
from flashjax.inputs.images import spans_in
from flashjax.model.engram import EngramInput
from flashjax.model.transformer import EngramHost


class _Ahead(NamedTuple):
    positions: range
    rows: Future[dict[int, Any]]  # By layer.


class EngramPrefetcher:
    def __init__(self, config: ModelConfig, host: EngramHost | None) -> None:
        self._config, self.tables = config, host.tables if host else {}
        self._hasher: Any = host and host.hasher
        self._reader = ThreadPoolExecutor(1, "engram")
        self._prefetching: list[CachedRequestState] = []

    def lookups(
        self, segments: Sequence[Segment], firsts: Sequence[int], rows: int, layers: Sequence[int]
    ) -> dict[int, EngramInput]:
        """For a batch of `rows` rows, in which the segments start at `firsts`."""
        if not layers:
            return {}
        config = self._config
        ids = np.zeros((rows, len(config.engram_layer_ids), config.engram_rows_per_token), np.int32)
        unread, ready = np.ones(rows, bool), []
        for (request, start, end), first in zip(segments, firsts, strict=True):
            if (ahead := request.engram_rows) and start == ahead.positions.start:
                count = min(end - start, len(ahead.positions))
                ready.append((slice(first, first + count), count, ahead.rows.result()))
                unread[first : first + count], first, start = False, first + count, start + count
            if start < end:
                ids[first : first + end - start] = self._hash(request, start, end)

        def lookup(layer: int) -> Any:
            own = ids[:, config.engram_layer_ids.index(layer)]
            if layer not in self.tables:
                return own
            if not ready:
                return self.tables[layer](own)
            unread[0] = True  # A table is never asked for no rows.
            read: Any = self.tables[layer](own[unread])
            whole = jax.tree.map(lambda part: np.empty((rows, *part.shape[1:]), part.dtype), read)
            for index, array in enumerate(whole):
                array[unread] = read[index]
                for place, count, by_layer in ready:
                    array[place] = by_layer[layer][index][:count]
            return whole

        return {layer: lookup(layer) for layer in layers}

    def prefetch(self, segments: Sequence[Segment], budget: int) -> None:
        """Start on what follows these segments, for a next step of `budget` tokens."""
        going = [s for s in segments if self.tables and s.end < len(s.request.token_ids)]
        while self._prefetching:  # So that no more than a step's rows are held.
            self._prefetching.pop().engram_rows = None
        for request, _, start in going:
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
        origin = max(start - self._config.engram_max_ngram_size + 1, 0)
        spans, ids = spans_in(request.images, origin, end), request.input_ids(origin, end)
        images = [range(span.start - origin, span.end - origin) for span in spans]
        return self._hasher.row_ids(ids, start - origin, end - origin, images)
