"""The losses of one row. The model's own stages run it, under contexts that suit training."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from flashjax.cache.layout import WINDOW_FORMAT
from flashjax.model import dspark, stages
from flashjax.model.context import Carry
from flashjax.model.dense_context import DenseContext
from flashjax.model.transformer import Transformer
from flashjax.model.vision import Tower, span_vectors
from pallas_kernels.attention.reference import softmax_with_sink
from pallas_kernels.backend import Backend
from pallas_kernels.norm_rope_store.types import NormRopeInput
from pallas_kernels.rope import RopeCosSin
from pallas_kernels.split_k import SplitKPartials
from sharding.parallel_config import ParallelConfig


class Losses(NamedTuple):
    """Each loss, summed over a packed row."""

    reply: Float32[Array, ""]
    indexer: Float32[Array, ""]
    draft: Float32[Array, ""]
    wrong_tokens: Float32[Array, ""]


def losses(model: Transformer, row: Any, dense: Bool[Array, ""]) -> Losses:
    """Compute a row's losses. With `dense`, attention ignores the top-k, to teach the indexer."""
    config, backend = model.config, model.execution.backend
    context: Any = _PackedContext(backend, True, len(row.ids), row=row, dense=dense)
    carry = stages.embed(model.embed.weight[...], row.ids, config, jnp.float32)
    vectors = jax.vmap(span_vectors, (None, 0, 0, None))(
        Tower.of(model), row.patches, row.layouts, backend
    )
    image_embeddings = vectors.reshape(-1, 1, config.hidden_size)[row.image_rows]
    carry = carry._replace(
        residual=jnp.where(context.in_image[:, None, None], image_embeddings, carry.residual)
    )
    for kind, modules, layer, _ in model.stages():
        lookup = None
        if kind.takes_lookup:
            lookup = row.engram_rows[:, config.engram_layer_ids.index(layer)]
        carry = kind.run(modules, carry, context, lookup)

    logits = model.head.in_float32(carry.input[row.predictors], backend)
    wanted, real = row.ids[row.predictors + 1], row.predictors >= 0
    return Losses(
        reply=(optax.softmax_cross_entropy_with_integer_labels(logits, wanted) * real).sum(),
        indexer=context.indexer_loss,
        draft=_draft_loss(model, carry, context, row),
        wrong_tokens=((logits.argmax(1) != wanted) & real).sum(dtype=jnp.float32),
    )


@dataclasses.dataclass
class _PackedContext(DenseContext):
    """Keeps a row's conversations apart, and teaches each indexer what attention looked at."""

    row: Any = None
    dense: Any = False
    visible: Any = None
    indexer_logprobs: tuple[Array, ...] = ()  # Of each indexer over the current keys.
    indexer_loss: Any = 0.0

    @property
    def positions(self) -> Int32[Array, " tokens"]:
        return self.row.positions

    @property
    def in_image(self) -> Bool[Array, " tokens"]:
        return self.row.image_rows >= 0

    def write_groups(self, kv: NormRopeInput, keys: NormRopeInput, ratio: int) -> None:
        super().write_groups(kv, keys, ratio)
        self.visible = super().sees_groups(ratio) & self._together[:, ::ratio]
        self.indexer_logprobs = ()

    def sees_window(self, window: int) -> Bool[Array, "tokens tokens"]:
        return super().sees_window(window) & self._together

    def sees_groups(self, ratio: int) -> Bool[Array, "tokens groups"]:
        return self.visible

    def sees_selection(self, groups: Array) -> Bool[Array, "tokens groups"]:
        return jnp.where(self.dense, self.visible, super().sees_selection(groups))

    def index_scores(self, heads: Array, weights: Array) -> Float32[Array, "tokens groups"]:
        scores = super().index_scores(heads, weights)
        # An earlier indexer of these keys chose the candidates, so it learns from this layer too.
        self.indexer_logprobs += (jax.nn.log_softmax(jnp.where(self.visible, scores, -1e9)),)
        return scores

    def weigh(self, scores: Array, seen: Array, sink: Array) -> Float32[Array, "tokens heads rows"]:
        weights = super().weigh(scores, seen, sink)
        if weights.shape[-1] > self.length:
            looked_at = lax.stop_gradient(weights[..., self.length :].sum(1))
            self.indexer_loss -= (looked_at * sum(self.indexer_logprobs)).sum()
        return weights

    @property
    def _together(self) -> Bool[Array, "tokens tokens"]:
        return self.row.chat[:, None] == self.row.chat


@dataclasses.dataclass
class _DraftContext:
    """Blocks of drafts. Each sees itself and the window that ends at its anchor."""

    backend: Backend
    positions: Int32[Array, " drafts"]
    valid: Bool[Array, " drafts"]
    in_image: Bool[Array, " drafts"]
    seen: Bool[Array, "anchors window"]
    window: Any = None
    parallel: ParallelConfig = dataclasses.field(default_factory=ParallelConfig)

    def attend(
        self,
        queries: SplitKPartials,
        rope: RopeCosSin,
        kv: NormRopeInput,
        groups: None,
        sink: Array,
        window: int,
    ) -> Float[Array, "drafts heads width"]:
        own = kv.value().reshape(len(self.seen), -1, queries.shape[2])
        rows = WINDOW_FORMAT.round(jnp.concatenate([self.window, own], 1))
        seen = jnp.pad(self.seen, ((0, 0), (0, own.shape[1])), constant_values=True)
        by_block = rope(queries.value()).reshape(*own.shape[:2], *queries.shape[1:])
        scores = jnp.einsum("abhd,ard->abhr", by_block, rows) * queries.shape[2] ** -0.5
        weights = softmax_with_sink(scores, seen[:, None], sink)
        return rope.inverse(jnp.einsum("abhr,ard->abhd", weights, rows).reshape(queries.shape))


def _draft_loss(model: Transformer, carry: Carry, main: Any, row: Any) -> Float32[Array, ""]:
    config, drafter, anchors = model.config, model.drafter, row.anchors[:, None]
    assert drafter is not None
    ahead = jnp.arange(config.dspark_block_size)
    behind = anchors + jnp.arange(1 - config.sliding_window, 1)
    positions = (row.positions[anchors] + 1 + ahead).reshape(-1)
    seen = behind >= row.chat[anchors]
    context: Any = _DraftContext(main.backend, positions, positions >= 0, positions < 0, seen)

    aux_hidden = dspark.project_aux_hidden.run(
        (drafter.main_proj, drafter.main_norm), carry, main, None
    ).output
    first = row.ids[anchors + 1]
    inputs = jnp.where(ahead == 0, first, config.dspark_noise_token_id).reshape(-1)
    carry = stages.embed(model.embed.weight[...], inputs, config, jnp.float32)
    for kind, modules, *_ in drafter.stages():
        if "window" in kind.cache_parts:
            context.window = modules.window_rows(aux_hidden, main).value()[behind]
        carry = kind.run(modules, carry, context, None)

    places = anchors + 2 + ahead
    wanted = row.ids[places]
    real = jnp.cumprod(row.taught[places] & (places < len(row.ids)), 1)
    draft = drafter.head(carry, model.head, first[:, 0], lambda _, i: wanted[:, i], main.backend)
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels(draft.logits, wanted)
    accept_prob = lax.stop_gradient(jnp.exp(-cross_entropy))
    confidence_loss = optax.sigmoid_binary_cross_entropy(draft.confidence, accept_prob)
    return ((cross_entropy + confidence_loss) * real).sum()
