"""The model as a list of stages, each a function of a few modules.

The plain module and the engine run the same list. Stages of one kind differ only in the values of
their weights, so each kind is traced once however many layers there are.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Integer

from flashjax.config import ModelConfig
from flashjax.model.attention import Attention
from flashjax.model.compressor import Compressor
from flashjax.model.context import Carry, Context
from flashjax.model.engram import Engram, EngramInput
from flashjax.model.hyper import HyperConnection, collapse
from flashjax.model.indexer import Indexer
from flashjax.model.moe import MoE
from flashjax.model.parameters import RMSNorm
from sharding.collectives import look_up
from sharding.layout import Layout
from sharding.mesh import ONE_DEVICE


class Stage(NamedTuple):
    """`run(modules, carry, context, lookup)` gives the next carry. Only Engram takes a lookup."""

    run: Callable[[Any, Carry, Any, Any], Carry]
    modules: Any
    layer: int


@jax.named_scope("embed")
def embed(
    table: Float[Array, "vocab hidden"],
    token_ids: Integer[Array, " tokens"],
    config: ModelConfig,
    dtype: DTypeLike,
    mesh: Layout = ONE_DEVICE,
) -> Carry:
    tokens, copies = len(token_ids), config.hc_mult
    embeddings = look_up(mesh, table, token_ids, "vocab").astype(dtype)
    return Carry(
        stream=embeddings[:, None].repeat(copies, 1),
        pre=jnp.zeros((tokens, copies), jnp.float32).at[:, 0].set(1),
        output=embeddings,
        groups=jnp.full((tokens, config.index_topk), -1, jnp.int32),
        candidates=jnp.zeros((tokens, config.candidate_topk_blocks), jnp.int32),
        taps=jnp.zeros((tokens, len(config.dspark_target_layer_ids), config.hidden_size), dtype),
    )


def recall(engram: Engram, carry: Carry, context: Context, lookup: EngramInput) -> Carry:
    written = engram(carry.stream, lookup, context)
    return carry._replace(stream=jnp.where(context.in_image[:, None, None], carry.stream, written))


def tap(_: None, carry: Carry, context: Context, __: None) -> Carry:
    mean = carry.stream.astype(jnp.float32).mean(1, keepdims=True).astype(carry.taps.dtype)
    return carry._replace(taps=jnp.concatenate([carry.taps[:, 1:], mean], 1))


def compress(
    modules: tuple[RMSNorm, Compressor, Indexer], carry: Carry, context: Context, _: None
) -> Carry:
    norm, compressor, indexer = modules
    indexer.write_groups(compressor(_input(norm, carry, context), context), context)
    return carry


def select(
    modules: tuple[RMSNorm, Attention, Indexer], carry: Carry, context: Context, _: None
) -> Carry:
    norm, attention, indexer = modules
    x = _input(norm, carry, context)
    return indexer(x, attention.query_latent(x, context.backend), carry, context)


def attend(modules: tuple[RMSNorm, Attention], carry: Carry, context: Context, _: None) -> Carry:
    norm, attention = modules
    return carry._replace(output=attention(_input(norm, carry, context), carry.groups, context))


def feed_forward(modules: tuple[RMSNorm, MoE], carry: Carry, context: Context, _: None) -> Carry:
    norm, moe = modules
    return carry._replace(output=moe(_input(norm, carry, context), context))


def connect(connection: HyperConnection, carry: Carry, context: Context, _: None) -> Carry:
    return connection(carry, context.backend)


def _input(norm: RMSNorm, carry: Carry, context: Context) -> Float[Array, "tokens hidden"]:
    """A sublayer's. Padding is zeros, which the CPU's kernels skip."""
    return jnp.where(context.valid[:, None], norm(collapse(carry)), 0)
