"""A batch of whole sequences with no KV cache: the `Context` of the module and of training.

It selects and attends with the engine's kernels, so its memory grows with the length and not with
its square. Each sequence is padded at its end, and the batch's tokens lie end to end.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float32, Int32

from flashjax.cache.layout import COMPRESSED_FORMAT, INDEX_FORMAT, WINDOW_FORMAT
from flashjax.model.context import IndexQueries
from flashjax.model.paged_context import index_heads
from pallas_kernels.attention import reference, sparse_attention
from pallas_kernels.attention.types import AttentionInput, Groups, Window
from pallas_kernels.backend import Backend
from pallas_kernels.derivatives import TOP_K_CHOICE, with_derivative_of
from pallas_kernels.formats import RowFormat
from pallas_kernels.indexer import Selection, Selector, select
from pallas_kernels.indexer.types import PagedKeys, Queries
from pallas_kernels.norm_rope_store.types import NormRopeInput
from pallas_kernels.rope import RopeCosSin
from pallas_kernels.shapes import Heads
from pallas_kernels.split_k import SplitKPartials
from sharding.parallel_config import ParallelConfig


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class SequenceContext:
    """It owns the batch's compressed rows, of which each sequence has one page."""

    backend: Backend = dataclasses.field(metadata={"static": True})
    parallel: ParallelConfig = dataclasses.field(metadata={"static": True})
    packed: bool = dataclasses.field(metadata={"static": True})  # Round as the KV cache does.
    mask: Bool[Array, "batch length"]  # The length is a whole number of groups.
    kv: Float32[Array, "batch groups width"] | None = None
    index_keys: Float32[Array, "batch groups key"] | None = None

    @property
    def positions(self) -> Int32[Array, " tokens"]:
        return lax.broadcasted_iota(jnp.int32, self.mask.shape, 1).reshape(-1)

    @property
    def valid(self) -> Bool[Array, " tokens"]:
        return self.mask.reshape(-1)

    @property
    def in_image(self) -> Bool[Array, " tokens"]:
        return jnp.zeros(self.mask.size, bool)

    def gather_groups(
        self, rows: Float32[Array, "tokens width"], ratio: int
    ) -> Float32[Array, "tokens ratio width"]:
        return rows.reshape(-1, ratio, rows.shape[1]).repeat(ratio, 0)

    def write_groups(self, kv: NormRopeInput, keys: NormRopeInput, ratio: int) -> None:
        self.kv, self.index_keys = (
            self._by_sequence(rows)[:, ratio - 1 :: ratio] for rows in (kv, keys)
        )

    def select(self, queries: IndexQueries, selector: Selector, ratio: int) -> Selection:
        (heads, weights, candidates), pool = lax.stop_gradient((queries, self.index_keys))
        assert pool is not None
        pages = jnp.arange(len(pool), dtype=jnp.int32)[:, None]
        keys = PagedKeys(INDEX_FORMAT.quantize(pool) if self.packed else pool, pages)
        visible = self.valid * ((self.positions + 1) // ratio)
        heads = index_heads(heads, keys, self.backend)
        rows = Queries(heads, weights, self._sequence, visible, candidates)
        selection = select(rows, keys, selector, self.backend)
        return jax.tree.map(lambda ids: checkpoint_name(ids, TOP_K_CHOICE), selection)

    def attend(
        self,
        queries: SplitKPartials,
        rope: RopeCosSin,
        kv: NormRopeInput,
        groups: Int32[Array, "tokens topk"] | None,
        sink: Float32[Array, " heads"],
        window: int,
    ) -> Heads:
        offsets = jnp.arange(1 - min(window, self.mask.shape[1]), 1, dtype=jnp.int32)
        is_seen = self.valid[:, None] & (self.positions[:, None] + offsets >= 0)
        ids = jnp.arange(self.mask.size, dtype=jnp.int32)[:, None] + offsets
        recent, selected = Window(self._by_sequence(kv), None, jnp.where(is_seen, ids, -1)), None
        if groups is not None:
            assert self.kv is not None
            groups = groups[:, : (count := self.kv.shape[1])]  # The best come first.
            ids = self._sequence[:, None] * count + groups
            selected = Groups(self.kv, jnp.where(groups >= 0, ids, -1))
        plain = functools.partial(self._attend, reference.attend, RowFormat.round)
        fast = functools.partial(self._attend, sparse_attention, RowFormat.quantize)
        is_plain = self.backend.is_reference("attention")
        inputs = AttentionInput(queries, rope, sink, recent, selected)
        return (plain if is_plain else with_derivative_of(plain, fast))(inputs)

    def _attend(
        self, kernel: Callable[..., Heads], pack: Callable[..., Any], inputs: AttentionInput
    ) -> Heads:
        if self.packed:
            *_, window, groups = inputs
            inputs = inputs._replace(
                window=window._replace(rings=pack(WINDOW_FORMAT, window.rings)),
                groups=groups and groups._replace(pool=pack(COMPRESSED_FORMAT, groups.pool)),
            )
        return kernel(inputs, self.backend)

    @property
    def _sequence(self) -> Int32[Array, " tokens"]:
        return lax.broadcasted_iota(jnp.int32, self.mask.shape, 0).reshape(-1)

    def _by_sequence(self, rows: NormRopeInput) -> Float32[Array, "batch length width"]:
        return rows.value().astype(jnp.float32).reshape(*self.mask.shape, -1)
