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
from flashjax.runtime.dispatch import BoundCall
from flashjax.runtime.xla_options import step_options
from pallas_kernels.backend import Backend
from sharding.context_parallel import joined
from sharding.mesh import BY_RANK, BY_TOKEN, ByToken, DeviceMesh, per_rank

_BY_LAYER = "pages", "windows", "open_groups"  # The fields of `Cache` that are dicts.
_MOST_QUEUED = 16  # Stages, on a mesh of CPU devices.
_STAGE_SPECS = BY_TOKEN, BY_RANK  # Of a stage's carry, and of its parts of the KV cache.


class StageCall(NamedTuple):
    """A stage without its weights."""

    function: Any  # Jitted. It returns the carry, and the parts of the KV cache that it uses.
    kind: StageKind
    structure: Any  # Of its modules.
    layer: int
    uses: tuple[tuple[str, str, int], ...]  # A field of LayerCache, and its field and key in Cache.


class Fused:
    """`function(*static, calls, weights, cache, *arguments)` as one executable for each size.

    It returns the cache first. Each array that passes in or out costs time at every launch, so only
    the parts of the KV cache that the calls use do.
    """

    def __init__(self, jitted: Any, calls: tuple[StageCall, ...]) -> None:
        self._jitted, self._call, self.calls = jitted, BoundCall(jitted), calls
        used = [(field, key) for call in calls for _, field, key in call.uses]
        self._keys = {name: {key for field, key in used if field == name} for name in _BY_LAYER}

    def __call__(self, size: int, weights: Any, cache: Cache, *arguments: Any) -> Any:
        part, *results = self._call(size, weights, self._part_of(cache), *arguments)
        merged = {name: getattr(cache, name) | getattr(part, name) for name in _BY_LAYER}
        return Cache(part.page_table, **merged), *results

    def lower(self, weights: Any, cache: Cache, *arguments: Any) -> Any:
        return self._jitted.lower(weights, self._part_of(cache), *arguments)

    def _part_of(self, cache: Cache) -> Cache:
        fields = ((name, getattr(cache, name), keys) for name, keys in self._keys.items())
        parts = {name: {key: field[key] for key in keys} for name, field, keys in fields}
        return Cache(cache.page_table, **parts)


class StageProgram:
    """The encoder, the decoder or the drafter, compiled. It takes its weights on each call."""

    def __init__(
        self, model: Transformer, part: str, most_fused_rows: float, mesh: DeviceMesh
    ) -> None:
        self.backend, self.mesh = model.execution.backend, mesh
        draft_block = model.config.dspark_block_size if part == "drafter" else 0
        compiled = functools.partial(_compiled_stage, self.backend, self.mesh, draft_block)
        calls, inner = [], []
        for kind, modules, layer, _ in stages_in(model, part):
            structure, uses = jax.tree.structure(modules), _uses(model.config, kind, layer)
            calls.append(StageCall(compiled(kind, structure, False), kind, structure, layer, uses))
            inner.append(calls[-1]._replace(function=compiled(kind, structure, True)))
        self.calls, self.inner_calls = tuple(calls), tuple(inner)  # The latter are for fusing.
        self._sliced: tuple[Any, dict[int, StageWeights]] = None, {}
        self._most_fused_rows = most_fused_rows * self.mesh.data
        # A stage that needs rows from the host starts an executable, so those before it can run.
        tables = model.engram_host.tables if model.engram_host else {}
        self._host_layers = {c.layer for c in calls if c.kind.takes_lookup and c.layer in tables}
        starts = (index for index, call in enumerate(calls) if not index or self._waits(call))
        self._groups = {
            start: self._fuse(run_calls, (), self.inner_calls[start:end], (BY_RANK, BY_TOKEN))
            for start, end in itertools.pairwise([*starts, len(calls)])
        }

    def is_one_executable(self, size: int) -> bool:
        return size * self.mesh.data <= self._most_fused_rows and not self._host_layers

    def fused_with(self, function: Callable[..., Any], *static: Any, out: Any) -> Fused:
        """All its stages, inside a function that does more. That takes `static` first."""
        return self._fuse(function, static, self.inner_calls, out)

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
        index, is_fused = 0, len(carry.pre) <= self._most_fused_rows and not watch
        while index < len(self.calls):
            call, count = self.calls[index], 1
            if not index % _MOST_QUEUED:
                self.mesh.drain_if_simulated(carry.pre)
            batch = self.with_host_rows(batch, call, read_rows)
            if is_fused:
                group, count = self._groups[index], len(self._groups[index].calls)
                part = _part_for(group.calls, batch)
                cache, carry = group(
                    len(carry.pre), self._slice(weights, index), cache, carry, part
                )
            elif watch:
                before, own = carry, weights[index : index + 1]
                copy = _copy(self.mesh, ByToken(carry))
                cache, carry = run_calls((call,), own, cache, copy, batch)
                modules = jax.tree.unflatten(call.structure, own[0])
                before, after = joined(self.mesh, before), joined(self.mesh, carry)
                watch(Stage(call.kind, modules, call.layer), before, after, batch)
            else:
                cache, carry = run_calls((call,), [weights[index]], cache, carry, batch)
            index += count
            yield cache, carry

    def lowerings(
        self, weights: StageWeights, cache: Cache, carry: Carry, batch: Batch
    ) -> dict[Any, Callable[[], Any]]:
        """A function that lowers each executable of `run`, under a key that tells them apart."""
        distinct: dict[Any, Callable[[], Any]] = {}
        for function, operands in self.launches(weights, cache, carry, batch):
            arrays, structure = jax.tree.flatten(operands)
            key = function, structure, *(array.shape for array in arrays)
            distinct[key] = functools.partial(function.lower, *operands)
        return distinct

    def launches(
        self, weights: StageWeights, cache: Cache, carry: Carry, batch: Batch
    ) -> Iterator[tuple[Any, tuple[Any, ...]]]:
        """Each function that `run` calls, and operands like its own."""
        if len(carry.pre) <= self._most_fused_rows:
            for start, group in self._groups.items():
                own = self._slice(weights, start)
                yield group, (own, cache, carry, _part_for(group.calls, batch))
        else:
            for call, leaves in zip(self.calls, weights, strict=True):
                yield call.function, operands_of(call, leaves, cache, carry, batch)

    def with_host_rows(
        self, batch: Batch, call: StageCall, read_rows: Callable[[int], Any] | None
    ) -> Batch:
        """With the call's rows of Engram, if it takes some from a table that is off the device."""
        if not (read_rows and self._waits(call)):
            return batch
        rows = self.mesh.put(read_rows(call.layer))
        return batch._replace(lookups=batch.lookups | {call.layer: rows})

    def _fuse(self, function: Any, static: Any, calls: tuple[StageCall, ...], out: Any) -> Fused:
        return Fused(_fused(function, static, calls, self.backend, self.mesh, out), calls)

    def _slice(self, weights: StageWeights, start: int) -> StageWeights:
        """A group's part. It stays the same object for as long as the whole does."""
        if weights is not self._sliced[0]:
            groups = self._groups.items()
            self._sliced = weights, {at: weights[at : at + len(own.calls)] for at, own in groups}
        return self._sliced[1][start]

    def _waits(self, call: StageCall) -> bool:
        return call.kind.takes_lookup and call.layer in self._host_layers


