"""The vision tower and the aligner, which compute the embeddings of one image's tokens."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from flashjax.config import VisionConfig
from flashjax.model.layers import Input, Linear, RMSNorm, declare, multiply
from pallas_kernels.backend import Backend, einsum_f32, largest_divisor

_EPS = 1e-6
_QUERY_TILE = 256  # All of a large image's scores at once would take 5 GB.

type Features = Float[Array, "patches hidden"]
type Places = Int32[Array, "patches 2"]  # Each patch's row and column; -1 in padding.


class Patches(NamedTuple):
    """One image, padded to a compiled size."""

    pixels: Float[Array, "patches values"]
    place: Places
    cells: Int32[Array, "cells ratio*ratio"]  # Each cell's patches; -1 past the image's edge.


class Affine(Linear):
    def __init__(self, inner: int, out: int) -> None:
        super().__init__(inner, out, (None, None), "bfloat16")
        self.bias = declare("BF16", (out,))

    def __call__(self, x: Input, backend: Backend) -> Float[Array, "rows out"]:
        return (multiply([self], x, backend, jnp.float32)[0].value() + self.bias[...]).astype(
            x.dtype
        )


class VisionBlock(nnx.Module):
    def __init__(self, config: VisionConfig) -> None:
        self.config, hidden, width = config, config.hidden_size, config.intermediate_size
        self.norm1, self.norm2 = RMSNorm(hidden, _EPS), RMSNorm(hidden, _EPS)
        self.attn = nnx.Dict(wqkv=Affine(hidden, 3 * hidden), wo=Affine(hidden, hidden))
        self.mlp = nnx.Dict(
            w1=Linear(hidden, 2 * width, (None, None), "bfloat16"),
            w2=Linear(width, hidden, (None, None), "bfloat16"),
        )

    @functools.partial(jax.jit, static_argnums=3)
    @jax.named_scope("vision_block")
    def __call__(self, x: Features, place: Places, backend: Backend) -> Features:
        fused = self.attn["wqkv"](self.norm1(x), backend)
        fused = fused.reshape(len(x), 3, self.config.num_attention_heads, -1)
        queries, keys, values = jnp.unstack(fused, axis=1)
        queries, keys = self._apply_rope(queries, place), self._apply_rope(keys, place)
        heads = _attend(queries, keys, values, place[:, 0] >= 0)
        x += self.attn["wo"](heads.reshape(x.shape), backend)
        gate, up = jnp.split(self.mlp["w1"](self.norm2(x), backend), 2, 1)
        return x + self.mlp["w2"](jax.nn.silu(gate) * up, backend)

    def _apply_rope(self, x: Float[Array, "patches heads width"], place: Array) -> Array:
        """2-D RoPE. It pairs the halves of a head, with angles by row and then by column."""
        half = x.shape[-1] // 2
        frequencies = (self.config.rope_theta ** (-np.arange(0, half, 2) / half)).astype(np.float32)
        angles = (place[:, :, None] * frequencies).reshape(len(x), 1, half)
        cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def _attend(queries: Array, keys: Array, values: Array, real: Bool[Array, " patches"]) -> Array:
    def attend_patch(query: Float[Array, "heads width"]) -> Float32[Array, "heads width"]:
        scores = einsum_f32("hd,phd->hp", query, keys) * query.shape[-1] ** -0.5
        weights = jax.nn.softmax(jnp.where(real, scores, -jnp.inf))
        return einsum_f32("hp,phd->hd", weights.astype(values.dtype), values)

    tile = largest_divisor(len(queries), _QUERY_TILE)
    return lax.map(attend_patch, queries, batch_size=tile).astype(queries.dtype)


class VisionTower(nnx.Module):
    def __init__(self, config: VisionConfig) -> None:
        self.patch_embed = nnx.Dict(proj=Affine(3 * config.patch_size**2, config.hidden_size))
        self.blocks = nnx.List(VisionBlock(config) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, _EPS)

    def __call__(self, patches: Patches, backend: Backend) -> Features:
        """Encode one image. All the blocks share one executable."""
        x = _project(self.patch_embed["proj"], patches.pixels, backend)
        for block in self.blocks:
            x = block(x, patches.place, backend)
        return _normalize(self.norm, x)

    def lowered(self, patches: Patches, x: Features, backend: Backend) -> list[Any]:
        """The executables of a call, to compile without running them."""
        block: Any = VisionBlock.__call__
        return [
            _project.lower(self.patch_embed["proj"], patches.pixels, backend),
            block.lower(self.blocks[0], x, patches.place, backend),
            _normalize.lower(self.norm, x),
        ]


_project = jax.jit(Affine.__call__, static_argnums=2)
_normalize = jax.jit(RMSNorm.__call__)


class Aligner(nnx.Module):
    def __init__(self, config: VisionConfig, out: int) -> None:
        self.w1 = Affine(config.hidden_size * config.downsample_ratio**2, out)
        self.w2 = Affine(out, out)

    @jax.named_scope("aligner")
    def __call__(
        self, x: Features, cells: Int32[Array, "cells n"], backend: Backend
    ) -> Float[Array, "cells out"]:
        by_channel = jnp.where(cells[..., None] >= 0, x[cells], 0).swapaxes(1, 2)
        inner = self.w1(by_channel.reshape(len(cells), -1), backend)
        return self.w2(jax.nn.gelu(inner, approximate=False), backend)


class Tower(NamedTuple):
    vision: VisionTower
    aligner: Aligner
    marks: list[Array]

    @classmethod
    def of(cls, model: Any) -> "Tower":
        marks = model.image_start, model.image_newline, model.image_end
        return cls(model.vision, model.aligner, [mark.get_value() for mark in marks])


def span_vectors(
    tower: Tower, patches: Patches, layout: Int32[Array, " max_image_tokens"], backend: Backend
) -> Float[Array, "max_image_tokens hidden"]:
    features = tower.vision(patches, backend)
    return aligned_span(tower.aligner, tower.marks, features, patches.cells, layout, backend)


@functools.partial(jax.jit, static_argnums=5)
def aligned_span(
    aligner: Aligner,
    marks: list[Array],
    features: Array,
    cells: Array,
    layout: Array,
    backend: Backend,
) -> Float[Array, "max_image_tokens hidden"]:
    vectors = aligner(features, cells, backend)
    return jnp.concatenate([jnp.stack(marks).astype(vectors.dtype), vectors])[layout]
