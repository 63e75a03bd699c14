"""A step's inputs, laid out on the host and padded to a batch bucket."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int32

from flashjax.config import ModelConfig
from flashjax.engine.runner.engram_prefetch import EngramPrefetcher
from flashjax.engine.runner.padding import fields_by_rank
from flashjax.engine.runner.request_table import Segment, first_rows
from flashjax.inputs.images import spans_in
from flashjax.model.engram import EngramInput
from flashjax.model.paged_context import TokenMetadata
from flashjax.model.transformer import EngramHost


class Batch(NamedTuple):
    """Every array leads with the data-parallel rank."""

    tokens: Int32[np.ndarray, "ranks fields tokens"]  # `TokenMetadata`, stacked for one upload.
    lookups: dict[int, EngramInput]  # By Engram layer.


class BatchBuilder:
    def __init__(
        self, config: ModelConfig, block_size: int, engram: EngramHost | None = None, ranks: int = 1
    ) -> None:
        self.config, self.block_size, self.ranks = config, block_size, ranks
        self.engram = EngramPrefetcher(config, engram)

    def build(self, segments: Sequence[Segment], size: int, decoder: bool) -> Batch:
        """For one half of the model."""
        config, block_size = self.config, self.block_size
        encoder_end = config.first_decoder_layer if config.kv_source_layer_ids else -1
        layers = [layer for layer in config.engram_layer_ids if (layer > encoder_end) == decoder]
        fields = np.zeros((len(TokenMetadata._fields), self.ranks * size), np.int32)
        firsts = first_rows(segments, size)
        tokens: Any = TokenMetadata(*fields)
        tokens.position[:] = -1
        for (request, start, end), first in zip(segments, firsts, strict=True):
            rows, positions = slice(first, first + end - start), np.arange(start, end)
            plan = request.replay_plan
            entries = positions // block_size
            pages = np.array(request.pages[entries[0] : entries[-1] + 1])[entries - entries[0]]
            tokens.id[rows], tokens.position[rows] = request.input_ids(start, end), positions
            tokens.slot[rows] = request.slot
            tokens.page[rows] = np.where(positions < plan.shared, -1, pages)
            tokens.chunk_start[rows], tokens.chunk_end[rows] = start, end
            tokens.window_start[rows] = plan.decoder_start if decoder else plan.encoder_start
            for span in spans_in(request.images, start, end):
                tokens.in_image[rows] |= (span.start <= positions) & (positions < span.end)
        lookups = jax.tree.map(
            lambda rows: rows.reshape(self.ranks, size, *rows.shape[1:]),
            self.engram.lookups(segments, firsts, self.ranks * size, layers),
        )
        return Batch(fields_by_rank(fields, self.ranks).reshape(self.ranks, -1, size), lookups)
