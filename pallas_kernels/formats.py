"""The model's number formats, and their quantisers.

FP4 data is held as uint32, eight codes a word with the first in the lowest bits: these are the
bytes of DeepSeek's format, and at full size only a wide type keeps a kernel's offsets in range. FP8
data and every scale are held as uint8, because XLA cannot update an FP8 array in place.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Integer, UInt8, UInt32

BLOCK = 32  # Elements under one E8M0 scale, along each scaled axis.
CODES_PER_WORD = 8
E2M1_MAX, E4M3_MAX = 6.0, 448.0
E2M1_RESCALE = 2.0**14  # See `e2m1_unscaled`.
E4M3_RESCALE = 2.0**8  # See `e4m3_unscaled`.

_bits = lax.bitcast_convert_type


class QuantizedArray(NamedTuple):
    """Quantised elements and their scales."""

    data: Integer[Array, "*rows words"]
    scale: UInt8[Array, "*scale_rows blocks"]


type MaybeQuantized = QuantizedArray | Float[Array, "..."]


def e2m1_unscaled(word: UInt32[Array, "..."], index: int | Array) -> Float32[Array, "..."]:
    """Code `index` of each word, divided by E2M1_RESCALE.

    The bits are moved into a float16, whose wider exponent accounts for the factor. A float32
    would not do: 0.5 would be subnormal there, and XLA's CPU back end flushes those.
    """
    top = _bits(word << (28 - 4 * index), jnp.int32)
    return _bits(((top >> 19) & 0x8E00).astype(jnp.uint16), jnp.float16).astype(jnp.float32)


def e4m3_unscaled(code: UInt8[Array, "..."]) -> Float32[Array, "..."]:
    """Finite E4M3 values divided by E4M3_RESCALE; on a CPU, far faster than XLA's conversion."""
    half = (code.astype(jnp.int8).astype(jnp.int16) << 7) & ~0x4000
    return _bits(half, jnp.float16).astype(jnp.float32)


def decode_e8m0(code: UInt8[Array, "..."]) -> Float32[Array, "..."]:
    """2^(code - 127), for codes 1 to 254. Code 0 would be subnormal, and reads as zero."""
    return _bits(code.astype(jnp.uint32) << 23, jnp.float32)


def decode_e4m3(code: UInt8[Array, "..."]) -> Float32[Array, "..."]:
    return jnp.where((code & 0x7F) == 0x7F, jnp.nan, e4m3_unscaled(code) * E4M3_RESCALE)


def decode_e2m1(words: UInt32[Array, "*rows words"]) -> Float32[Array, "*rows codes"]:
    values = e2m1_unscaled(words[..., None], jnp.arange(CODES_PER_WORD, dtype=jnp.uint32))
    return values.reshape(*words.shape[:-1], -1) * E2M1_RESCALE


def dequantize_tiles(weight: QuantizedArray, dtype: DTypeLike) -> Float[Array, "out inner"]:
    """An FP8 matrix with one scale for each 32x32 tile."""
    rows, columns = weight.data.shape
    scale = decode_e8m0(weight.scale).repeat(BLOCK, 0).repeat(BLOCK, 1)[:rows, :columns]
    return (_bits(weight.data, jnp.float8_e4m3fn).astype(jnp.float32) * scale).astype(dtype)


