"""The layers of a step, as compiled functions that update the cache in place.

On a GPU the encoder and the decoder are one executable each. On a CPU, where a launch costs little
beside the work, each stage is its own, and all the stages of one kind share a single compile.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int32

from flashjax.cache.layout import Cache
from flashjax.config import ModelConfig
from flashjax.engine.runner.input_batch import Batch
from flashjax.engine.runner.trace_capture import Watcher
from flashjax.model import dspark, stages
from flashjax.model.context import Carry
from flashjax.model.paged_context import LayerCache, PagedContext, TokenMetadata
from flashjax.model.stages import Stage
from flashjax.model.transformer import Transformer
from flashjax.runtime.xla_options import compiler_options, options_for_layers
from pallas_kernels.backend import Backend
from pallas_kernels.norm_rope_store.reference import scatter
from sharding.mesh import DeviceMesh, per_rank

# What a profile calls each stage's executable.
_PARTS: dict[Callable[..., Carry], str] = {
    stages.engram: "engram",
    stages.input_norm: "enter",
    stages.compress: "compressor",
    stages.select: "indexer",
    stages.attend: "attention",
    stages.feed_forward: "moe",
    stages.hyper_connection: "hyper_connection",
    dspark.project_aux_hidden: "draft_context",
    dspark.write_draft_kv: "draft_window",
}


class _Call(NamedTuple):
    """A stage without its weights."""

    function: Any  # Jitted. It returns the carry, and the parts of the cache that it uses.
    layer: int
    takes_lookup: bool
    uses: tuple[tuple[str, str, int], ...]  # A field of LayerCache, and its field and key in Cache.


class StageProgram:
    """A run of stages. With `draft_block`, its chunks are blocks of that many drafts."""

    def __init__(
        self, run: Sequence[Stage], model: Transformer, fused: bool, draft_block: int = 0
    ) -> None:
        self._stages, self._model, self.fused = run, model, fused
        self._mesh = model.execution.mesh
        calls, self.weights = [], []
        backend, mesh = model.execution.backend, model.execution.mesh
        for stage in run:
            leaves, structure = jax.tree.flatten(stage.modules)
            function = _compiled_stage(stage.run, structure, backend, mesh, fused, draft_block)
            takes_lookup = stage.run is stages.engram
            calls.append(_Call(function, stage.layer, takes_lookup, _uses(model.config, stage)))
            self.weights.append(leaves)
        self.calls = tuple(calls)
        self.run: Any = _fused_calls(mesh, backend) if fused else run_calls

    def __call__(
        self, cache: Cache, carry: Carry, batch: Batch, watch: Watcher | None = None
    ) -> tuple[Cache, Carry]:
        """The cache and the carry that are passed in are used up."""
        if watch is None:
            return self.run(self.calls, self.weights, cache, carry, batch)
        apart = StageProgram(self._stages, self._model, fused=False) if self.fused else self
        for stage, call, weights in zip(self._stages, apart.calls, apart.weights, strict=True):
            cache, after = run_calls((call,), [weights], cache, _copy(self._mesh, carry), batch)
            watch(stage, carry, after, batch)
            carry = after
        return cache, carry

    def executables(self, cache: Cache, carry: Carry, batch: Batch) -> list[Callable[[], Any]]:
        """For each one that such a call runs, a function that lowers it."""
        if self.fused:
            return [
                functools.partial(self.run.lower, self.calls, self.weights, cache, carry, batch)
            ]
        distinct = {}
        for call, weights in zip(self.calls, self.weights, strict=True):
            operands = _operands(call, weights, cache, carry, batch)
            leaves, structure = jax.tree.flatten(operands)
            key = call.function, structure, *(leaf.shape for leaf in leaves)
            distinct[key] = functools.partial(call.function.lower, *operands)
        return list(distinct.values())


class ForwardExecutables:
    def __init__(self, model: Transformer, block_size: int, fused: bool) -> None:
        mesh, dtype = model.execution.mesh, model.execution.dtype
        self._embed = _embed.compiled(
            mesh, block_size=block_size, config=model.config, dtype=dtype, mesh=mesh
        )
        self._embedding = model.embed.weight
        run = model.stages() + (model.drafter.context_stages() if model.drafter else [])
        border = max((i + 1 for i, s in enumerate(run) if s.run is stages.compress), default=0)
        self.encoder, self.decoder = (
            StageProgram(half, model, fused) for half in (run[:border], run[border:])
        )

    def embed(self, cache: Cache, batch: Batch) -> tuple[Cache, Carry]:
        table, carry = self._embed(self._embedding, cache.page_table, batch.tokens)
        return cache._replace(page_table=table), carry


def take_rows(
    mesh: DeviceMesh, carry: Carry, rows: Int32[np.ndarray, " size"], largest: int
) -> Carry:
    """By way of a buffer of one size, so that the two halves' sizes compile apart."""
    return _take(mesh, _pad(mesh, carry, size=largest), rows)


