"""Steps on register tiles that the GPU kernels share, in the subset of JAX that Triton lowers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, UInt8

from pallas_kernels import formats
from pallas_kernels.backend import quotient
from pallas_kernels.formats import CODES_PER_WORD, MaybeQuantized, QuantizedArray, RowFormat
from pallas_kernels.pallas_triton.indexing import Axis, MaskedIndex, block_range, read
from pallas_kernels.split_k import SplitKPartials
from pallas_kernels.tuning import Tile

MIN_DOT_SIZE = 16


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


def read_rows(
    table: Any, row_format: RowFormat, rows: MaskedIndex, size: int, dtype: DTypeLike
) -> Float[Array, "rows size"]:
    """Gather whole rows of the KV cache, and dequantise them."""
    return dequantize_tile(read_stored(table, row_format, rows, size), row_format, dtype)


def dequantize_tile(
    stored: MaybeQuantized, row_format: RowFormat, dtype: DTypeLike
) -> Float[Array, "rows size"]:
    if not isinstance(stored, QuantizedArray):
        return stored.astype(dtype)
    data, codes = stored
    is_e4m3 = row_format is formats.FP4_16
    scale = _e4m3(codes, jnp.float32) if is_e4m3 else formats.decode_e8m0(codes)
    if row_format is formats.FP8_ROWS:
        values = _e4m3(data, dtype).reshape(*scale.shape, -1) * scale.astype(dtype)[:, :, None]
    else:
        code = lax.broadcasted_iota(jnp.uint32, (1, 1, CODES_PER_WORD), 2)
        values = formats.e2m1_unscaled(data[:, :, None], code).reshape(*scale.shape, -1)
        values = (values * (scale * formats.E2M1_RESCALE)[:, :, None]).astype(dtype)
    return values.reshape(len(data), -1)


def matmul_loop(
    weights: Sequence[QuantizedArray],
    rows: MaskedIndex,
    inputs: Callable[[MaskedIndex], Float[Array, "tokens inner"]],
    steps: tuple[int | Array, int | Array],
    tile: Tile,
    tokens_left: bool = False,
) -> list[Float32[Array, "tokens rows"]]:
    """The inner loop of the FP8 matmul and the MXFP4 matmul: each weight's `rows` times a tile.

    By default the weights are the left operand, which is the taller side of an instruction.
    """
    tokens, size = tile.tokens, tile.inner
    is_fp8 = weights[0].data.dtype == jnp.uint8
    scale_rows = MaskedIndex(quotient(rows.ids, formats.BLOCK), rows.inside) if is_fp8 else rows
    row_format = formats.FP8_ROWS if is_fp8 else formats.MXFP4

    def accumulate(step: Array, sums: list[Array]) -> list[Array]:
        x = inputs(block_range(step, size, width_of(weights[0])))
        stored = (read_stored(each, row_format, rows, size, step, scale_rows) for each in weights)
        values = (dequantize_tile(each, row_format, x.dtype) for each in stored)
        terms = (dot_rows(x, w) if tokens_left else dot_rows(w, x) for w in values)
        return [total + term for total, term in zip(sums, terms, strict=True)]

    shape = (tokens, len(rows.ids)) if tokens_left else (len(rows.ids), tokens)
    sums = lax.fori_loop(*steps, accumulate, [jnp.zeros(shape, jnp.float32) for _ in weights])
    return [total if tokens_left else total.T for total in sums]


def steps_of(part: Array, size: int, steps: int) -> tuple[int | Array, int | Array]:
    """The loop bounds of one part of a split-K loop, whose parts have `size` steps each."""
    return (0, steps) if size >= steps else (part * size, jnp.minimum((part + 1) * size, steps))


def dot_rows(a: Float[Array, "m inner"], b: Float[Array, "n inner"]) -> Float32[Array, "m n"]:
    """a times the transpose of b. Float32 operands keep every bit."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.dot(a, b.T, precision=precision, preferred_element_type=jnp.float32)


def apply_rope(
    x: Float32[Array, "rows lanes"], rope: Any, token: Array, width: int, inverse: bool = False
) -> Float32[Array, "rows lanes"]:
    """Apply RoPE to the last channels of one token's rows, whose unpadded width is `width`."""
    pairs = rope.cos.shape[1]
    pair = jnp.arange(x.shape[1] // 2) - (width // 2 - pairs)
    lanes = MaskedIndex(pair, (pair >= 0) & (pair < pairs))
    cos, sin = read(rope.cos, token, lanes, other=1)[None], read(rope.sin, token, lanes)[None]
    a, b = (half.squeeze(2) for half in jnp.split(x.reshape(len(x), -1, 2), 2, 2))
    sin = -sin if inverse else sin
    return jnp.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape)


def read_partials(x: SplitKPartials, *axes: Axis) -> Float[Array, "..."]:
    """Read a tile of a split-K matmul's result, adding its partial sums."""
    return x.finish(lambda parts, part: read(parts, part, *axes))


def _e4m3(codes: UInt8[Array, "..."], dtype: DTypeLike) -> Float[Array, "..."]:
    return lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(dtype)
