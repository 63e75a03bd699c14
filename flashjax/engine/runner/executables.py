"""The layers of a step, as compiled functions that update the KV cache in place.

With `fuse_layers`, as on a GPU, many stages share an executable. On a CPU a launch costs little, so
each stage is its own, and all the stages of one kind share one compile.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from flashjax.cache.layout import Cache
from flashjax.config import ModelConfig
from flashjax.engine.runner.prepare import Batch
from flashjax.engine.runner.trace_capture import Watcher
from flashjax.engine.runner.weights import StageWeights, stages_in
from flashjax.model.context import Carry
from flashjax.model.paged_context import LayerCache, PagedContext, TokenMetadata
from flashjax.model.stages import Stage, StageKind
from flashjax.model.transformer import Transformer
from flashjax.runtime.xla_options import compiler_options, options_for_layers
from pallas_kernels.backend import Backend
from sharding.mesh import BY_RANK, DeviceMesh, per_rank

_BY_LAYER = "pages", "windows", "open_groups"  # The fields of `Cache` that are dicts.


class _Call(NamedTuple):
    """A stage without its weights."""

    function: Any  # Jitted. It returns the carry, and the parts of the KV cache that it uses.
    kind: StageKind
    structure: Any  # Of its modules.
    layer: int
    uses: tuple[tuple[str, str, int], ...]  # A field of LayerCache, and its field and key in Cache.


class Fused:
    """`function(calls, weights, cache, *arguments)` as one executable. It returns the cache first.

    Each array that passes in or out costs time at every launch, so only the parts of the KV cache
    that the calls use do.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        calls: tuple[_Call, ...],
        backend: Backend,
        mesh: DeviceMesh,
        out: Any = BY_RANK,
    ) -> None:
        def fused(*arguments: Any) -> Any:
            return function(calls, *arguments)

        fused.__name__ = getattr(function, "func", function).__name__.lstrip("_")
        shardings = jax.tree.map(mesh.sharding, out) if mesh.devices else None
        self._jitted = jax.jit(
            fused,
            donate_argnums=1,
            out_shardings=shardings,
            compiler_options=options_for_layers(backend),
        )
        used = [(field, key) for call in calls for _, field, key in call.uses]
        self._keys = {name: {key for field, key in used if field == name} for name in _BY_LAYER}

    def __call__(self, weights: StageWeights, cache: Cache, *arguments: Any) -> Any:
        part, *results = self._jitted(weights, self._part_of(cache), *arguments)
        merged = {name: getattr(cache, name) | getattr(part, name) for name in _BY_LAYER}
        return Cache(part.page_table, **merged), *results

    def lower(self, weights: StageWeights, cache: Cache, *arguments: Any) -> Any:
        return self._jitted.lower(weights, self._part_of(cache), *arguments)

    def _part_of(self, cache: Cache) -> Cache:
        fields = ((name, getattr(cache, name), keys) for name, keys in self._keys.items())
        parts = {name: {key: field[key] for key in keys} for name, field, keys in fields}
        return Cache(cache.page_table, **parts)


class StageProgram:
    """The encoder, the decoder or the drafter, compiled. It takes its weights on each call."""

    def __init__(self, model: Transformer, part: str, fused: bool) -> None:
        self._backend, self._mesh = model.execution.backend, model.execution.mesh
        draft_block = model.config.dspark_block_size if part == "drafter" else 0
        self._compile = functools.partial(_compiled_stage, self._backend, self._mesh, draft_block)
        calls = []
        for kind, modules, layer, _ in stages_in(model, part):
            structure, uses = jax.tree.structure(modules), _uses(model.config, kind, layer)
            calls.append(_Call(self._compile(kind, structure, fused), kind, structure, layer, uses))
        self.calls, self._is_fused = tuple(calls), fused
        # A stage that needs rows from the host starts an executable, so those before it can run.
        tables = model.engram_host.tables if model.engram_host else {}
        self._host_layers = {c.layer for c in calls if c.kind.takes_lookup and c.layer in tables}
        starts = (i for i, call in enumerate(calls) if not (i and fused) or self._waits(call))
        self._groups = [slice(*pair) for pair in itertools.pairwise([*starts, len(calls)])]

    @property
    def can_be_one_executable(self) -> bool:
        return self._is_fused and not self._host_layers

    def fused_with(self, function: Callable[..., Any], *static: Any, out: Any = BY_RANK) -> Fused:
        """All its stages, inside a function that does more. That takes `static` first."""
        return _fused(function, static, self.calls, self._backend, self._mesh, out)

    def run(
        self,
        weights: StageWeights,
        cache: Cache,
        carry: Carry,
        batch: Batch,
        read_rows: Callable[[int], Any] | None = None,
        watch: Watcher | None = None,
    ) -> Iterator[tuple[Cache, Carry]]:
        """Launch an executable for each item. The KV cache and the carry are donated."""
        groups = [slice(i, i + 1) for i in range(len(self.calls))] if watch else self._groups
        for group in groups:
            first, own = self.calls[group.start], weights[group]
            if read_rows and self._waits(first):
                rows = self._mesh.put(read_rows(first.layer))
                batch = batch._replace(lookups=batch.lookups | {first.layer: rows})
            if watch:
                alone = first._replace(function=self._compile(first.kind, first.structure, False))
                cache, after = run_calls((alone,), own, cache, _copy(self._mesh, carry), batch)
                modules = jax.tree.unflatten(first.structure, own[0])
                watch(Stage(first.kind, modules, first.layer), carry, after, batch)
                carry = after
            elif self._is_fused:
                cache, carry = self._executable(group)(own, cache, carry, self._part(batch, group))
            else:
                cache, carry = run_calls((first,), own, cache, carry, batch)
            yield cache, carry

    def lowerings(
        self, weights: StageWeights, cache: Cache, carry: Carry, batch: Batch
    ) -> dict[Any, Callable[[], Any]]:
        """A function that lowers each executable of `run`, under a key that tells them apart."""
        distinct: dict[Any, Callable[[], Any]] = {}
        for group in self._groups:
            call, own = self.calls[group.start], weights[group]
            function, operands = call.function, _operands(call, own[0], cache, carry, batch)
            if self._is_fused:
                function, operands = (
                    self._executable(group),
                    (own, cache, carry, self._part(batch, group)),
                )
            leaves, structure = jax.tree.flatten(operands)
            key = function, structure, *(leaf.shape for leaf in leaves)
            distinct[key] = functools.partial(function.lower, *operands)
        return distinct

    def _waits(self, call: _Call) -> bool:
        return call.kind.takes_lookup and call.layer in self._host_layers

    def _executable(self, group: slice) -> Fused:
        return _fused(run_calls, (), self.calls[group], self._backend, self._mesh, BY_RANK)

    def _part(self, batch: Batch, group: slice) -> Batch:
        layers = (call.layer for call in self.calls[group] if call.kind.takes_lookup)
        return Batch(batch.tokens, {layer: batch.lookups[layer] for layer in layers})


@functools.cache
def _fused(function: Callable[..., Any], static: Sequence[Any], *others: Any) -> Fused:
    return Fused(functools.partial(function, *static), *others)


@per_rank()
def _copy(carry: Carry) -> Carry:
    return jax.tree.map(jnp.copy, carry)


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
    calls: tuple[_Call, ...], weights: StageWeights, cache: Cache, carry: Carry, batch: Batch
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
