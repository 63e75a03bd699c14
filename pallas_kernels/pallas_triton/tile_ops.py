"""Steps on register tiles that the GPU kernels share, in the subset of JAX that Triton lowers."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Shaped, UInt8

from pallas_kernels import formats
from pallas_kernels.backend import Backend, quotient
from pallas_kernels.formats import CODES_PER_WORD, MaybeQuantized, QuantizedArray, RowFormat
from pallas_kernels.pallas_triton import mxfp4_pairs, ptx
from pallas_kernels.pallas_triton.indexing import Axis, MaskedIndex, block_range, read
from pallas_kernels.split_k import SplitKPartials

MIN_DOT_SIZE = 16
MMA_ROWS = 8  # In a matrix instruction of NVIDIA's, a thread holds rows that are this far apart.


def width_of(stored: Any) -> int:
    """The width of a table's rows, in elements."""
    data = stored.data if isinstance(stored, QuantizedArray) else stored
    return data.shape[-1] * (CODES_PER_WORD if data.dtype == jnp.uint32 else 1)


def read_stored(
    table: Any,
    row_format: RowFormat,
    rows: MaskedIndex,
    size: int,
    step: int | Array = 0,
    scale_rows: MaskedIndex | None = None,
) -> MaybeQuantized:
    """Column block `step` of some rows of a two-dimensional table. Masked lanes are zeros."""
    if not isinstance(table, QuantizedArray):
        return read(table, rows, block_range(step, size, table.shape[1]))
    per_word = width_of(table) // table.data.shape[1]
    words = block_range(step, size // per_word, table.data.shape[1])
    blocks = block_range(step, size // row_format.block, table.scale.shape[1])
    data = read(table.data, rows, words)
    return QuantizedArray(data, read(table.scale, scale_rows or rows, blocks))


def dequantize_tile(
    stored: MaybeQuantized, row_format: RowFormat, dtype: DTypeLike, backend: Backend
) -> Float[Array, "rows size"]:
    if not isinstance(stored, QuantizedArray):
        return stored.astype(dtype)
    data, codes = stored
    is_e4m3 = row_format is formats.FP4_16
    scale = _e4m3(codes, dtype, backend) if is_e4m3 else formats.decode_e8m0(codes)
    if row_format is formats.FP8_ROWS:
        values = _e4m3(data, dtype, backend)
    elif ptx.applies(dtype, backend):
        values = mxfp4_pairs.decode_unscaled(data, backend)
    else:
        code = lax.broadcasted_iota(jnp.uint32, (1, 1, CODES_PER_WORD), 2)
        values, scale = formats.e2m1_unscaled(data[:, :, None], code), scale * formats.E2M1_RESCALE
    values = values.reshape(*scale.shape, -1) * scale.astype(values.dtype)[:, :, None]
    return values.astype(dtype).reshape(len(data), -1)


def steps_of(part: Array, size: int, steps: int) -> tuple[int | Array, int | Array]:
    """The loop bounds of one part of a split-K loop, whose parts have `size` steps each."""
    return (0, steps) if size >= steps else (part * size, jnp.minimum((part + 1) * size, steps))


def take_turns(program: Array, programs: int, count: Array, body: Callable[[Array], None]) -> None:
    """Share `count` calls of `body` between the programs."""

    @pl.loop(0, quotient(count + programs - 1 - program, programs))
    def _(turn: Array) -> None:
        body(turn * programs + program)


def dot_rows(a: Float[Array, "m inner"], b: Float[Array, "n inner"]) -> Float32[Array, "m n"]:
    """a times the transpose of b. Float32 operands keep every bit."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.dot(a, b.T, precision=precision, preferred_element_type=jnp.float32)


def interleave_rows(first: Shaped[Array, "rows n"], second: Shaped[Array, "rows n"]) -> Array:
    """One tile of twice the rows, in which a thread holds the same row of both."""
    both = jnp.stack([first, second], -1).reshape(-1, MMA_ROWS, first.shape[1], 2)
    return both.transpose(0, 3, 1, 2).reshape(2 * len(first), -1)


def separate_rows(both: Shaped[Array, "rows n"]) -> list[Array]:
    """The inverse of `interleave_rows`."""
    halves = both.reshape(-1, 2, MMA_ROWS, both.shape[1]).transpose(0, 2, 3, 1)
    return [half.reshape(-1, both.shape[1]) for half in jnp.unstack(halves, axis=3)]


def apply_rope(
    x: Float32[Array, "rows lanes"], rope: Any, token: Axis, width: int, inverse: bool = False
) -> Float32[Array, "rows lanes"]:
    """Apply RoPE to the last channels of rows of this unpadded width: one token's, or one each."""
    pairs = rope.cos.shape[1]
    pair = jnp.arange(x.shape[1] // 2) - (width // 2 - pairs)
    lanes = MaskedIndex(pair, (pair >= 0) & (pair < pairs))
    cos, sin = map(
        jnp.atleast_2d, (read(rope.cos, token, lanes, other=1), read(rope.sin, token, lanes))
    )
    a, b = (half.squeeze(2) for half in jnp.split(x.reshape(len(x), -1, 2), 2, 2))
    sin = -sin if inverse else sin
    return jnp.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape)


def read_partials(x: SplitKPartials, *axes: Axis) -> Float[Array, "..."]:
    """Read a tile of a split-K matmul's result, adding its partial sums."""
    return x.finish(lambda parts, part: read(parts, part, *axes))


def _e4m3(codes: UInt8[Array, "..."], dtype: DTypeLike, backend: Backend) -> Float[Array, "..."]:
    """As bfloat16 if the PTX applies, and otherwise as float32."""
    if ptx.applies(dtype, backend):
        return ptx.e4m3(codes, backend)
    if not backend.has_fp8:
        return formats.decode_e4m3(codes)
    return lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)
