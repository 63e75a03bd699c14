"""The module's forward pass: the engine's stages over whole sequences, with a derivative.

The backward pass runs each layer again, so only the layers' inputs are kept for it.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from flashjax.model import stages
from flashjax.model.context import Carry
from flashjax.model.engram import EngramInput, traced_row_ids
from flashjax.model.layers import Linear
from flashjax.model.sequence_batch import SequenceBatch
from flashjax.model.sequence_context import SequenceContext
from pallas_kernels.backend import Backend, largest_divisor
from pallas_kernels.derivatives import TOP_K_CHOICE
from sharding.collectives import all_reduce, vocab_start
from sharding.mesh import BY_RANK, Replicated
from sharding.parallel_config import DATA, TENSOR, ParallelConfig

SCORED_AT_ONCE = 256
"""The most rows of logits that `logprobs` holds."""


class _Head(NamedTuple):
    """What is made of the last layer's output."""

    run: Callable[..., Array]
    spec: jax.P  # Of its result.


def logits(model: Any, batch: SequenceBatch) -> Float32[Array, "batch length vocab"]:
    return _forward(model, batch, None, _Head(_logits, jax.P(DATA, None, TENSOR)))


def following_logprobs(
    model: Any, batch: SequenceBatch, temperature: Any
) -> Float32[Array, "batch length"]:
    """At each position, the logprob of the next token."""
    return _forward(model, batch, temperature, _Head(_following_logprobs, BY_RANK))


def _forward(model: Any, batch: SequenceBatch, temperature: Any, head: _Head) -> Array:
    """On one device each kind of stage is compiled on its own, and all the layers share it."""
    run = _run if model.execution.mesh.devices is None else _run_compiled
    return run(model, batch, temperature, head)


def _run(model: Any, given: SequenceBatch, temperature: Any, head: _Head) -> Array:
    config, mesh = model.config, model.execution.mesh
    batch, is_valid = _prepare(given, config, mesh.data)

    def on_each_device(model: Any, batch: SequenceBatch, lookups: Any, own: Replicated) -> Array:
        hidden, context = _layers(model, batch, lookups)
        return head.run(model.head, hidden, batch.ids, own.value, context.backend, mesh.parallel)

    # One `shard_map` for the whole model. One for each stage would sum every gradient between two.
    operands = model, batch, _engram_lookups(model, batch.ids), Replicated(temperature)
    result = mesh.map(on_each_device, *operands, out=head.spec)
    result = result[: len(given.ids), : given.ids.shape[1]]
    return jnp.where(jnp.expand_dims(is_valid, range(1, result.ndim)), result, jnp.nan)


_run_compiled = jax.jit(_run, static_argnums=3)
_embed = jax.jit(stages.embed, static_argnums=(2, 3, 4))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _prepare(batch: SequenceBatch, config: Any, ranks: int) -> tuple[SequenceBatch, Array]:
    return batch.padded(config, ranks), batch.is_valid(config)


@functools.partial(jax.jit, static_argnums=0)
def _row_ids(hasher: Any, ids: Int32[Array, "batch length"]) -> list[Int32[Array, "tokens rows"]]:
    by_sequence = jax.vmap(functools.partial(traced_row_ids, hasher))(ids)
    return list(jnp.unstack(by_sequence.reshape(ids.size, *by_sequence.shape[2:]), axis=1))


def _engram_lookups(model: Any, ids: Int32[Array, "batch length"]) -> dict[int, EngramInput]:
    if (host := model.engram_host) is None:
        return {}
    lookups: dict[int, Any]
    lookups = dict(zip(model.config.engram_layer_ids, _row_ids(host.hasher, ids), strict=True))
    for layer, table in host.tables.items():
        shape, first = lookups[layer].shape, table(np.zeros(1, np.int32))
        like = [jax.ShapeDtypeStruct((*shape, part.shape[1]), part.dtype) for part in first]
        lookups[layer] = jax.pure_callback(
            table, first._make(like), lookups[layer], vmap_method="expand_dims"
        )
    return lookups


def _layers(
    model: Any, batch: SequenceBatch, lookups: dict[int, EngramInput]
) -> tuple[Float[Array, "tokens hidden"], SequenceContext]:
    execution, parallel = model.execution, model.execution.mesh.parallel
    backend = execution.backend.for_gradients
    context = SequenceContext(backend, parallel, execution.packed_cache, batch.mask)
    carry = _embed(model.embed.stored, batch.ids.ravel(), model.config, execution.dtype, parallel)

    def lookup_for(stage: stages.Stage) -> Any:
        if stage.kind.executable == "moe" and batch.routed_experts is not None:
            return batch.routed_experts[:, :, stage.layer].reshape(batch.ids.size, -1)
        return lookups[stage.layer] if stage.kind.takes_lookup else None

    wanted = (stage for stage in model.stages() if stage.kind is not stages.capture_aux_hidden)
    for _, group in itertools.groupby(stages.by_executable(wanted), lambda stage: stage.layer):
        kinds, modules, own = zip(*((s.kind, s.modules, lookup_for(s)) for s in group), strict=True)
        carry, context = _layer(kinds)(modules, own, carry, context)
    return carry.input, context


@functools.cache
def _layer(kinds: tuple[stages.StageKind, ...]) -> Any:
    def layer(modules: Any, lookups: Any, carry: Carry, context: SequenceContext) -> Any:
        for kind, own, lookup in zip(kinds, modules, lookups, strict=True):
            carry, context = _run_stage(kind.run, own, carry, context, lookup)
        return carry, context

    return jax.checkpoint(layer, policy=jax.checkpoint_policies.save_only_these_names(TOP_K_CHOICE))


@functools.partial(jax.jit, static_argnums=0)
def _run_stage(
    run: stages.StageFunction, modules: Any, carry: Carry, context: SequenceContext, lookup: Any
) -> tuple[Carry, SequenceContext]:
    return run(modules, carry, context, lookup), context


@functools.partial(jax.jit, static_argnums=(4, 5))
def _logits(head: Linear, hidden: Array, ids: Array, _: None, backend: Backend, __: Any) -> Array:
    return head.in_float32(hidden, backend).reshape(*ids.shape, -1)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _following_logprobs(
    head: Linear,
    hidden: Float[Array, "tokens hidden"],
    ids: Int32[Array, "batch length"],
    temperature: Float32[Array, ""],
    backend: Backend,
    parallel: ParallelConfig,
) -> Float32[Array, "batch length"]:
    @jax.checkpoint
    def score(chunk: tuple[Array, Array]) -> Array:
        rows, following = chunk
        logits = head.in_float32(rows, backend) / temperature
        tokens = jnp.arange(logits.shape[1]) + vocab_start(parallel, logits.shape[1])
        own = all_reduce(parallel, jnp.where(tokens == following[:, None], logits, 0).sum(1))
        total = jax.nn.logsumexp(logits, 1)
        if parallel.tensor > 1:
            total = jax.nn.logsumexp(lax.all_gather(total, TENSOR), 0)
        return own - total

    size = largest_divisor(len(hidden), min(SCORED_AT_ONCE, len(hidden) // 2))
    chunks = hidden.reshape(-1, size, hidden.shape[1]), jnp.roll(ids, -1, 1).reshape(-1, size)
    return lax.map(score, chunks).reshape(ids.shape)
