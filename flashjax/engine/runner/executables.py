"""The layers of a step, as compiled functions that update the KV cache in place.

With `fuse_layers`, as on a GPU, the encoder and the decoder are one executable each. On a CPU a
launch costs little, so each stage is its own, and all the stages of one kind share one compile.
"""

import functools
from collections.abc import Callable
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
from flashjax.engine.runner.weights import ModelWeights, stages_in
from flashjax.model import stages
from flashjax.model.context import Carry
from flashjax.model.paged_context import LayerCache, PagedContext, TokenMetadata
from flashjax.model.stages import Stage, StageKind
from flashjax.model.transformer import Transformer
from flashjax.runtime.xla_options import compiler_options, options_for_layers
from pallas_kernels.backend import Backend
from pallas_kernels.norm_rope_store.reference import scatter
from sharding.mesh import DeviceMesh, per_rank


class _Call(NamedTuple):
    """A stage without its weights."""

    function: Any  # Jitted. It returns the carry, and the parts of the KV cache that it uses.
    kind: StageKind
    structure: Any  # Of its modules.
    layer: int
    uses: tuple[tuple[str, str, int], ...]  # A field of LayerCache, and its field and key in Cache.


class StageProgram:
    """The encoder, the decoder or the drafter, compiled. It takes its weights on each call."""

    def __init__(self, model: Transformer, part: str, fused: bool) -> None:
        self.part, self._fused = part, fused
        backend, self._mesh = model.execution.backend, model.execution.mesh
        draft_block = model.config.dspark_block_size if part == "drafter" else 0
        self._compile = functools.partial(_compiled_stage, backend, self._mesh, draft_block)
        calls = []
        for kind, modules, layer, _ in stages_in(model, part):
            structure, uses = jax.tree.structure(modules), _uses(model.config, kind, layer)
            calls.append(_Call(self._compile(kind, structure, fused), kind, structure, layer, uses))
        self.calls = tuple(calls)
        self.run: Any = _fused_calls(self._mesh, backend) if fused else run_calls

    def __call__(
        self,
        weights: ModelWeights,
        cache: Cache,
        carry: Carry,
        batch: Batch,
        watch: Watcher | None = None,
    ) -> tuple[Cache, Carry]:
        """The KV cache and the carry are donated."""
        own = getattr(weights, self.part)
        if watch is None:
            return self.run(self.calls, own, cache, carry, batch)
        for call, leaves in zip(self.calls, own, strict=True):
            alone = call._replace(function=self._compile(call.kind, call.structure, False))
            cache, after = run_calls((alone,), [leaves], cache, _copy(self._mesh, carry), batch)
            modules = jax.tree.unflatten(call.structure, leaves)
            watch(Stage(call.kind, modules, call.layer), carry, after, batch)
            carry = after
        return cache, carry

    def executables(
        self, weights: ModelWeights, cache: Cache, carry: Carry, batch: Batch
    ) -> list[Callable[[], Any]]:
        """For each one that such a call runs, a function that lowers it."""
        own, distinct = getattr(weights, self.part), {}
        if self._fused:
            return [functools.partial(self.run.lower, self.calls, own, cache, carry, batch)]
        for call, arrays in zip(self.calls, own, strict=True):
            operands = _operands(call, arrays, cache, carry, batch)
            leaves, structure = jax.tree.flatten(operands)
            key = call.function, structure, *(leaf.shape for leaf in leaves)
            distinct[key] = functools.partial(call.function.lower, *operands)
        return list(distinct.values())


class ForwardExecutables:
    def __init__(self, model: Transformer, block_size: int, fused: bool) -> None:
        mesh, dtype = model.execution.mesh, model.execution.dtype
        # From the embedding, the page table and a batch's tokens, to the new table and a carry.
        self.embed = _embed.compiled(
            mesh, block_size=block_size, config=model.config, dtype=dtype, mesh=mesh
        )
        self.encoder = StageProgram(model, "encoder", fused)
        self.decoder = StageProgram(model, "decoder", fused)


def take_rows(
    mesh: DeviceMesh, carry: Carry, rows: Int32[np.ndarray, " size"], largest: int
) -> Carry:
    """By way of a buffer of one size, which avoids a compile for each pair of buckets."""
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
    """A page's first token also writes the page's id to the page table (vLLM's `block_table`)."""
    tokens = TokenMetadata(*fields[0])
    opens_page = (tokens.position >= 0) & (tokens.page >= 0) & (tokens.position % block_size == 0)
    entry = tokens.slot * page_table.shape[2] + tokens.position // block_size
    table = scatter(page_table[0], jnp.where(opens_page, entry, -1), tokens.page)
    return table[None], stages.embed(embedding[...], tokens.id, config, dtype, mesh.parallel)


def _uses(config: ModelConfig, kind: StageKind, layer: int) -> tuple[tuple[str, str, int], ...]:
    """Of the parts that its kind names, those that this layer has."""
    places = {
        "window": ("windows", layer),
        "pages": ("pages", config.kv_source(layer)),
        "open_groups": ("open_groups", layer if config.role(layer).ratio > 1 else None),
    }
    named = ((part, *places[part]) for part in kind.cache_parts)
    return tuple((part, field, key) for part, field, key in named if key is not None)


@functools.cache
def _compiled_stage(
    backend: Backend,
    mesh: DeviceMesh,
    draft_block: int,
    kind: StageKind,
    structure: Any,
    fused: bool,
) -> Any:
    def stage(
        modules: Any, owned: LayerCache, table: Array | None, carry: Carry, inputs: Any
    ) -> tuple[Carry, LayerCache]:
        cache, (fields, lookup) = jax.tree.map(
            lambda by_rank: by_rank[0], (owned._replace(page_table=table), inputs)
        )
        context = PagedContext(backend, TokenMetadata(*fields), cache, draft_block, mesh.parallel)
        carry = kind.run(modules, carry, context, lookup)
        return carry, jax.tree.map(lambda a: a[None], context.cache._replace(page_table=None))

    def mapped(weights: list[Array], *arrays: Any) -> Any:
        return mesh.map(stage, jax.tree.unflatten(structure, weights), *arrays)

    mapped.__name__ = kind.executable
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
    lookup = batch.lookups[call.layer] if call.kind.takes_lookup else None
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
