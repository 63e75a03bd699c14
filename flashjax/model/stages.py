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
from flashjax.model.context import Carry, Context
from flashjax.model.engram import Engram, EngramInput
from flashjax.model.hyper import HyperConnection, collapse
from flashjax.model.moe import MoE
from flashjax.model.parameters import RMSNorm


class Stage(NamedTuple):
    """`run(modules, carry, context, lookup)` gives the next carry. Only Engram takes a lookup."""

    run: Callable[[Any, Carry, Context, Any], Carry]
    modules: Any
    layer: int


@jax.named_scope("embed")
def embed(
    table: Float[Array, "vocab hidden"],
    token_ids: Integer[Array, " tokens"],
    config: ModelConfig,
    dtype: DTypeLike,
) -> Carry:
    tokens, copies = len(token_ids), config.hc_mult
    return Carry(
        stream=table[token_ids].astype(dtype)[:, None].repeat(copies, 1),
        pre=jnp.zeros((tokens, copies), jnp.float32).at[:, 0].set(1),
        groups=jnp.full((tokens, config.index_topk), -1, jnp.int32),
        candidates=jnp.zeros((tokens, config.candidate_topk_blocks), jnp.int32),
    )


def recall(engram: Engram, carry: Carry, context: Context, lookup: EngramInput) -> Carry:
    return carry._replace(stream=engram(carry.stream, lookup, context.backend))


def compress(modules: tuple[RMSNorm, Attention], carry: Carry, context: Context, _: None) -> Carry:
    norm, attention = modules
    attention.write_groups(norm(collapse(carry)), context)
    return carry


def attend(
    modules: tuple[RMSNorm, Attention, HyperConnection], carry: Carry, context: Context, _: None
) -> Carry:
    norm, attention, connection = modules
    output, carry = attention(norm(collapse(carry)), carry, context)
    return connection(carry, output)


def feed_forward(
    modules: tuple[RMSNorm, MoE, HyperConnection], carry: Carry, context: Context, _: None
) -> Carry:
    norm, moe, connection = modules
    return connection(carry, moe(norm(collapse(carry)), context))
