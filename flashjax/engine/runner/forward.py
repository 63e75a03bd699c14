"""A step's forward pass, from its upload to the hidden states that are sampled from."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.profiler import TraceAnnotation
from jaxtyping import Array, Float, Int32

from flashjax.cache.layout import Cache
from flashjax.engine.runner import hidden_states, trace_capture
from flashjax.engine.runner.decoder_rows import take_decoder_rows
from flashjax.engine.runner.engram_prefetch import EngramPrefetcher
from flashjax.engine.runner.executables import run_calls
from flashjax.engine.runner.host_experts.runner import HostExpertRunner
from flashjax.engine.runner.host_experts.stage_program import stage_program
from flashjax.engine.runner.input_batch import Half, InputBatch
from flashjax.engine.runner.padding import bucket_for, step_buckets
from flashjax.engine.runner.prepare import Batch, Prepared, SamplerInputs, embed
from flashjax.engine.runner.request_table import Segment
from flashjax.engine.runner.slots import SlotLayout
from flashjax.engine.runner.trace_capture import Watcher
from flashjax.engine.runner.weights import ModelWeights, StageWeights
from flashjax.model.context import Carry
from flashjax.model.transformer import Transformer
from flashjax.planning.limits import SchedulerConfig
from flashjax.runtime.dispatch import Upload
from sharding.context_parallel import joined
from sharding.mesh import BY_RANK, BY_TOKEN, DeviceMesh, Replicated, per_rank

# Steps of more rows are long enough to hide a launch for each stage. Like layers and the two halves
# then share their executables, which compile in about half the time.
_MOST_FUSED_ROWS = 1536


class Hidden(NamedTuple):
    """The last layer's output, normalised."""

    rows: Float[Array, "tokens hidden"]  # If the decoder ran none, it is only to wait for.
    to_sample: Float[Array, "capacity hidden"] | None
    sampler_inputs: SamplerInputs
    routed_experts: Int32[Array, "tokens layers top_k"] | None = None


class _Programs:
    """The compiled parts of a forward pass, for one way to shard it."""

    def __init__(
        self,
        model: Transformer,
        layout: SlotLayout,
        most_fused_rows: int,
        host_experts: HostExpertRunner | None,
        mesh: DeviceMesh,
    ) -> None:
        static = {"layout": layout, "config": model.config, "dtype": model.execution.dtype}
        self.mesh, self.embed = mesh, embed.compiled(mesh, parallel=mesh.parallel, **static)
        self.encoder = stage_program(model, "encoder", most_fused_rows, mesh, host_experts)
        self.decoder = stage_program(model, "decoder", most_fused_rows, mesh, host_experts)
        specs = BY_RANK, BY_TOKEN, BY_RANK, BY_RANK
        self.whole_encoder = self.encoder.fused_with(_encoder, self.embed, out=specs)
        self.whole_decoder = self.decoder.fused_with(_decoder, mesh, out=BY_RANK)


