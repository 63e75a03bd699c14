"""A step's forward pass, from its upload to the hidden states that are sampled from."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.profiler import TraceAnnotation
from jaxtyping import Array, Float, Int32

from flashjax.cache.layout import Cache
from flashjax.engine.runner.engram_prefetch import EngramPrefetcher
from flashjax.engine.runner.executables import StageProgram, run_calls
from flashjax.engine.runner.input_batch import Half, InputBatch
from flashjax.engine.runner.padding import bucket_for
from flashjax.engine.runner.prepare import Batch, Prepared, SamplerInputs, embed
from flashjax.engine.runner.slots import SlotLayout
from flashjax.engine.runner.trace_capture import watcher
from flashjax.engine.runner.weights import ModelWeights, StageWeights
from flashjax.model.context import Carry
from flashjax.model.paged_context import TokenMetadata
from flashjax.model.transformer import Transformer
from flashjax.runtime.dispatch import Upload
from sharding.mesh import Replicated, per_rank

# Steps of more rows are long enough to hide a launch for each stage. Like layers and the two halves
# then share their executables, which compile in about half the time.
_MOST_FUSED_ROWS = 1536


class Hidden(NamedTuple):
    """The last layer's output, normalised."""

    rows: Float[Array, "tokens hidden"]  # The encoder's, if the decoder ran none.
    to_sample: Float[Array, "capacity hidden"] | None
    sampler_inputs: SamplerInputs


