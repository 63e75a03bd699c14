"""Capturing `LLM.trace`. Probes compute each value again, so the stages stay as they are."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from flashjax.config import ModelConfig
from flashjax.engine.runner.prepare import Batch
from flashjax.engine.runner.request_table import Segment
from flashjax.model.context import Carry
from flashjax.model.paged_context import LayerCache, PagedContext, TokenMetadata
from flashjax.model.stages import Stage
from flashjax.model.transformer import ExecutionConfig
from flashjax.trace import LayerTrace, MixTrace
from pallas_kernels.backend import Backend
from sharding.mesh import DeviceMesh, per_rank

_TRACES = "trace", "trace_with_residual"

type Watcher = Callable[[Stage, Carry, Carry, Batch], None]
"""Is shown each stage, with the carry before and after it."""


def watcher(
    segments: Sequence[Segment], config: ModelConfig, execution: ExecutionConfig
) -> Watcher | None:
    """For one half of a step, if any of its requests is being traced."""
    if not (traced := [segment for segment in segments if segment.request.capture in _TRACES]):
        return None
    keeps_residual = any(s.request.capture == "trace_with_residual" for s in traced)
    mesh, after_moe = execution.mesh, False
    static = {"backend": execution.backend, "mesh": mesh}

    def watch(stage: Stage, before: Carry, after: Carry, batch: Batch) -> None:
        nonlocal after_moe
        name, modules, layer = stage.kind.executable, stage.modules, stage.layer
        found: dict[str, Any] = {}
        if name == "engram":
            found["engram_gates"] = _gates(mesh, modules, before, batch, layer=layer, **static)
        elif name == "attention" and (ratio := config.role(layer).ratio):
            found["selected"] = np.maximum(mesh.fetch(before.topk_indices) * ratio, -1)
        elif name == "moe":
            routing = _routes(mesh, modules[0], before, batch, backend=execution.backend)
            found["experts"], found["expert_weights"] = routing
        elif name == "hyper_connection":
            mixes = _mixes(mesh, modules[0], before)
            found["moe_mixes" if after_moe else "attention_mixes"] = mixes
            if after_moe and keeps_residual:
                found["stream"] = mesh.fetch(after.residual).astype(np.float32)
        after_moe, found = name == "moe", mesh.fetch(found)
        for segment in traced:
            _write(segment, layer, found)

    return watch


def finished_traces(
    segments: Sequence[Segment], config: ModelConfig
) -> dict[int, list[LayerTrace]]:
    return {
        request.id: [
            LayerTrace(ratio=config.role(layer).ratio, **request.trace[layer])
            for layer in range(config.num_hidden_layers)
        ]
        for request, _, end, _ in segments
        if request.trace and end == len(request.token_ids)
    }


def _write(segment: Segment, layer: int, found: dict[str, Any]) -> None:
    """A request's arrays are filled in a segment at a time."""
    request, start, end, first_row = segment

    def fill(array: np.ndarray, rows: np.ndarray) -> None:
        array[start:end] = rows[first_row:][: end - start]

    arrays, length = request.trace.setdefault(layer, {}), len(request.token_ids)
    for name, rows in found.items():
        if name == "stream" and request.capture != "trace_with_residual":
            continue
        if name not in arrays:
            arrays[name] = jax.tree.map(lambda a: np.zeros((length, *a.shape[1:]), a.dtype), rows)
        jax.tree.map(fill, arrays[name], rows)


@per_rank()
def _gates(
    engram: Any, carry: Carry, batch: Batch, layer: int, backend: Backend, mesh: DeviceMesh
) -> Array:
    fields, lookup = jax.tree.map(lambda a: a[0], (batch.tokens, batch.lookups[layer]))
    context = PagedContext(backend, TokenMetadata(*fields), LayerCache(), parallel=mesh.parallel)
    gates, _ = engram.gated_value(carry.residual, lookup, context)
    return jnp.where(context.in_image[:, None], 0, gates)


@per_rank()
def _routes(router: Any, carry: Carry, batch: Batch, backend: Backend) -> tuple[Array, Array]:
    context = PagedContext(backend, TokenMetadata(*batch.tokens[0]), LayerCache())
    return router.route(carry.input, context)


@per_rank()
def _mixes(connection: Any, carry: Carry) -> MixTrace:
    return MixTrace(*connection.mixes(carry.residual))