def quantize_tiles(weight: Float[Array, "out inner"]) -> QuantizedArray:
    rows, columns = weight.shape
    padded = jnp.pad(weight.astype(jnp.float32), ((0, -rows % BLOCK), (0, -columns % BLOCK)))
    tiles = padded.reshape(len(padded) // BLOCK, BLOCK, -1, BLOCK)
    peak = jnp.maximum(jnp.abs(tiles).max((1, 3)), E4M3_MAX * 2.0**-126)
    scale = _power_of_two_scale(peak, E4M3_MAX)
    data = _encode_e4m3(tiles * decode_e8m0(254 - scale)[:, None, :, None])
    return QuantizedArray(data.reshape(padded.shape)[:rows, :columns], scale)


def _encode_e4m3(x: Float32[Array, "..."]) -> UInt8[Array, "..."]:
    """Clamped, and rounded to even. From the bits, as some GPUs' conversions round twice."""
    size = jnp.minimum(jnp.abs(x), E4M3_MAX)
    bits = _bits(size, jnp.int32)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = _bits(size + 2.0**14, jnp.int32) & 0xF  # That sum's last place is worth 2^-9.
    code = jnp.where(x == x, jnp.where(size < 2.0**-6, subnormal, normal), 0x7F)
    return (code | _bits(x, jnp.int32) >> 24 & 0x80).astype(jnp.uint8)


def _encode_e2m1(
    x: Float32[Array, "*rows blocks block"], scale: Float32[Array, "*rows blocks"]
) -> UInt32[Array, "*rows words"]:
    """Round x / scale to E2M1. It compares with scaled midpoints: GPUs divide inexactly."""
    size, codes = jnp.abs(x), _bits(x, jnp.uint32) >> 31 << 3
    for below, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        edge = midpoint * scale[..., None]
        # A tie goes to the even code. Zero is tested apart because a tiny edge is flushed to it.
        codes += ((size >= edge) & (size > 0) if below % 2 else size > edge).astype(jnp.uint32)
    codes = codes.reshape(*x.shape[:-2], -1, CODES_PER_WORD)
    shifts = 4 * lax.broadcasted_iota(jnp.uint32, codes.shape, codes.ndim - 1)
    return (codes << shifts).sum(-1, dtype=jnp.uint32)


def _power_of_two_scale(peak: Float32[Array, "..."], limit: float) -> UInt8[Array, "..."]:
    """E8M0 of 2^ceil(log2(peak / limit)), from the bits: a floating log2 errs at exact powers."""
    excess = _bits(peak, jnp.int32) - int(np.float32(limit).view(np.int32))
    return (((excess + 0x7FFFFF) >> 23) + 127).astype(jnp.uint8)


def _quantize_fp8(x: Float32[Array, "*rows blocks block"]) -> QuantizedArray:
    scale = _power_of_two_scale(jnp.maximum(jnp.abs(x).max(-1), 1e-4), E4M3_MAX)
    data = _encode_e4m3(x * decode_e8m0(254 - scale)[..., None])
    return QuantizedArray(data.reshape(*x.shape[:-2], -1), scale)


def _quantize_mxfp4(x: Float32[Array, "*rows blocks block"]) -> QuantizedArray:
    scale = _power_of_two_scale(jnp.maximum(jnp.abs(x).max(-1), E2M1_MAX * 2.0**-126), E2M1_MAX)
    return QuantizedArray(_encode_e2m1(x, decode_e8m0(scale)), scale)


def _quantize_fp4_16(x: Float32[Array, "*rows blocks block"]) -> QuantizedArray:
    peak = jnp.maximum(jnp.abs(x).max(-1), E2M1_MAX * 2.0**-9)
    # XLA divides inexactly, so round a little too low and settle the last step by comparing.
    low = jnp.minimum(_encode_e4m3(peak * (0.999 / E2M1_MAX)), 0x7D)
    midpoint = (decode_e4m3(low) + decode_e4m3(low + 1)) * (E2M1_MAX / 2)
    scale = low + jnp.where(low & 1 == 1, peak >= midpoint, peak > midpoint).astype(jnp.uint8)
    return QuantizedArray(_encode_e2m1(x, decode_e4m3(scale)), scale)


@dataclasses.dataclass(frozen=True)
class RowFormat:
    """A format with one scale for each `block` elements along the last axis."""

    block: int
    _quantize: Callable[[Array], QuantizedArray]
    _elements: Callable[[Array], Array]
    _scales: Callable[[Array], Array]

    def quantize(self, x: Float[Array, "*rows width"]) -> QuantizedArray:
        return self._quantize(x.astype(jnp.float32).reshape(*x.shape[:-1], -1, self.block))

    def dequantize(self, rows: MaybeQuantized, dtype: DTypeLike) -> Float[Array, "*rows width"]:
        """The rows' values. Rows that were stored as floats are only cast."""
        if not isinstance(rows, QuantizedArray):
            return rows.astype(dtype)
        values = self._elements(rows.data).reshape(*rows.scale.shape, self.block)
        values *= self._scales(rows.scale)[..., None]
        return values.reshape(*rows.scale.shape[:-1], -1).astype(dtype)

    def round(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        """The nearest values that the format holds, with the gradient passed straight through."""
        constant = lax.stop_gradient(x)
        return self.dequantize(self.quantize(constant), x.dtype) + (x - constant)


FP8_ROWS = RowFormat(BLOCK, _quantize_fp8, decode_e4m3, decode_e8m0)
MXFP4 = RowFormat(BLOCK, _quantize_mxfp4, decode_e2m1, decode_e8m0)
FP4_16 = RowFormat(16, _quantize_fp4_16, decode_e2m1, decode_e4m3)
