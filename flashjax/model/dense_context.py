"""One whole sequence with no KV cache: the plain path, against which the others are checked.

It works with dense masks, so its memory grows with the square of the length.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from flashjax.cache.layout import COMPRESSED_FORMAT, INDEX_FORMAT, WINDOW_FORMAT
from flashjax.model.context import IndexQueries
from pallas_kernels.attention.reference import softmax_with_sink
from pallas_kernels.backend import Backend, einsum_f32
from pallas_kernels.formats import RowFormat
from pallas_kernels.indexer import Selection, Selector
from pallas_kernels.norm_rope_store.types import NormRopeInput
from pallas_kernels.rope import RopeCosSin
from pallas_kernels.split_k import SplitKPartials
from sharding.parallel_config import ParallelConfig


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class DenseContext:
    """The `Context` of the demo's trainer. It owns one sequence's KV rows."""

    backend: Backend = dataclasses.field(metadata={"static": True})
    packed: bool = dataclasses.field(metadata={"static": True})  # Round as the KV cache does.
    length: int = dataclasses.field(metadata={"static": True})
    kv: Float[Array, "groups width"] | None = None
    index_keys: Float[Array, "groups key"] | None = None
    parallel = ParallelConfig()  # Not a field: it always runs on one device.

    @property
    def positions(self) -> Int32[Array, " tokens"]:
        return jnp.arange(self.length, dtype=jnp.int32)

    @property
    def valid(self) -> Bool[Array, " tokens"]:
        return jnp.ones(self.length, bool)

    @property
    def in_image(self) -> Bool[Array, " tokens"]:
        return jnp.zeros(self.length, bool)

    def gather_groups(
        self, rows: Float32[Array, "tokens width"], ratio: int
    ) -> Float32[Array, "tokens ratio width"]:
        return rows[jnp.maximum(jnp.arange(self.length)[:, None] + jnp.arange(1 - ratio, 1), 0)]

    def write_groups(self, kv: NormRopeInput, keys: NormRopeInput, ratio: int) -> None:
        # A last group that is still open is never visible, and keeps the arrays from being empty.
        closers = jnp.minimum(jnp.arange(0, self.length, ratio) + ratio - 1, self.length - 1)
        self.kv = self._round(COMPRESSED_FORMAT, kv.value()[closers])
        self.index_keys = self._round(INDEX_FORMAT, keys.value()[closers])

    def select(self, queries: IndexQueries, selector: Selector, ratio: int) -> Selection:
        heads, weights, candidates = queries
        scores = self.index_scores(heads, weights)
        group = jnp.arange(scores.shape[1])
        visible = (jnp.arange(self.length)[:, None] + 1) // ratio
        seen, block = self.sees_groups(ratio), group // selector.block_size
        if candidates is not None:
            seen &= _membership(candidates, len(group))[:, block]
        scores = jnp.where(seen, lax.stop_gradient(scores), -jnp.inf)
        blocks = None
        if selector.blocks:
            ranked = jnp.where(group == visible - 1, jnp.inf, scores)
            blocks = _best(jax.ops.segment_max(ranked.T, block, len(group)).T, selector.blocks)
        return Selection(_best(scores, selector.groups), blocks)

    def attend(
        self,
        queries: SplitKPartials,
        rope: RopeCosSin,
        kv: NormRopeInput,
        groups: Int32[Array, "tokens topk"] | None,
        sink: Float32[Array, " heads"],
        window: int,
    ) -> Float[Array, "tokens heads width"]:
        rows, seen = self._round(WINDOW_FORMAT, kv.value()), self.sees_window(window)
        if groups is not None:
            assert self.kv is not None
            rows = jnp.concatenate([rows, self.kv])
            seen = jnp.concatenate([seen, self.sees_selection(groups)], 1)
        scores = einsum_f32("thd,rd->thr", rope(queries.value()), rows) * queries.shape[-1] ** -0.5
        weights = self.weigh(scores, seen, sink).astype(rows.dtype)
        return rope.inverse(einsum_f32("thr,rd->thd", weights, rows).astype(queries.dtype))

    # A trainer overrides these, to pack several texts into a sequence and to teach the indexer.

    def sees_window(self, window: int) -> Bool[Array, "tokens tokens"]:
        distance = self.positions[:, None] - self.positions
        return (distance >= 0) & (distance < window)

    def sees_groups(self, ratio: int) -> Bool[Array, "tokens groups"]:
        token = jnp.arange(self.length)
        return token[::ratio] + ratio - 1 <= token[:, None]

    def sees_selection(self, groups: Int32[Array, "tokens topk"]) -> Bool[Array, "tokens groups"]:
        assert self.kv is not None
        return _membership(groups, len(self.kv))

    def index_scores(
        self, heads: Float[Array, "tokens heads key"], weights: Float32[Array, "tokens heads"]
    ) -> Float32[Array, "tokens groups"]:
        assert self.index_keys is not None
        matches = einsum_f32("thd,gd->thg", self._round(INDEX_FORMAT, heads), self.index_keys)
        return (jax.nn.relu(matches) * weights[..., None]).sum(1)

    def weigh(
        self,
        scores: Float32[Array, "tokens heads rows"],
        seen: Bool[Array, "tokens rows"],
        sink: Float32[Array, " heads"],
    ) -> Float32[Array, "tokens heads rows"]:
        return softmax_with_sink(scores, seen, sink)

    def _round(self, row_format: RowFormat, x: Array) -> Array:
        return row_format.round(x) if self.packed else x


def _best(scores: Float32[Array, "tokens n"], k: int) -> Int32[Array, "tokens k"]:
    """The indices of the k best finite scores, then -1."""
    scores = jnp.where(scores == 0, 0.0, scores)  # top_k ranks +0 above -0.
    scores, index = lax.top_k(jnp.pad(scores, ((0, 0), (0, k)), constant_values=-jnp.inf), k)
    return jnp.where(scores > -jnp.inf, index, -1)


def _membership(ids: Int32[Array, "tokens k"], size: int) -> Bool[Array, "tokens size"]:
    token, none = jnp.arange(len(ids))[:, None], jnp.zeros((len(ids), size), bool)
    return none.at[token, ids].set(True, mode="drop", wrap_negative_indices=False)
