"""What is kept for each slot: a table that the host writes, and state that stays on the device.

They and a batch's rows are NumPy records of 32-bit fields, so that they cross in one piece.
"""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int32

from flashjax.config import ModelConfig
from flashjax.model.paged_context import TokenMetadata
from flashjax.planning.limits import SchedulerConfig

IDLE, DECODES, ENDS_ITS_PROMPT = range(3)
"""A slot's role in a step. With the last two, it samples."""

type Fields = dict[str, Array]
"""Records on the device, as an array for each field."""


class SlotLayout(NamedTuple):
    """The types of those records."""

    table: np.dtype[Any]
    state: np.dtype[Any]
    row: np.dtype[Any]
    num_slots: int
    num_drafts: int
    lookback: int
    block_size: int
    sampled_rows: int

    @classmethod
    def of(cls, config: ModelConfig, limits: SchedulerConfig) -> Self:
        drafts = limits.num_drafts
        lookback = config.engram_max_ngram_size if config.engram_layer_ids else 1
        table = [
            # These are written when a request is admitted.
            ("length", "i4"),
            ("max_length", "i4"),
            ("min_length", "i4"),  # Below this, the reply may not end.
            ("encoder_start", "i4"),
            ("decoder_start", "i4"),
            ("history", "i4", (lookback,)),
            ("has_penalties", "i4"),
            ("seed", "u4", (2,)),
            ("top_k", "i4"),
            *((name, "f4") for name in ("temperature", "top_p", "min_p")),
            *((name, "f4") for name in ("presence", "frequency", "repetition")),
            # These, when it gets a page. The ring has as many as two steps can reach.
            ("limit", "i4"),  # The positions that it has room for.
            ("pages", "i4", ((2 * drafts + 1) // limits.block_size + 2,)),
            # These hold for one step.
            ("role", "i4"),
            ("sample_row", "i4"),  # Where the last row of a prompt is among the logits,
            ("hidden_row", "i4"),  # and where among the decoder's rows.
            ("guess_start", "i4"),  # The position of the host's first guess; 0 if it has none.
            ("guess_end", "i4"),
            ("guesses", "i4", (2 * drafts + 1,)),
            ("guess_survival", "f4", (drafts,)),
        ]
        state = [
            ("length", "i4"),  # The last of these tokens has not been run.
            ("history", "i4", (lookback,)),  # The latest tokens, last first, for Engram.
            ("drafts", "i4", (drafts,)),
            ("survival", "f4", (drafts,)),
            # What the latest step did.
            ("first_row", "i4"),  # Among the logits; -1 if it did not sample.
            ("num_verified", "i4"),
            ("num_tokens", "i4"),
            ("tokens", "i4", (drafts + 1,)),
        ]
        row = [
            *((name, "i4") for name in TokenMetadata._fields),
            ("decoder_chunk_start", "i4"),
            ("decoder_window_start", "i4"),
            ("recent", "i4", (lookback,)),
        ]
        sizes = limits.max_num_seqs, drafts, lookback, limits.block_size, limits.sampled_rows
        return cls(np.dtype(table), np.dtype(state), np.dtype(row), *sizes)

    @property
    def rows_offset(self) -> int:
        """In a rank's upload, where the rows follow the number of drafts and the table."""
        return 1 + self.num_slots * self.table.itemsize // 4

    def abstract_table(self, ranks: int) -> Any:
        return jax.ShapeDtypeStruct((ranks * self.num_slots, self.table.itemsize // 4), jnp.int32)

    def abstract_state(self, ranks: int) -> Any:
        return jax.ShapeDtypeStruct((ranks, self.num_slots, self.state.itemsize // 4), jnp.int32)


def unpack(words: Int32[Array, "rows words"], record: np.dtype[Any]) -> Fields:
    fields = {}
    for name, (kind, offset, *_) in (record.fields or {}).items():
        own = words[:, offset // 4 :][:, : math.prod(kind.shape)]
        fields[name] = lax.bitcast_convert_type(own, kind.base).reshape(len(words), *kind.shape)
    return fields


def pack(fields: Fields, record: np.dtype[Any]) -> Int32[Array, "rows words"]:
    columns = (fields[name].astype(record[name].base) for name in record.names or ())
    return jnp.column_stack([lax.bitcast_convert_type(column, jnp.int32) for column in columns])