class ForwardPass:
    """With fused layers it is two executables, as the embedding goes with the encoder."""

    def __init__(
        self, model: Transformer, layout: SlotLayout, buckets: Sequence[int], fused: bool
    ) -> None:
        config, execution = model.config, model.execution
        self._mesh, self._most_tokens = execution.mesh, buckets[-1]
        self._watcher = functools.partial(watcher, config=config, execution=execution)
        self.engram = EngramPrefetcher(config, model.engram_host)
        self.embed = embed.compiled(
            self._mesh,
            layout=layout,
            config=config,
            dtype=execution.dtype,
            parallel=self._mesh.parallel,
        )
        self._uploads: dict[int, Upload] = {}
        self._gather = _rows_to_sample.compiled(self._mesh)
        most = max(_MOST_FUSED_ROWS, layout.sampled_rows)
        self.most_fused_rows = bucket_for(min(most, buckets[-1]), buckets) if fused else 0
        self.encoder = StageProgram(model, "encoder", self.most_fused_rows)
        self.decoder = StageProgram(model, "decoder", self.most_fused_rows)
        self._whole_encoder = self.encoder.fused_with(_encoder, self.embed)
        self._whole_decoder = self.decoder.fused_with(_decoder, self._gather)

    def run(
        self, weights: ModelWeights, cache: Cache, state: Array, batch: InputBatch, images: Any
    ) -> Iterator[Cache | Hidden]:
        """Launch an executable for each item. Each is the latest KV cache, but for the last."""
        tables, size = self.engram.tables, batch.encoder.size
        inputs = _embed_inputs(weights, state, self._upload(batch), images)
        watch = self._watcher(batch.encoder.segments)
        device_ids: Callable[[], Any] = dict
        if self.encoder.is_one_executable(size) and not (tables or watch):
            with TraceAnnotation("encoder"):
                cache, carry, decoder, sampler = self._whole_encoder(
                    size, weights.encoder, cache, inputs
                )
            yield cache
        else:
            cache, carry, (encoder, decoder, sampler) = _embedded(self.embed, cache, inputs)
            if tables and any(batch.decode_rows):
                device_ids = functools.cache(
                    self._mesh.fetch_later(encoder.lookups | decoder.lookups)
                )
            yield cache
            read = self._reader(batch.encoder, batch, device_ids)
            if tables:
                self.engram.prefetch(batch.encoder.segments, self._most_tokens * self._mesh.data)
            stages = self.encoder.run(weights.encoder, cache, carry, encoder, read, watch)
            for cache, carry in _annotated("encoder", stages):  # noqa: B007
                yield cache

        if not batch.decoder.size:
            yield Hidden(carry.input, None, sampler)
            return
        if batch.decoder_sources is not None:
            padded = _pad(self._mesh, carry, decoder, size=self._most_tokens)
            carry, decoder = _take(self._mesh, *padded, batch.decoder_sources)
        watch = self._watcher(batch.decoder.segments)
        if self.decoder.is_one_executable(batch.decoder.size) and not watch:
            with TraceAnnotation("decoder"):
                cache, *hidden = self._whole_decoder(
                    batch.decoder.size, weights.decoder, cache, carry, decoder, sampler.rows
                )
            yield cache
        else:
            read = self._reader(batch.decoder, batch, device_ids) if decoder.lookups else None
            stages = self.decoder.run(weights.decoder, cache, carry, decoder, read, watch)
            for cache, carry in _annotated("decoder", stages):  # noqa: B007
                yield cache
            hidden = [carry.input, self._gather(carry.input, sampler.rows)]
        yield Hidden(hidden[0], hidden[1], sampler)

    def stage_inputs(
        self, weights: ModelWeights, cache: Cache, state: Any, batch: InputBatch, images: Any
    ) -> tuple[Carry, Prepared]:
        """The shapes of what the embedding gives. The arguments' arrays may be abstract too."""
        inputs = _embed_inputs(weights, state, self._mesh.abstract(batch.upload), images)
        shapes = jax.eval_shape(functools.partial(_embedded, self.embed), cache, inputs)
        carry, prepared = self._mesh.abstract(shapes[1:])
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
        size = batch.encoder.size
        carry, (encoder, decoder, sampler) = self.stage_inputs(weights, cache, state, batch, images)
        found: dict[Any, Callable[[], Any]] = {}
        if self.encoder.is_one_executable(size) and not self.engram.tables:
            whole = self._whole_encoder
            found[whole, size] = functools.partial(whole.lower, weights.encoder, cache, inputs)
        else:
            found |= self.encoder.lowerings(weights.encoder, cache, carry, encoder)
        if self.decoder.is_one_executable(size):
            whole = self._whole_decoder
            operands = weights.decoder, cache, carry, decoder, sampler.rows
            return found | {(whole, size): functools.partial(whole.lower, *operands)}
        return found | self.decoder.lowerings(weights.decoder, cache, carry, decoder)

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
    gather: Any,
    calls: Any,
    weights: StageWeights,
    cache: Cache,
    carry: Carry,
    batch: Batch,
    rows: Array,
) -> tuple[Cache, Array, Array]:
    cache, carry = run_calls(calls, weights, cache, carry, batch)
    return cache, carry.input, gather(carry.input, rows)


@per_rank()
def _rows_to_sample(
    hidden: Float[Array, "tokens hidden"], rows: Int32[Array, "capacity 3"]
) -> Float[Array, "capacity hidden"]:
    slot, _, row = rows.T
    return jnp.where(slot[:, None] >= 0, hidden[row], 0)  # The CPU's kernels skip zeros.


@per_rank()
def _pad(carry: Carry, batch: Batch, size: int) -> tuple[Carry, Any]:
    """Rows pass through a buffer of one size, which avoids a compile for each pair of buckets."""

    def pad(array: Array) -> Array:
        return jnp.pad(array, [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1))

    tokens, lookups = jax.tree.map(lambda by_rank: by_rank[0], batch)
    return jax.tree.map(pad, (carry, (tokens.T, lookups)))


@per_rank()
def _take(carry: Carry, inputs: Any, rows: Int32[Array, " size"]) -> tuple[Carry, Batch]:
    """A row of -1 is padding."""
    carry, (fields, lookups) = jax.tree.map(lambda a: a[jnp.maximum(rows, 0)], (carry, inputs))
    tokens = TokenMetadata(*jnp.where(rows >= 0, fields.T, 0))
    fields = jnp.stack(tokens._replace(position=jnp.where(rows >= 0, tokens.position, -1)))
    return carry, jax.tree.map(lambda array: array[None], Batch(fields, lookups))