def _part_for(calls: Sequence[StageCall], batch: Batch) -> Batch:
    layers = [call.layer for call in calls if call.kind.takes_lookup]
    return Batch(batch.tokens, {layer: batch.lookups[layer] for layer in layers})


@functools.cache
def _fused(
    function: Callable[..., Any],
    static: Sequence[Any],
    calls: tuple[StageCall, ...],
    backend: Backend,
    mesh: DeviceMesh,
    out: Any,
) -> Any:
    def fused(*arguments: Any) -> Any:
        return function(*static, calls, *arguments)

    fused.__name__ = function.__name__.lstrip("_")
    return jax.jit(
        fused,
        donate_argnums=(1, 2) if function is run_calls else 1,  # Only that returns its carry.
        out_shardings=mesh.shardings(out),
        compiler_options=step_options(backend),
        keep_unused=True,
    )


@per_rank(out=BY_TOKEN)
def _copy(carry: ByToken) -> Carry:
    return jax.tree.map(jnp.copy, carry.value)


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
        modules: Any, owned: LayerCache, table: Array | None, own: ByToken, inputs: Any
    ) -> tuple[Carry, LayerCache]:
        cache, (fields, lookup) = jax.tree.map(
            lambda by_rank: by_rank[0], (owned._replace(page_table=table), inputs)
        )
        context = PagedContext(backend, TokenMetadata(*fields), cache, draft_block, mesh.parallel)
        carry = kind.run(modules, own.value, context, lookup)
        return carry, jax.tree.map(lambda a: a[None], context.cache._replace(page_table=None))

    def mapped(weights: list[Array], owned: Any, table: Any, carry: Carry, inputs: Any) -> Any:
        modules = jax.tree.unflatten(structure, weights)
        return mesh.map(stage, modules, owned, table, ByToken(carry), inputs, out=_STAGE_SPECS)

    mapped.__name__ = kind.executable
    if fused:
        return jax.jit(mapped)
    options = step_options(backend)
    return jax.jit(
        mapped,
        donate_argnums=(1, 3),
        out_shardings=mesh.shardings(_STAGE_SPECS),
        compiler_options=options,
        keep_unused=True,
    )


def run_calls(
    calls: tuple[StageCall, ...], weights: StageWeights, cache: Cache, carry: Carry, batch: Batch
) -> tuple[Cache, Carry]:
    # Fused routers each start from an empty record, since adding to one takes a launch a layer.
    record = carry.routed_experts if len(calls) > 1 else None
    entries: list[Any] = []
    for call, leaves in zip(calls, weights, strict=True):
        if record is not None:
            carry = carry._replace(routed_experts=record[:, :0])
        with jax.named_scope(f"layer_{call.layer}"):
            carry, owned = call.function(*operands_of(call, leaves, cache, carry, batch))
        entries.append(carry.routed_experts)
        for name, field, key in call.uses:
            cache = with_part(cache, field, key, getattr(owned, name))
    if record is not None:
        with jax.named_scope("record_routes"):
            record = jnp.concatenate([record, *entries], 1)[:, -record.shape[1] :]
        carry = carry._replace(routed_experts=record)
    return cache, carry


def with_part(cache: Cache, field: str, key: int, part: Any) -> Cache:
    return cache._replace(**{field: getattr(cache, field) | {key: part}})


def operands_of(
    call: StageCall, weights: list[Array], cache: Cache, carry: Carry, batch: Batch
) -> tuple[Any, ...]:
    owned = LayerCache(**{name: getattr(cache, field)[key] for name, field, key in call.uses})
    table = None if owned.pages is None else cache.page_table
    lookup = batch.lookups[call.layer] if call.kind.takes_lookup else None
    return weights, owned, table, carry, (batch.tokens, lookup)
