"""A step's inputs, laid out on the host and padded to a size that has been compiled."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int32

from flashjax.config import ModelConfig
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


class BatchBuilder(NamedTuple):
    config: ModelConfig
    block_size: int
    hasher: NgramHasher | None
    host_tables: dict[int, HostTable]

    def build(self, chunks: Sequence[Chunk], size: int) -> Batch:
        layers = self.config.engram_layer_ids
        fields = np.zeros((len(Tokens._fields), size), np.int32)
        row_ids = np.zeros((size, len(layers), self.config.engram_rows_per_token), np.int32)
        tokens: Any = Tokens(*fields)
        tokens.position[:] = -1
        used = 0
        for request, start, end in chunks:
            rows, positions = slice(used, used + end - start), np.arange(start, end)
            entries = positions // self.block_size
            pages = np.array(request.pages[entries[0] : entries[-1] + 1])
            tokens.id[rows], tokens.position[rows] = request.token_ids[start:end], positions
            tokens.slot[rows], tokens.page[rows] = request.slot, pages[entries - entries[0]]
            tokens.chunk_start[rows], tokens.chunk_end[rows] = start, end
            if self.hasher:
                row_ids[rows] = self.hasher.row_ids(request.token_ids, start, end)
            used = rows.stop
        lookups: dict[int, Any] = dict(zip(layers, row_ids.swapaxes(0, 1), strict=True))
        lookups |= {layer: table(lookups[layer]) for layer, table in self.host_tables.items()}
        return jax.tree.map(lambda array: array[None], Batch(fields, lookups))
