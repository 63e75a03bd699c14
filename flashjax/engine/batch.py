"""A step's inputs, laid out on the host and padded to a size that has been compiled."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int32

from flashjax.config import ModelConfig
from flashjax.engine.request import Request
from flashjax.engine.scheduler import Chunk
from flashjax.inputs.engram import NgramHasher
from flashjax.model.engram import EngramInput, HostTable
from flashjax.model.paged import Tokens


class Batch(NamedTuple):
    """Every array leads with the data-parallel rank."""

    tokens: Int32[np.ndarray, "ranks fields tokens"]  # The fields of `Tokens`, for one transfer.
    lookups: dict[int, EngramInput]  # By Engram layer.


def buckets(most: int) -> list[int]:
    """The sizes that are compiled: powers of two, but the last is no larger than it must be."""
    sizes = [2**power for power in range((most - 1).bit_length() + 1)]
    return [*sizes[:-1], min(sizes[-1], math.ceil(most / 64) * 64)]


def bucket_for(size: int, sizes: Sequence[int]) -> int:
    return next(bucket for bucket in sizes if bucket >= size)


def first_rows(chunks: Sequence[Chunk]) -> list[int]:
    """Where each chunk starts in the flat run."""
    return list(itertools.accumulate((c.end - c.start for c in chunks), initial=0))[:-1]


class BatchBuilder(NamedTuple):
    config: ModelConfig
    block_size: int
    hasher: NgramHasher | None
    host_tables: dict[int, HostTable]

    def build(self, chunks: Sequence[Chunk], size: int, decoder: bool) -> Batch:
        """For one half of the model."""
        config, block_size = self.config, self.block_size
        border = config.first_decoder_layer if config.kv_source_layer_ids else -1
        layers = [layer for layer in config.engram_layer_ids if (layer > border) == decoder]
        fields = np.zeros((len(Tokens._fields), size), np.int32)
        row_ids = np.zeros(
            (size, len(config.engram_layer_ids), config.engram_rows_per_token), np.int32
        )
        tokens: Any = Tokens(*fields)
        tokens.position[:] = -1
        for (request, start, end), first in zip(chunks, first_rows(chunks), strict=True):
            rows, positions, route = (
                slice(first, first + end - start),
                np.arange(start, end),
                request.route,
            )
            entries = positions // block_size
            pages = np.array(request.pages[entries[0] : entries[-1] + 1])[entries - entries[0]]
            tokens.id[rows], tokens.position[rows] = request.inputs(start, end), positions
            tokens.slot[rows] = request.slot
            tokens.page[rows] = np.where(positions < route.shared, -1, pages)
            tokens.chunk_start[rows], tokens.chunk_end[rows] = start, end
            tokens.window_start[rows] = route.decoder_start if decoder else route.encoder_start
            for span in request.spans_in(start, end):
                tokens.in_image[rows] |= (span.start <= positions) & (positions < span.end)
            if self.hasher and layers:
                row_ids[rows] = self._hash(self.hasher, request, start, end)
        lookups: dict[int, Any] = {}
        for layer in layers:
            ids = row_ids[:, config.engram_layer_ids.index(layer)]
            lookups[layer] = self.host_tables[layer](ids) if layer in self.host_tables else ids
        return jax.tree.map(lambda array: array[None], Batch(fields, lookups))

    def _hash(self, hasher: NgramHasher, request: Request, start: int, end: int) -> np.ndarray:
        origin = max(start - self.config.engram_max_ngram_size + 1, 0)
        images = [range(s.start - origin, s.end - origin) for s in request.spans_in(origin, end)]
        return hasher.row_ids(request.inputs(origin, end), start - origin, end - origin, images)
