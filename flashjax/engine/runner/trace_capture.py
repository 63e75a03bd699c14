"""Recording what a step does. Probes work it out again, so the stages stay as they are."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from flashjax.config import ModelConfig
from flashjax.engine.runner.input_batch import Batch, first_rows
from flashjax.engine.scheduler.scheduler import ScheduledRequest
from flashjax.model import stages
from flashjax.model.context import Carry
from flashjax.model.paged_context import LayerCache, PagedContext, TokenMetadata
from flashjax.model.stages import Stage
from flashjax.model.transformer import Transformer
from flashjax.trace import LayerTrace, MixTrace
from pallas_kernels.backend import Backend
from sharding.mesh import DeviceMesh, per_rank

type Watcher = Callable[[Stage, Carry, Carry, Batch], None]
"""Is shown each stage, with the carry before and after it."""


class Recording:
    """One request's arrays, filled in a chunk at a time."""

    def __init__(self, config: ModelConfig, length: int, keeps_stream: bool) -> None:
        self._config, self._length, self.keeps_stream = config, length, keeps_stream
        self._layers: list[dict[str, Any]] = [{} for _ in range(config.num_hidden_layers)]

    def write(
        self, layer: int, found: dict[str, Any], chunk: ScheduledRequest, first_row: int
    ) -> None:
        def fill(whole: np.ndarray, rows: np.ndarray) -> None:
            whole[chunk.start : chunk.end] = rows[first_row:][: chunk.end - chunk.start]

        arrays = self._layers[layer]
        for name, rows in found.items():
            if name == "stream" and not self.keeps_stream:
                continue
            if name not in arrays:
                arrays[name] = jax.tree.map(
                    lambda a: np.zeros((self._length, *a.shape[1:]), a.dtype), rows
                )
            jax.tree.map(fill, arrays[name], rows)

    def layers(self) -> list[LayerTrace]:
        return [
            LayerTrace(ratio=self._config.role(layer).ratio, **arrays)
            for layer, arrays in enumerate(self._layers)
        ]


def watcher(chunks: Sequence[ScheduledRequest], size: int, model: Transformer) -> Watcher | None:
    """For one half of a step, if any of its requests is being traced."""
    if not any(chunk.request.recording for chunk in chunks):
        return None
    traced = [
        (chunk.request.recording, chunk, first)
        for chunk, first in zip(chunks, first_rows(chunks, size), strict=True)
        if chunk.request.recording
    ]
    config, mesh, after_moe = model.config, model.execution.mesh, False
    static = {"backend": model.execution.backend, "mesh": mesh}

    def watch(stage: Stage, before: Carry, after: Carry, batch: Batch) -> None:
        nonlocal after_moe
        run, modules, layer = stage
        found: dict[str, Any] = {}
        if run is stages.engram:
            found["engram_gates"] = _gates(mesh, modules, before, batch, layer=layer, **static)
        elif run is stages.attend and (ratio := config.role(layer).ratio):
            found["selected"] = np.maximum(mesh.fetch(before.topk_indices) * ratio, -1)
        elif run is stages.feed_forward:
            found["experts"], found["expert_weights"] = _routes(
                mesh, modules, before, batch, **static
            )
        elif run is stages.hyper_connection:
            found["moe_mixes" if after_moe else "attention_mixes"] = _mixes(
                mesh, modules[0], before
            )
            if after_moe and any(recording.keeps_stream for recording, _, _ in traced):
                found["stream"] = mesh.fetch(after.residual).astype(np.float32)
        after_moe, found = run is stages.feed_forward, mesh.fetch(found)
        for recording, chunk, first in traced if found else ():
            recording.write(layer, found, chunk, first)

    return watch


@per_rank()
def _gates(
    engram: Any, carry: Carry, batch: Batch, layer: int, backend: Backend, mesh: DeviceMesh
) -> Array:
    fields, lookup = jax.tree.map(lambda a: a[0], (batch.tokens, batch.lookups[layer]))
    context = PagedContext(backend, TokenMetadata(*fields), LayerCache(), parallel=mesh.parallel)
    gates, _ = engram.gated_value(carry.residual, lookup, context)
    return jnp.where(context.in_image[:, None], 0, gates)


@per_rank()
def _routes(
    moe: Any, carry: Carry, batch: Batch, backend: Backend, mesh: DeviceMesh
) -> tuple[Array, Array]:
    context = PagedContext(
        backend, TokenMetadata(*batch.tokens[0]), LayerCache(), parallel=mesh.parallel
    )
    return moe.gate.route(carry.input, context)


@per_rank()
def _mixes(connection: Any, carry: Carry) -> MixTrace:
    return MixTrace(*connection.mixes(carry.residual))
