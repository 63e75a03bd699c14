"""The layout of the paged KV cache on the device.

Pages (vLLM's blocks) hold what grows with a sequence: compressed KV and index keys. The page table
(vLLM's block table) lists each sequence's pages. A slot holds what does not grow: each layer's
sliding window and the compressors' half-filled groups, as ring buffers indexed by position. Nothing
is ever cleared, since a sequence reads only the positions that it has written.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from flashjax.config import ModelConfig
from pallas_kernels.formats import FP4_16, FP8_ROWS, MXFP4, MaybeQuantized, RowFormat

WINDOW_FORMAT, COMPRESSED_FORMAT, INDEX_FORMAT = FP8_ROWS, FP4_16, MXFP4
_eval_shape = functools.lru_cache(jax.eval_shape)  # Planning asks for the same shapes many times.


class Pages(NamedTuple):
    """One KV source layer's pages. Each array is [ranks, pages, groups in a page, width]."""

    kv: MaybeQuantized
    index_keys: MaybeQuantized


class Cache(NamedTuple):
    """The KV cache's arrays. Dicts are keyed by layer, and axis 0 is the data-parallel rank."""

    page_table: Int32[Array, "ranks slots pages"]  # The block table (vLLM's `block_table`).
    pages: dict[int, Pages]
    windows: dict[int, MaybeQuantized]  # [ranks, slots, ring, width]
    open_groups: dict[int, Float32[Array, "ranks slots ring 2*width"]]  # Values, then gates.


@dataclasses.dataclass(frozen=True)
class CacheLayout:
    """The KV cache's sizes, and the shapes that follow from them. It holds no arrays."""

    config: ModelConfig
    packed: bool
    block_size: int
    num_pages: int
    num_slots: int
    max_model_len: int
    num_snapshots: int = 0
    drafts: bool = False  # Whether the drafter keeps windows too.
    ranks: int = 1

    def abstract(self) -> Cache:
        config, slots = self.config, (self.ranks, self.num_slots)

        def rows(row_format: RowFormat, *shape: int) -> Any:
            floats = jax.ShapeDtypeStruct(shape, jnp.float32)
            return _eval_shape(row_format.quantize, floats) if self.packed else floats

        # Rejected drafts are undone by a shorter length, so they must overwrite nothing that is
        # still needed. That includes the window at the last page boundary, which may yet be saved.
        verified = config.max_drafts + 1
        ring = config.sliding_window + self.block_size + 2 * verified
        pages, open_groups = {}, dict[int, Any]()
        for layer in config.kv_source_layer_ids:
            ratio = config.compress_ratios[layer]
            pool = (self.ranks, self.num_pages, self.block_size // ratio)
            pages[layer] = Pages(
                rows(COMPRESSED_FORMAT, *pool, config.head_dim),
                rows(INDEX_FORMAT, *pool, config.index_head_dim),
            )
            if ratio > 1:
                shape = (*slots, ratio + verified, 2 * config.head_dim)
                open_groups[layer] = jax.ShapeDtypeStruct(shape, jnp.float32)
        window = rows(WINDOW_FORMAT, *slots, ring, config.head_dim)
        table: Any = jax.ShapeDtypeStruct((*slots, self.pages_per_sequence), jnp.int32)
        num_layers = config.draft_layers.stop if self.drafts else config.num_hidden_layers
        return Cache(table, pages, dict.fromkeys(range(num_layers), window), open_groups)

    def abstract_snapshots(self) -> dict[int, MaybeQuantized]:
        """The shapes of the prefix cache's window snapshots: [ranks, snapshots, window, width]."""
        shape = (self.ranks, self.num_snapshots, self.config.sliding_window)
        return jax.tree.map(
            lambda ring: jax.ShapeDtypeStruct((*shape, ring.shape[-1]), ring.dtype),
            self.abstract().windows,
        )

    def abstract_window(self) -> tuple[dict[int, Any], dict[int, MaybeQuantized]]:
        """The shapes of the open groups and windows that a sequence needs in order to resume."""
        cache, config = self.abstract(), self.config

        def last(rows: int, ring: Any) -> Any:
            return jax.ShapeDtypeStruct((rows, ring.shape[-1]), ring.dtype)

        ratios = config.compress_ratios
        groups = {layer: last(ratios[layer] - 1, ring) for layer, ring in cache.open_groups.items()}
        return groups, jax.tree.map(lambda ring: last(config.sliding_window, ring), cache.windows)

    @property
    def bytes_per_window(self) -> int:
        return size_in_bytes(self.abstract_window())

    @property
    def pages_per_sequence(self) -> int:
        return math.ceil(self.max_model_len / self.block_size)

    @property
    def bytes_per_page(self) -> int:
        return size_in_bytes(self.abstract().pages) // (self.ranks * self.num_pages)


def size_in_bytes(arrays: Any) -> int:
    """The total size of a pytree of arrays, real or abstract."""
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def rows_before(ring: Array, end: Array, count: int) -> Int32[Array, " count"]:
    """The rows of a [ranks, slots, rows, width] ring that hold `count` positions before `end`."""
    return (end + jnp.arange(-count, 0)) % ring.shape[2]
