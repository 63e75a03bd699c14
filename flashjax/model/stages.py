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
from flashjax.model.hyper_connection import HyperConnection
from flashjax.model.indexer import Indexer
from flashjax.model.layers import RMSNorm
from flashjax.model.moe import MoE
from pallas_kernels.hyper_connection.reference import sublayer_input
from sharding.collectives import sharded_gather
from sharding.mesh import ONE_DEVICE
from sharding.parallel_config import ParallelConfig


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
    parallel: ParallelConfig = ONE_DEVICE.parallel,
) -> Carry:
    tokens, copies = len(token_ids), config.hc_mult
    embeddings = sharded_gather(parallel, table, token_ids, "vocab").astype(dtype)
    return Carry(
        residual=embeddings[:, None].repeat(copies, 1),
        pre=jnp.zeros((tokens, copies), jnp.float32).at[:, 0].set(1),
        input=embeddings,
        output=jnp.zeros(embeddings.shape, jnp.float32),
        topk_indices=jnp.full((tokens, config.index_topk), -1, jnp.int32),
        candidates=jnp.zeros((tokens, config.candidate_topk_blocks), jnp.int32),
        aux_hidden=jnp.zeros(
            (tokens, len(config.dspark_target_layer_ids), config.hidden_size), dtype
        ),
    )


def engram(module: Engram, carry: Carry, context: Context, lookup: EngramInput) -> Carry:
    written = module(carry.residual, lookup, context)
    return carry._replace(
        residual=jnp.where(context.in_image[:, None, None], carry.residual, written)
    )


def capture_aux_hidden(_: None, carry: Carry, context: Context, __: None) -> Carry:
    mean = carry.residual.astype(jnp.float32).mean(1, keepdims=True).astype(carry.aux_hidden.dtype)
    return carry._replace(aux_hidden=jnp.concatenate([carry.aux_hidden[:, 1:], mean], 1))


def input_norm(norm: RMSNorm, carry: Carry, context: Context, _: None) -> Carry:
    """Where no `hyper_connection` has made a layer's input: at the start, and after Engram."""
    return carry._replace(
        input=sublayer_input(carry.residual, carry.pre, norm.operand, context.valid)
    )


def compress(modules: tuple[Compressor, Indexer], carry: Carry, context: Context, _: None) -> Carry:
    compressor, indexer = modules
    indexer.write_groups(compressor(carry.input, context), context)
    return carry


def select(modules: tuple[Attention, Indexer], carry: Carry, context: Context, _: None) -> Carry:
    attention, indexer = modules
    latent, _rows = attention.project(carry.input, context)
    return indexer(carry.input, latent, carry, context)


def attend(attention: Attention, carry: Carry, context: Context, _: None) -> Carry:
    return carry._replace(output=attention(carry.input, carry.topk_indices, context))


def feed_forward(moe: MoE, carry: Carry, context: Context, _: None) -> Carry:
    return carry._replace(output=moe(carry.input, context))


def hyper_connection(
    modules: tuple[HyperConnection, RMSNorm], carry: Carry, context: Context, _: None
) -> Carry:
    connection, norm = modules
    return connection(carry, norm, context)
