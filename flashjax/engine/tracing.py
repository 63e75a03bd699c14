"""Recording what a step does. Probes work it out again, so the stages stay as they are."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from flashjax.config import ModelConfig
from flashjax.engine.batch import Batch, first_rows
from flashjax.engine.scheduler import Chunk
from flashjax.model import stages
from flashjax.model.context import Carry
from flashjax.model.hyper import collapse
from flashjax.model.paged import LayerCache, PagedContext, Tokens
from flashjax.model.stages import Stage
from flashjax.trace import LayerTrace, MixTrace
from pallas_kernels.backend import Backend

type Watcher = Callable[[Stage, Carry, Carry, Batch], None]
"""Is shown each stage, with the carry before and after it."""


class Recording:
    """One request's arrays, filled in a chunk at a time."""

    def __init__(self, config: ModelConfig, length: int, keeps_stream: bool) -> None:
        self._config, self._length, self.keeps_stream = config, length, keeps_stream
        self._layers: list[dict[str, Any]] = [{} for _ in range(config.num_hidden_layers)]

    def write(self, layer: int, found: dict[str, Any], chunk: Chunk, first_row: int) -> None:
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


def watcher(chunks: Sequence[Chunk], config: ModelConfig, backend: Backend) -> Watcher | None:
    """For one half of a step, if any of its requests is being traced."""
    traced = [
        (chunk.request.recording, chunk, first)
        for chunk, first in zip(chunks, first_rows(chunks), strict=True)
        if chunk.request.recording
    ]
    after_moe = False

    def watch(stage: Stage, before: Carry, after: Carry, batch: Batch) -> None:
        nonlocal after_moe
        run, modules, layer = stage
        found: dict[str, Any] = {}
        if run is stages.recall:
            found["engram_gates"] = _gates(modules, before, batch, layer, backend)
        elif run is stages.attend and (ratio := config.role(layer).ratio):
            found["selected"] = np.maximum(np.asarray(before.groups) * ratio, -1)
        elif run is stages.feed_forward:
            found["experts"], found["expert_weights"] = _routes(modules, before, batch, backend)
        elif run is stages.connect:
            found["moe_mixes" if after_moe else "attention_mixes"] = _mixes(modules, before)
            if after_moe and any(recording.keeps_stream for recording, _, _ in traced):
                found["stream"] = np.asarray(after.stream, np.float32)
        after_moe, found = run is stages.feed_forward, jax.device_get(found)
        for recording, chunk, first in traced if found else ():
            recording.write(layer, found, chunk, first)

    return watch if traced else None


@functools.partial(jax.jit, static_argnums=(3, 4))
def _gates(engram: Any, carry: Carry, batch: Batch, layer: int, backend: Backend) -> Array:
    fields, lookup = jax.tree.map(lambda a: a[0], (batch.tokens, batch.lookups[layer]))
    gates, _ = engram.gated_value(carry.stream, lookup, backend)
    return jnp.where(Tokens(*fields).in_image[:, None], 0, gates)


@functools.partial(jax.jit, static_argnums=3)
def _routes(modules: Any, carry: Carry, batch: Batch, backend: Backend) -> tuple[Array, Array]:
    norm, moe = modules
    context = PagedContext(backend, Tokens(*batch.tokens[0]), LayerCache())
    return moe.gate.route(norm(collapse(carry)), context)


@jax.jit
def _mixes(connection: Any, carry: Carry) -> MixTrace:
    return MixTrace(*connection.mixes(carry.stream))
