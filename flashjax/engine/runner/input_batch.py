"""A step's inputs, laid out on the host and padded to a size that has been compiled."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int32

from flashjax.config import ModelConfig
from flashjax.engine.runner.engram_prefetch import EngramPrefetcher
from flashjax.engine.runner.padding import RankRows, fields_by_rank, row_offsets
from flashjax.engine.scheduler.scheduler import ScheduledRequest
from flashjax.inputs.engram import NgramHasher
from flashjax.model.engram import EngramInput, HostTable
from flashjax.model.paged_context import TokenMetadata


class Batch(NamedTuple):
    """Every array leads with the data-parallel rank."""

    tokens: Int32[
        np.ndarray, "ranks fields tokens"
    ]  # The fields of `TokenMetadata`, for one transfer.
    lookups: dict[int, EngramInput]  # By Engram layer.


def runs_of(chunks: Iterable[ScheduledRequest]) -> list[RankRows]:
    return [(chunk.request.rank, chunk.end - chunk.start) for chunk in chunks]


def first_rows(chunks: Sequence[ScheduledRequest], size: int) -> list[int]:
    return row_offsets(runs_of(chunks), size)


class BatchBuilder:
    def __init__(
        self,
        config: ModelConfig,
        block_size: int,
        hasher: NgramHasher | None,
        host_tables: dict[int, HostTable],
        ranks: int = 1,
    ) -> None:
        self.config, self.block_size, self.ranks = config, block_size, ranks
        self.lookups = EngramPrefetcher(config, hasher, host_tables)

    def build(self, chunks: Sequence[ScheduledRequest], size: int, decoder: bool) -> Batch:
        """For one half of the model."""
        config, block_size = self.config, self.block_size
        border = config.first_decoder_layer if config.kv_source_layer_ids else -1
        layers = [layer for layer in config.engram_layer_ids if (layer > border) == decoder]
        fields = np.zeros((len(TokenMetadata._fields), self.ranks * size), np.int32)
        firsts = first_rows(chunks, size)
        tokens: Any = TokenMetadata(*fields)
        tokens.position[:] = -1
        for (request, start, end), first in zip(chunks, firsts, strict=True):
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
        lookups = jax.tree.map(
            lambda rows: rows.reshape(self.ranks, size, *rows.shape[1:]),
            self.lookups.of(chunks, firsts, self.ranks * size, layers),
        )
        return Batch(fields_by_rank(fields, self.ranks).reshape(self.ranks, -1, size), lookups)
