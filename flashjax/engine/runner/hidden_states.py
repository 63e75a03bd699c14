"""Capturing `LLM.hidden_states`."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32

from flashjax.config import ModelConfig
from flashjax.engine.runner.request_table import Segment
from flashjax.engine.runner.trace_capture import Watcher
from flashjax.engine.step import HiddenStates
from flashjax.model.context import Carry
from flashjax.model.stages import Stage
from sharding.mesh import DeviceMesh, per_rank


def watcher(segments: Sequence[Segment], config: ModelConfig, mesh: DeviceMesh) -> Watcher | None:
    """For one half of a step, if any of its requests wants a layer before the last."""
    layers = {layer for segment in segments for layer in _layers_of(segment)}
    if not (layers := layers - {config.num_hidden_layers - 1}):
        return None
    after_moe = False

    def watch(stage: Stage, _: Carry, after: Carry, __: object) -> None:
        nonlocal after_moe
        if after_moe and stage.layer in layers:
            _write(segments, stage.layer, mesh.fetch(_mean_of_copies(mesh, after.residual)))
        after_moe = stage.kind.executable == "moe"

    return watch


def finished(
    segments: Sequence[Segment],
    last: Float[Array, "tokens hidden"],
    config: ModelConfig,
    mesh: DeviceMesh,
) -> dict[int, Float32[np.ndarray, "layers tokens hidden"]]:
    """By request id. The last layer's rows are those that the head reads, and need no watcher."""
    if any((layer := config.num_hidden_layers - 1) in _layers_of(each) for each in segments):
        _write(segments, layer, np.asarray(mesh.fetch(last)))
    return {
        request.id: request.hidden_states
        for request, _, end, _ in segments
        if request.hidden_states is not None and end == len(request.token_ids)
    }


def _layers_of(segment: Segment) -> tuple[int, ...]:
    capture = segment.request.capture
    return capture.layers if isinstance(capture, HiddenStates) else ()


def _write(segments: Sequence[Segment], layer: int, rows: np.ndarray) -> None:
    for segment in segments:
        (request, start, end, first), layers = segment, _layers_of(segment)
        if layers and request.hidden_states is None:
            shape = len(layers), len(request.token_ids), rows.shape[1]
            request.hidden_states = np.zeros(shape, np.float32)
        for index in (index for index, own in enumerate(layers) if own == layer):
            request.hidden_states[index, start:end] = rows[first : first + end - start]


@per_rank()
def _mean_of_copies(residual: Float[Array, "tokens copies hidden"]) -> Array:
    return residual.astype(jnp.float32).mean(1)
