"""Running the vision tower, and laying out its embeddings for a step's rows."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from flashjax.engine.runner.input_batch import Half
from flashjax.engine.runner.padding import bucket_for, buckets
from flashjax.engine.runner.request_table import Segment
from flashjax.inputs.images import Grid, Span, spans_in
from flashjax.model.transformer import Transformer
from flashjax.model.vision import Patches, Tower, aligned_span, span_vectors
from flashjax.runtime.xla_options import compile_at_once
from flashjax.utils.log import progress
from pallas_kernels.backend import Backend
from sharding.mesh import DeviceMesh, Replicated, per_rank
from sharding.parallel_config import EVERY

_START, _NEWLINE, _END, _FIRST_CELL = range(4)  # Rows of the table that a span is drawn from.


class ImageEncoder:
    def __init__(self, model: Transformer, most_tokens: int = 1) -> None:
        assert model.config.vision is not None
        self._execution, self._hidden_size = model.execution, model.config.hidden_size
        self._config = config = model.config.vision
        most = config.max_image_tokens * config.downsample_ratio**2
        least = min(config.min_pixels // config.patch_size**2, most)
        self.buckets = [size for size in buckets(most) if size >= least]
        self._mesh, self._most_tokens = model.execution.mesh, most_tokens

    @functools.cached_property
    def no_embeddings(self) -> Float[Array, "ranks*most_tokens hidden"]:
        shape = self._mesh.data * self._most_tokens, self._hidden_size
        zeros: Any = jax.ShapeDtypeStruct(shape, self._execution.dtype)
        return self._mesh.zeros(zeros)

    def embeddings(self, tower: Tower, half: Half) -> Float[Array, "ranks*most_tokens hidden"]:
        """For a step's rows that are in an image. The shape is the same for every batch bucket."""
        merged = self.no_embeddings
        known: dict[bytes, tuple[Array, int]] = {}  # By digest: vectors, and the image's first row.
        wanted: dict[bytes, list[tuple[Span, Segment]]] = {}
        for segment in half.segments:
            request, start, end, _ = segment
            known |= request.open_images
            request.open_images = {}
            for span in spans_in(request.images, start, end):
                wanted.setdefault(span.digest, []).append((span, segment))
        # An image is run once, however many of the step's requests have it.
        new = [uses[0][0] for digest, uses in wanted.items() if digest not in known]
        for group in itertools.batched(new, self._mesh.size):
            vectors, most = self.encode(tower, *group), self._config.max_image_tokens
            known |= {span.digest: (vectors, index * most) for index, span in enumerate(group)}
        for digest, uses in wanted.items():
            (vectors, offset), source = known[digest], np.full(len(merged), -1, np.int32)
            for span, (request, start, end, row) in uses:
                first = request.rank * self._most_tokens + row % half.size
                positions = np.arange(max(span.start, start), min(span.end, end))
                source[first + positions - start] = offset + positions - span.start
                if span.end > end:  # Its next step starts inside this image.
                    request.open_images = {digest: known[digest]}
            merged = _merge_embeddings(self._mesh, merged, Replicated(vectors), source)
        return merged

    @functools.partial(jax.profiler.annotate_function, name="vision")
    def encode(self, tower: Tower, *spans: Span) -> Float[Array, "devices*max_image_tokens hidden"]:
        """An image on each device."""
        most = max(span.grid.patch_rows * span.grid.patch_columns for span in spans)
        size, backend = bucket_for(most, self.buckets), self._execution.backend
        patches, layout = self._operands(
            [(self.patches(s, size), self.layout(s.grid)) for s in spans]
        )
        if self._mesh.devices:
            return _on_every_device(self._mesh, backend)(tower, patches, layout)
        return span_vectors(tower, patches, layout, backend)

    def warm_up(self, tower: Tower) -> None:
        """The tower is only compiled. On a CPU, one large image takes minutes."""
        mesh, execution = self._mesh, self._execution
        lowered = [each for size in self.buckets for each in self._lowered(tower, size)]
        with progress("Compiling the vision tower", len(lowered)) as advance:
            compile_at_once(lowered, advance)
        shape = mesh.size * self._config.max_image_tokens, self._hidden_size
        vectors = jnp.zeros(shape, execution.dtype, device=mesh.sharding(jax.P()))
        source = np.zeros(len(self.no_embeddings), np.int32)
        _merge_embeddings(mesh, self.no_embeddings, Replicated(vectors), source)

    def _lowered(self, tower: Tower, size: int) -> list[Any]:
        mesh, backend = self._mesh, self._execution.backend
        patches, layout = self._operands([(self.blank(size), self.layout(Grid(1, 1, 1, 1)))])
        if mesh.devices:
            return [_on_every_device(mesh, backend).lower(tower, patches, layout)]
        features = jnp.zeros((size, self._config.hidden_size), patches.pixels.dtype)
        span = aligned_span.lower(
            tower.aligner, tower.marks, features, patches.cells, layout, backend
        )
        return [*tower.vision.lowered(patches, features, backend), span]

    def _operands(self, images: list[tuple[Patches, np.ndarray]]) -> Any:
        if self._mesh.devices is None:
            return jax.device_put(images[0])
        images = images + images[:1] * (self._mesh.size - len(images))
        return jax.tree.map(lambda *arrays: np.stack(arrays), *images)

    def patches(self, span: Span, size: int | None = None) -> Patches:
        grid, ratio = span.grid, self._config.downsample_ratio
        count = grid.patch_rows * grid.patch_columns
        numbers = np.full((grid.rows * ratio, grid.columns * ratio), -1)
        numbers[: grid.patch_rows, : grid.patch_columns] = np.arange(count).reshape(grid[:2])
        cells = numbers.reshape(grid.rows, ratio, grid.columns, ratio).swapaxes(1, 2)
        values = span.patches(), np.argwhere(numbers >= 0), cells.reshape(-1, ratio**2)
        patches = self.blank(size or bucket_for(count, self.buckets))
        for array, value in zip(patches, values, strict=True):
            np.copyto(np.asarray(array)[: len(value)], value, casting="unsafe")
        return patches

    def blank(self, size: int) -> Patches:
        config = self._config
        pixels: Any = np.zeros((size, 3 * config.patch_size**2), jnp.dtype(self._execution.dtype))
        cells = min(size, config.max_image_tokens), config.downsample_ratio**2
        return Patches._make(
            [pixels, np.full((size, 2), -1, np.int32), np.full(cells, -1, np.int32)]
        )

    def layout(self, grid: Grid) -> Int32[np.ndarray, " max_image_tokens"]:
        cells = _FIRST_CELL + np.arange(grid.rows * grid.columns).reshape(grid.rows, -1)
        rows = np.pad(cells, ((0, 0), (0, 1)), constant_values=_NEWLINE)
        span = np.array([_START, *rows.flat, _END], np.int32)
        return np.resize(span, self._config.max_image_tokens)


@functools.cache
def _on_every_device(mesh: DeviceMesh, backend: Backend) -> Any:
    def vision(tower: Tower, *image: Any) -> Array:
        patches, layout = jax.tree.map(lambda array: array[0], image)
        return jax.lax.all_gather(span_vectors(tower, patches, layout, backend), EVERY, tiled=True)

    specs = jax.P(), jax.P(EVERY), jax.P(EVERY)
    return jax.jit(
        jax.shard_map(vision, mesh=mesh.devices, in_specs=specs, out_specs=jax.P(), check_vma=False)
    )


@per_rank()
def _merge_embeddings(merged: Array, vectors: Replicated, source: Int32[Array, " tokens"]) -> Array:
    return jnp.where(source[:, None] >= 0, vectors.value[source], merged)