@per_rank()
def _copy(carry: Carry) -> Carry:
    return jax.tree.map(jnp.copy, carry)


@per_rank()
def _pad(carry: Carry, size: int) -> Carry:
    return jax.tree.map(lambda a: jnp.pad(a, [(0, size - len(a))] + [(0, 0)] * (a.ndim - 1)), carry)


@per_rank()
def _take(carry: Carry, rows: Int32[Array, " size"]) -> Carry:
    return jax.tree.map(lambda array: array[rows], carry)


@per_rank(donate_argnums=1)
def _embed(
    embedding: nnx.Variable[Array],
    page_table: Int32[Array, "ranks slots pages"],
    fields: Int32[Array, "ranks fields tokens"],
    block_size: int,
    config: ModelConfig,
    dtype: str,
    mesh: DeviceMesh,
) -> tuple[Array, Carry]:
    """Each token also enters its own page in the table, so the host never sends the table."""
    tokens = TokenMetadata(*fields[0])
    opens_page = (tokens.position >= 0) & (tokens.page >= 0) & (tokens.position % block_size == 0)
    entry = tokens.slot * page_table.shape[2] + tokens.position // block_size
    table = scatter(page_table[0], jnp.where(opens_page, entry, -1), tokens.page)
    return table[None], stages.embed(embedding[...], tokens.id, config, dtype, mesh.parallel)


def _uses(config: ModelConfig, stage: Stage) -> tuple[tuple[str, str, int], ...]:
    uses, layer, source = [], stage.layer, config.kv_source(stage.layer)
    if stage.run in (stages.attend, dspark.write_draft_kv):
        uses.append(("window", "windows", layer))
    if stage.run in (stages.compress, stages.select, stages.attend) and source is not None:
        uses.append(("pages", "pages", source))
    if stage.run is stages.compress and config.role(layer).ratio > 1:
        uses.append(("open_groups", "open_groups", layer))
    return tuple(uses)


@functools.cache
def _compiled_stage(
    run: Callable[..., Carry],
    structure: Any,
    backend: Backend,
    mesh: DeviceMesh,
    fused: bool,
    draft_block: int,
) -> Any:
    def stage(
        modules: Any, owned: LayerCache, table: Array | None, carry: Carry, inputs: Any
    ) -> tuple[Carry, LayerCache]:
        cache, (fields, lookup) = jax.tree.map(
            lambda by_rank: by_rank[0], (owned._replace(page_table=table), inputs)
        )
        context = PagedContext(backend, TokenMetadata(*fields), cache, draft_block, mesh.parallel)
        carry = run(modules, carry, context, lookup)
        return carry, jax.tree.map(lambda a: a[None], context.cache._replace(page_table=None))

    def mapped(weights: list[Array], *arrays: Any) -> Any:
        return mesh.map(stage, jax.tree.unflatten(structure, weights), *arrays)

    mapped.__name__ = _PARTS.get(run, run.__name__)
    if fused:
        return jax.jit(mapped)
    options = compiler_options(backend)
    return jax.jit(
        mapped,
        donate_argnums=(1, 3),
        out_shardings=mesh.by_rank,
        compiler_options=options,
        keep_unused=True,
    )


def run_calls(
    calls: tuple[_Call, ...], weights: list[list[Array]], cache: Cache, carry: Carry, batch: Batch
) -> tuple[Cache, Carry]:
    for call, leaves in zip(calls, weights, strict=True):
        with jax.named_scope(f"layer_{call.layer}"):
            carry, owned = call.function(*_operands(call, leaves, cache, carry, batch))
        for name, field, key in call.uses:
            cache = cache._replace(**{field: getattr(cache, field) | {key: getattr(owned, name)}})
    return cache, carry


def _operands(
    call: _Call, weights: list[Array], cache: Cache, carry: Carry, batch: Batch
) -> tuple[Any, ...]:
    owned = LayerCache(**{name: getattr(cache, field)[key] for name, field, key in call.uses})
    table = None if owned.pages is None else cache.page_table
    lookup = batch.lookups[call.layer] if call.takes_lookup else None
    return weights, owned, table, carry, (batch.tokens, lookup)


@functools.cache
def _fused_calls(mesh: DeviceMesh, backend: Backend) -> Any:
    return jax.jit(
        run_calls,
        static_argnums=0,
        donate_argnums=2,
        out_shardings=mesh.by_rank,
        compiler_options=options_for_layers(backend),
    )
