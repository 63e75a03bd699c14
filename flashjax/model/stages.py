"""The model as a list of stages, each a function of a few modules.

The plain module and the engine run the same list. Stages of one kind differ only in the values of
their weights, so each kind is traced once however many layers there are.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Integer

from flashjax.config import ModelConfig
from flashjax.model.attention import Attention
from flashjax.model.compressor import Compressor
from flashjax.model.context import Carry, Context, recorded
from flashjax.model.engram import Engram, EngramInput
from flashjax.model.hyper_connection import HyperConnection
from flashjax.model.indexer import Indexer
from flashjax.model.layers import RMSNorm
from flashjax.model.moe import Experts, Router, SharedExpert
from pallas_kernels.hyper_connection.reference import sublayer_input
from pallas_kernels.shapes import TopKIds
from sharding.collectives import sharded_gather, sum_for_own_tokens
from sharding.context_parallel import all_parts, own_part
from sharding.mesh import ONE_DEVICE
from sharding.parallel_config import ParallelConfig

type StageFunction = Callable[[Any, Carry, Any, Any], Carry]
"""`(modules, carry, context, lookup)` gives the next carry."""


class StageKind(NamedTuple):
    """What a stage computes, whichever layer it is in."""

    name: str
    run: StageFunction
    # Adjacent stages of a layer that name the same one are compiled together. Profiles show it.
    executable: str
    cache_parts: tuple[str, ...] = ()  # The fields of `LayerCache` that it reads or writes.
    takes_lookup: bool = False


class Stage(NamedTuple):
    """A kind of stage, with the modules of one layer that it runs."""

    kind: StageKind
    modules: Any
    layer: int
    # The encoder is whatever leads up to the last write of a page. It alone sees a whole prompt.
    placement: Literal["encoder", "decoder"] = "decoder"


def stage_kind(
    executable: str, *cache_parts: str, takes_lookup: bool = False
) -> Callable[[StageFunction], StageKind]:
    return lambda run: StageKind(run.__name__, run, executable, cache_parts, takes_lookup)


def by_executable(stages: Iterable[Stage]) -> list[Stage]:
    """Merge adjacent stages that share an executable. A merged stage's modules are a tuple."""
    merged = []
    for _, group in itertools.groupby(stages, lambda s: (s.kind.executable, s.layer, s.placement)):
        kinds, modules, (layer, *_), (placement, *_) = zip(*group, strict=True)
        kind, own = (_merged_kind(kinds), modules) if len(kinds) > 1 else (kinds[0], modules[0])
        merged.append(Stage(kind, own, layer, placement))
    return merged


@functools.cache
def _merged_kind(kinds: tuple[StageKind, ...]) -> StageKind:
    @jax.named_scope(name := kinds[0].executable)
    def run(modules: Any, carry: Carry, context: Context, lookup: Any) -> Carry:
        for kind, own in zip(kinds, modules, strict=True):
            carry = kind.run(own, carry, context, lookup)
        return carry

    parts = tuple(dict.fromkeys(part for kind in kinds for part in kind.cache_parts))
    return StageKind(name, run, name, parts, any(kind.takes_lookup for kind in kinds))


@jax.named_scope("embed")
def embed(
    table: Float[Array, "vocab hidden"],
    token_ids: Integer[Array, " tokens"],
    config: ModelConfig,
    dtype: DTypeLike,
    parallel: ParallelConfig = ONE_DEVICE.parallel,
) -> Carry:
    embeddings = sharded_gather(parallel, table, token_ids, parallel.mesh_axes("vocab"))
    embeddings = embeddings.astype(dtype)
    tokens, copies, targets = len(embeddings), config.hc_mult, len(config.dspark_target_layer_ids)
    return Carry(
        residual=embeddings[:, None].repeat(copies, 1),
        pre=jnp.zeros((tokens, copies), jnp.float32).at[:, 0].set(1),
        input=embeddings,
        output=jnp.zeros_like(embeddings),
        topk_indices=jnp.full((tokens, config.index_topk), -1, jnp.int32),
        candidates=jnp.zeros((tokens, config.candidate_topk_blocks), jnp.int32),
        aux_hidden=jnp.zeros((tokens, targets, config.hidden_size), dtype),
    )


@stage_kind("engram", takes_lookup=True)
def engram(module: Engram, carry: Carry, context: Context, lookup: EngramInput) -> Carry:
    written = module(carry.residual, lookup, context)
    in_image = context.in_image[:, None, None]
    return carry._replace(residual=jnp.where(in_image, carry.residual, written))


@stage_kind("aux_hidden")
def capture_aux_hidden(_: None, carry: Carry, context: Context, __: None) -> Carry:
    mean = carry.residual.astype(jnp.float32).mean(1, keepdims=True).astype(carry.aux_hidden.dtype)
    return carry._replace(aux_hidden=jnp.concatenate([carry.aux_hidden[:, 1:], mean], 1))


@stage_kind("input_norm")
def input_norm(norm: RMSNorm, carry: Carry, context: Context, _: None) -> Carry:
    """Make a layer's input where no `hyper_connection` has: at the start, and after Engram."""
    x = sublayer_input(carry.residual, carry.pre, norm.operand, context.valid)
    return carry._replace(input=x)


@stage_kind("compressor", "pages", "open_groups")
def compress(modules: tuple[Compressor, Indexer], carry: Carry, context: Context, _: None) -> Carry:
    compressor, indexer = modules
    indexer.write_groups(compressor(carry.input, context), context)
    return carry


@stage_kind("indexer", "pages")
def select(modules: tuple[Attention, Indexer], carry: Carry, context: Context, _: None) -> Carry:
    attention, indexer = modules
    latent, _rows = attention.project(carry.input, context)
    return indexer(carry.input, latent, carry, context)


@stage_kind("attention", "window", "pages")
def attend(attention: Attention, carry: Carry, context: Context, _: None) -> Carry:
    return carry._replace(output=attention(carry.input, carry.topk_indices, context))


@stage_kind("moe")
def router(gate: Router, carry: Carry, context: Context, replayed: TopKIds | None) -> Carry:
    """From here to the experts' sum, each device has all the step's tokens."""
    own = gate.route(carry.input, context, replayed)
    x, routing = all_parts(context.parallel, (carry.input, own))
    record = recorded(carry.routed_experts, own[0])
    return carry._replace(input=x, routing=routing, routed_experts=record)


@stage_kind("moe")
def routed_experts(experts: Experts, carry: Carry, context: Context, _: None) -> Carry:
    assert carry.routing is not None
    return carry._replace(output=experts(carry.input, carry.routing, context), routing=None)


@stage_kind("moe")
def shared_expert(expert: SharedExpert, carry: Carry, context: Context, _: None) -> Carry:
    """Add the shared expert, and sum over the devices. Until then it can overlap the others."""
    x, parallel = carry.input, context.parallel
    total = (carry.output + expert(x, context.backend)).astype(x.dtype)
    return carry._replace(input=own_part(parallel, x), output=sum_for_own_tokens(parallel, total))


@stage_kind("hyper_connection")
def hyper_connection(
    modules: tuple[HyperConnection, RMSNorm], carry: Carry, context: Context, _: None
) -> Carry:
    connection, norm = modules
    return connection(carry, norm, context)