class ForwardPass:
    """With fused layers it is two executables, as the embedding goes with the encoder."""

    def __init__(
        self,
        model: Transformer,
        layout: SlotLayout,
        limits: SchedulerConfig,
        fused: bool,
        host_experts: HostExpertRunner | None,
    ) -> None:
        config, execution, mesh = model.config, model.execution, model.execution.mesh
        buckets = step_buckets(limits, mesh.parallel.tensor)
        self._mesh, self._most_tokens, self._is_large = mesh, buckets[-1], limits.is_large
        self._config, self._execution = config, execution
        self.engram = EngramPrefetcher(config, model.engram_host)
        self._uploads: dict[int, Upload] = {}
        most = max(_MOST_FUSED_ROWS, layout.sampled_rows)
        self.most_fused_rows = bucket_for(min(most, buckets[-1]), buckets) if fused else 0
        programs = functools.partial(_Programs, model, layout, self.most_fused_rows, host_experts)
        mesh = dataclasses.replace(mesh, parallel=limits.applied_to(mesh.parallel))
        self._small = self._large = programs(mesh)
        if limits.context_parallel_from:
            self._large = programs(mesh.for_large_steps)

    def programs(self, size: int) -> _Programs:
        """For a half of this batch bucket."""
        return self._large if self._is_large(size) else self._small

    def run(
        self, weights: ModelWeights, cache: Cache, state: Array, batch: InputBatch, images: Any
    ) -> Iterator[Cache | Hidden]:
        """Launch an executable for each item. Each is the latest KV cache, but for the last."""
        tables, size = self.engram.tables, batch.encoder.size
        first, second = self.programs(size), self.programs(batch.decoder.size)
        encoder_weights = weights.for_mesh(first.mesh).encoder
        inputs = _embed_inputs(weights, state, self._upload(batch), images)
        watch = self._watcher(batch.encoder.segments)
        device_ids: Callable[[], Any] = dict
        if first.encoder.is_one_executable(size) and not (tables or watch):
            with TraceAnnotation("encoder"):
                cache, carry, decoder, sampler = first.whole_encoder(
                    size, encoder_weights, cache, inputs
                )
            yield cache
        else:
            cache, carry, (encoder, decoder, sampler) = _embedded(first.embed, cache, inputs)
            if tables and any(batch.decode_rows):
                device_ids = functools.cache(
                    self._mesh.fetch_later(encoder.lookups | decoder.lookups)
                )
            yield cache
            read = self._reader(batch.encoder, batch, device_ids)
            if tables:
                self.engram.prefetch(batch.encoder.segments, self._most_tokens * self._mesh.data)
            stages = first.encoder.run(encoder_weights, cache, carry, encoder, read, watch)
            for cache, carry in _annotated("encoder", stages):  # noqa: B007
                yield cache

        if not batch.decoder.size:
            yield Hidden(carry.input, None, sampler)
            return
        if batch.decoder_sources is not None:
            carry, decoder = take_decoder_rows(
                first.mesh, second.mesh, carry, decoder, batch.decoder_sources, self._most_tokens
            )
        decoder_weights = weights.for_mesh(second.mesh).decoder
        watch = self._watcher(batch.decoder.segments)
        if second.decoder.is_one_executable(batch.decoder.size) and not watch:
            with TraceAnnotation("decoder"):
                cache, *hidden = second.whole_decoder(
                    batch.decoder.size, decoder_weights, cache, carry, decoder, sampler.rows
                )
            yield cache
        else:
            read = self._reader(batch.decoder, batch, device_ids) if decoder.lookups else None
            stages = second.decoder.run(decoder_weights, cache, carry, decoder, read, watch)
            for cache, carry in _annotated("decoder", stages):  # noqa: B007
                yield cache
            hidden = list(_hidden(second.mesh, carry, sampler.rows))
        yield Hidden(hidden[0], hidden[1], sampler, hidden[2])

    def stage_inputs(
        self, weights: ModelWeights, cache: Cache, state: Any, batch: InputBatch, images: Any
    ) -> tuple[Carry, Prepared]:
        """The shapes of what the embedding gives. The arguments' arrays may be abstract too."""
        inputs = _embed_inputs(weights, state, self._mesh.abstract(batch.upload), images)
        own = self.programs(batch.encoder.size)
        _, carry, prepared = jax.eval_shape(functools.partial(_embedded, own.embed), cache, inputs)
        carry, prepared = own.mesh.abstract(carry, BY_TOKEN), own.mesh.abstract(prepared)
        for half in prepared.encoder, prepared.decoder:
            for layer in half.lookups.keys() & self.engram.tables:
                rows = self.engram.reader(batch.encoder, batch.decode_rows, dict)(layer)
                half.lookups[layer] = self._mesh.abstract(rows)
        return carry, prepared

    def lowerings(
        self, weights: ModelWeights, cache: Cache, state: Any, batch: InputBatch, images: Any
    ) -> dict[Any, Callable[[], Any]]:
        """A function that lowers each executable with layers in it, under a key for each."""
        inputs = _embed_inputs(weights, state, self._mesh.abstract(batch.upload), images)
        own = self.programs(size := batch.encoder.size)
        weights = weights.for_mesh(own.mesh)
        carry, (encoder, decoder, sampler) = self.stage_inputs(weights, cache, state, batch, images)
        found: dict[Any, Callable[[], Any]] = {}
        if own.encoder.is_one_executable(size) and not self.engram.tables:
            whole = own.whole_encoder
            found[whole, size] = functools.partial(whole.lower, weights.encoder, cache, inputs)
        else:
            found |= own.encoder.lowerings(weights.encoder, cache, carry, encoder)
        if own.decoder.is_one_executable(size):
            whole = own.whole_decoder
            operands = weights.decoder, cache, carry, decoder, sampler.rows
            return found | {(whole, size): functools.partial(whole.lower, *operands)}
        return found | own.decoder.lowerings(weights.decoder, cache, carry, decoder)

    def _watcher(self, segments: Sequence[Segment]) -> Watcher | None:
        """For one half of a step, if any of its requests looks inside the layers."""
        if not any(segment.request.capture for segment in segments):
            return None
        tracing = trace_capture.watcher(segments, self._config, self._execution)
        capturing = hidden_states.watcher(segments, self._config, self._mesh)
        if not (tracing and capturing):
            return tracing or capturing

        def both(*shown: Any) -> None:
            tracing(*shown)
            capturing(*shown)

        return both

    def _upload(self, batch: InputBatch) -> Array:
        if upload := self._uploads.get(batch.encoder.size):
            return upload(batch.upload)
        self._uploads[batch.encoder.size] = Upload(first := self._mesh.put(batch.upload))
        return first

    def _reader(self, half: Half, batch: InputBatch, device_ids: Callable[[], Any]) -> Any:
        return (
            self.engram.reader(half, batch.decode_rows, device_ids) if self.engram.tables else None
        )


