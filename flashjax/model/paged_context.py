"""A flat run of tokens from many sequences, reading and writing the paged KV cache."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from flashjax.cache.layout import COMPRESSED_FORMAT, INDEX_FORMAT, WINDOW_FORMAT, Pages
from flashjax.model.context import IndexQueries
from pallas_kernels.attention import sparse_attention
from pallas_kernels.attention.types import AttentionInput, Groups, Window
from pallas_kernels.backend import Backend
from pallas_kernels.formats import QuantizedArray, RowFormat
from pallas_kernels.indexer import Selection, Selector, select
from pallas_kernels.indexer.types import PagedKeys, Queries
from pallas_kernels.norm_rope_store import store_rows
from pallas_kernels.norm_rope_store.reference import scatter
from pallas_kernels.norm_rope_store.types import NormRopeInput, RowIds, StoredRows
from pallas_kernels.rope import RopeCosSin
from pallas_kernels.split_k import SplitKPartials
from sharding.context_parallel import all_tokens, own_tokens
from sharding.parallel_config import ParallelConfig


class TokenMetadata(NamedTuple):
    """A row for each token of a step. A sequence's rows are adjacent and in order."""

    id: Int32[Array, " tokens"]
    position: Int32[Array, " tokens"]  # -1 in padding.
    slot: Int32[Array, " tokens"]
    page: Int32[Array, " tokens"]  # Holds this position; -1 if it is shared, and not written.
    chunk_start: Int32[Array, " tokens"]  # The sequence's first position in this step.
    chunk_end: Int32[Array, " tokens"]  # One past its last.
    window_start: Int32[Array, " tokens"]  # The sequence's rings hold nothing from before this.
    in_image: Int32[Array, " tokens"]


class LayerCache(NamedTuple):
    """The parts of one rank's KV cache that a stage uses; the others are None."""

    page_table: Any = None
    pages: Any = None
    window: Any = None
    open_groups: Any = None


