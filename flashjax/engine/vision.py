"""Running the vision tower, and putting its vectors in place of a step's placeholders."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from flashjax.engine.batch import bucket_for, buckets, first_rows
from flashjax.engine.scheduler import Chunk
from flashjax.inputs.images import Grid, Span
from flashjax.model.context import Carry
from flashjax.model.transformer import Transformer
from flashjax.model.vision import Aligner, Patches
from pallas_kernels.backend import Backend

_START, _NEWLINE, _END, _FIRST_CELL = range(4)  # Rows of the table that a span is drawn from.


class ImageEncoder:
    def __init__(self, model: Transformer) -> None:
        assert model.config.vision is not None
        self._model, self._config = model, model.config.vision
        config = self._config
        most = config.max_image_tokens * config.downsample_ratio**2
        least = min(config.min_pixels // config.patch_size**2, most)
        self.sizes = [size for size in buckets(most) if size >= least]
        self._open: dict[int, tuple[Span, Array]] = {}  # By slot: a span that a chunk ended in.

    def paste(self, carry: Carry, chunks: Sequence[Chunk]) -> Carry:
        for (request, start, end), first in zip(chunks, first_rows(chunks), strict=True):
            kept = self._open.pop(request.slot, None)
            for span in request.spans_in(start, end):
                vectors = kept[1] if kept and kept[0] is span else self.encode(span)
                positions = np.arange(max(span.start, start), min(span.end, end))
                source = np.full(len(carry.stream), -1, np.int32)
                source[first + positions - start] = positions - span.start
                carry = carry._replace(stream=_paste(carry.stream, vectors, source))
                if span.end > end:
                    self._open[request.slot] = span, vectors
        return carry

    @functools.partial(jax.profiler.annotate_function, name="vision")
    def encode(self, span: Span) -> Float[Array, "max_image_tokens hidden"]:
        return span_vectors(self._model, jax.device_put(self.patches(span)), self.layout(span.grid))

    def warm_up(self, carries: Sequence[Carry]) -> None:
        for size in self.sizes:
            blank = jax.device_put(self.blank(size))
            vectors = span_vectors(self._model, blank, self.layout(Grid(1, 1, 1, 1)))
        for carry in carries:
            _paste(carry.stream, vectors, np.zeros(len(carry.stream), np.int32))

    def patches(self, span: Span) -> Patches:
        grid, ratio = span.grid, self._config.downsample_ratio
        count = grid.patch_rows * grid.patch_columns
        numbers = np.full((grid.rows * ratio, grid.columns * ratio), -1)
        numbers[: grid.patch_rows, : grid.patch_columns] = np.arange(count).reshape(grid[:2])
        cells = numbers.reshape(grid.rows, ratio, grid.columns, ratio).swapaxes(1, 2)
        values = span.patches(), np.argwhere(numbers >= 0), cells.reshape(-1, ratio**2)
        patches = self.blank(bucket_for(count, self.sizes))
        for array, value in zip(patches, values, strict=True):
            np.copyto(np.asarray(array)[: len(value)], value, casting="unsafe")
        return patches

    def blank(self, size: int) -> Patches:
        config = self._config
        return Patches._make(
            [
                np.zeros((size, 3 * config.patch_size**2), jnp.dtype(self._model.numerics.dtype)),
                np.full((size, 2), -1, np.int32),
                np.full(
                    (min(size, config.max_image_tokens), config.downsample_ratio**2), -1, np.int32
                ),
            ]
        )

    def layout(self, grid: Grid) -> Int32[np.ndarray, " max_image_tokens"]:
        cells = _FIRST_CELL + np.arange(grid.rows * grid.columns).reshape(grid.rows, -1)
        rows = np.pad(cells, ((0, 0), (0, 1)), constant_values=_NEWLINE)
        return np.resize(
            np.array([_START, *rows.flat, _END], np.int32), self._config.max_image_tokens
        )


def span_vectors(
    model: Transformer, patches: Patches, layout: Int32[np.ndarray, " max_image_tokens"]
) -> Float[Array, "max_image_tokens hidden"]:
    marks = [mark.get_value() for mark in (model.image_start, model.image_newline, model.image_end)]
    features = model.vision(patches, model.numerics.backend)
    return _span(model.aligner, marks, features, patches.cells, layout, model.numerics.backend)


@functools.partial(jax.jit, static_argnums=5)
def _span(
    aligner: Aligner,
    marks: list[Array],
    features: Array,
    cells: Array,
    layout: Array,
    backend: Backend,
) -> Float[Array, "max_image_tokens hidden"]:
    vectors = aligner(features, cells, backend)
    return jnp.concatenate([jnp.stack(marks).astype(vectors.dtype), vectors])[layout]


@jax.jit
def _paste(stream: Array, vectors: Array, source: Int32[Array, " tokens"]) -> Array:
    return jnp.where(source[:, None, None] >= 0, vectors[source][:, None], stream)