def _annotated[T](name: str, launches: Iterator[T]) -> Iterator[T]:
    """A profile shows the launches under this name, and not what the caller does between them."""
    while True:
        with TraceAnnotation(name):
            item = next(launches, None)
        if item is None:
            return
        yield item


def _embed_inputs(weights: ModelWeights, state: Array, upload: Any, images: Any) -> Any:
    return weights.embedding, Replicated(weights.hashing), Replicated(state), upload, images


def _embedded(embed: Any, cache: Cache, inputs: Any) -> tuple[Cache, Carry, Prepared]:
    embedding, hashing, *others = inputs
    table, carry, prepared = embed(embedding, hashing, cache.page_table, *others)
    return cache._replace(page_table=table), carry, prepared


def _encoder(
    embed: Any, calls: Any, weights: StageWeights, cache: Cache, inputs: Any
) -> tuple[Cache, Carry, Batch, SamplerInputs]:
    cache, carry, (encoder, decoder, sampler) = _embedded(embed, cache, inputs)
    return *run_calls(calls, weights, cache, carry, encoder), decoder, sampler


def _decoder(
    mesh: DeviceMesh,
    calls: Any,
    weights: StageWeights,
    cache: Cache,
    carry: Carry,
    batch: Batch,
    rows: Array,
) -> tuple[Cache, Array, Array, Array]:
    cache, carry = run_calls(calls, weights, cache, carry, batch)
    return cache, *_hidden(mesh, carry, rows)


def _hidden(mesh: DeviceMesh, carry: Carry, rows: Array) -> tuple[Array, Array, Array]:
    assert carry.routed_experts is not None
    hidden, routed_experts = joined(mesh, (carry.input, carry.routed_experts))
    return hidden, _rows_to_sample(mesh, hidden, rows), routed_experts


@per_rank()
def _rows_to_sample(
    hidden: Float[Array, "tokens hidden"], rows: Int32[Array, "capacity 3"]
) -> Float[Array, "capacity hidden"]:
    slot, _, row = rows.T
    return jnp.where(slot[:, None] >= 0, hidden[row], 0)  # The CPU's kernels skip zeros.