@dataclasses.dataclass
class PagedContext:
    """The engine's `Context`: paged attention over one rank's KV cache.

    The model runner makes one while it traces a stage, and takes the updated arrays from `cache`.
    If the step's tokens are split, `tokens` still has them all, and every device writes all their
    rows to its KV cache. The arguments and results of the methods are for this device's tokens.
    """

    backend: Backend
    tokens: TokenMetadata
    cache: LayerCache
    # If set, each chunk is a block of this many drafts, which all see one another and are not kept.
    draft_block: int = 0
    parallel: ParallelConfig = dataclasses.field(default_factory=ParallelConfig)

    @property
    def positions(self) -> Int32[Array, " tokens"]:
        return self._own.position

    @property
    def valid(self) -> Bool[Array, " tokens"]:
        return self._own.position >= 0

    @property
    def in_image(self) -> Bool[Array, " tokens"]:
        return self._own.in_image != 0

    def gather_groups(
        self, rows: Float32[Array, "tokens width"], ratio: int
    ) -> Float32[Array, "tokens ratio width"]:
        ring, rows = self.cache.open_groups, all_tokens(self.parallel, rows)
        groups: Array = jax.vmap(lambda row: self._look_back(ring, rows, row, ratio))(self._rows)
        groups, ring = lax.optimization_barrier((groups, ring))
        self.cache = self.cache._replace(open_groups=scatter(ring, self._ring_ids(ring), rows))
        return groups

    def write_groups(self, kv: NormRopeInput, keys: NormRopeInput, ratio: int) -> None:
        pages: Pages = self.cache.pages
        position, page = self.tokens.position, self.tokens.page
        closes = (position >= 0) & (page >= 0) & ((position + 1) % ratio == 0)
        ids = jnp.where(closes, page * _rows_in(pages) + position // ratio % _rows_in(pages), -1)
        _, pool = self._store(kv, COMPRESSED_FORMAT, pages.kv, ids)
        _, index_keys = self._store(keys, INDEX_FORMAT, pages.index_keys, ids)
        self.cache = self.cache._replace(pages=Pages(pool, index_keys))

    def select(self, queries: IndexQueries, selector: Selector, ratio: int) -> Selection:
        heads, weights, candidates = queries
        keys = PagedKeys(self.cache.pages.index_keys, self.cache.page_table)
        visible = (self.positions + 1) // ratio
        heads = index_heads(heads, keys, self.backend)
        rows = Queries(heads, weights, self._own.slot, visible, candidates)
        return select(rows, keys, selector, self.backend)

    def attend(
        self,
        queries: SplitKPartials,
        rope: RopeCosSin,
        kv: NormRopeInput,
        groups: Int32[Array, "tokens topk"] | None,
        sink: Float32[Array, " heads"],
        window: int,
    ) -> Float[Array, "tokens heads width"]:
        ring, last_seen, ids = self.cache.window, self._rows, None
        if self.draft_block:
            last_seen += self.draft_block - 1 - self._rows % self.draft_block
            window += self.draft_block
        elif len(self.tokens.id) + window <= _rows_in(ring):  # No needed row is overwritten.
            ids = self._ring_ids(ring)
        own, ring = self._store(kv, WINDOW_FORMAT, ring, ids)
        recent = self._window(ring, own if ids is None else None, last_seen, window)
        selected = None if groups is None else self._selected(groups)
        out = sparse_attention(AttentionInput(queries, rope, sink, recent, selected), self.backend)
        if ids is None and not self.draft_block:
            # Unless the write is ordered after the reads, XLA copies the ring.
            out, ring = lax.optimization_barrier((out, ring))
            ring = scatter(ring, self._ring_ids(ring), own)
        self.cache = self.cache._replace(window=ring)
        return out

    def write_window(self, kv: NormRopeInput) -> None:
        """Add the tokens' rows to the window without attending."""
        ring = self.cache.window
        _, ring = self._store(kv, WINDOW_FORMAT, ring, self._ring_ids(ring))
        self.cache = self.cache._replace(window=ring)

    @property
    def _own(self) -> TokenMetadata:
        return own_tokens(self.parallel, self.tokens)

    @property
    def _rows(self) -> Int32[Array, " tokens"]:
        """Where this device's tokens are in the step."""
        return own_tokens(self.parallel, jnp.arange(len(self.tokens.id)))

    def _store(self, rows: NormRopeInput, format: RowFormat, table: Any, ids: RowIds) -> StoredRows:
        """`store_rows` for the whole step. Split rows are exchanged once they are quantised."""
        if self.parallel.parts("tokens") == 1:
            return store_rows(rows, format, table, ids, self.backend)
        every = all_tokens(self.parallel, store_rows(rows, format, table, None, self.backend)[0])
        return every, table if ids is None else scatter(table, ids, every)

    def _look_back(self, ring: Array, own: Array, row: Array, count: int) -> Array:
        """The last `count` rows up to a token's: from this step if it has them, else the ring."""
        offsets = jnp.arange(1 - count, 1)
        position = self.tokens.position[row] + offsets
        in_step = (position >= self.tokens.chunk_start[row])[:, None]
        where = (self.tokens.slot[row], position % _rows_in(ring))
        return jnp.where(in_step, own[jnp.maximum(row + offsets, 0)], ring[where])

    def _ring_ids(self, ring: Any) -> Int32[Array, " tokens"]:
        """Where the tail of each chunk goes, which is as much of it as the ring holds."""
        size, position = _rows_in(ring), self.tokens.position
        in_tail = (position >= 0) & (position >= self.tokens.chunk_end - size)
        return jnp.where(in_tail, self.tokens.slot * size + position % size, -1)

    def _window(
        self, rings: Any, own: Any, last_seen: Int32[Array, " tokens"], window: int
    ) -> Window:
        slots, size = jax.tree.leaves(rings)[0].shape[:2]
        last: TokenMetadata = jax.tree.map(lambda field: field[last_seen, None], self.tokens)
        offsets = jnp.arange(1 - window, 1)
        position = last.position + offsets
        ids = last.slot * size + position % size
        if own is not None:
            in_step = position >= last.chunk_start
            ids = jnp.where(in_step, slots * size + last_seen[:, None] + offsets, ids)
        return Window(rings, own, jnp.where(position >= last.window_start, ids, -1))

    def _selected(self, groups: Int32[Array, "tokens topk"]) -> Groups:
        """Find each group's row through the page table (vLLM's `block_table`)."""
        pool = self.cache.pages.kv
        entry, row = jnp.divmod(jnp.maximum(groups, 0), _rows_in(pool))
        ids = self.cache.page_table[self._own.slot[:, None], entry] * _rows_in(pool) + row
        return Groups(pool, jnp.where((groups >= 0) & self.valid[:, None], ids, -1))


def index_heads(
    heads: Float[Array, "tokens heads key"], keys: PagedKeys, backend: Backend
) -> Float[Array, "tokens heads key"]:
    """The indexer's queries, rounded as its keys are."""
    if not isinstance(keys.pool, QuantizedArray):
        return heads.astype(jnp.float32)
    # MXFP4 values are exact in bfloat16, which is the faster type on a GPU only.
    return INDEX_FORMAT.round(heads).astype(jnp.float32 if backend.on_cpu else jnp.bfloat16)


def _rows_in(arrays: Any) -> int:
    """The number of rows in each page of a pool, or in each slot's ring."""
    return int(jax.tree.leaves(arrays)[0].shape[1])
