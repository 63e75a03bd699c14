"""Decoding tiles of FP4 in pairs, in the registers of NVIDIA's matrix unit.

A word's two halves hold codes j and j + 4 at the same place, so those two are decoded together, and
each thread uses all the codes of its own words. The columns of a block then come out in another
order. The matmul's other factor is put in that order too, and the stored weights stay as they are.
"""

import jax.numpy as jnp
from jaxtyping import Array, BFloat16, Int32, Shaped, UInt8, UInt32

from pallas_kernels.backend import Backend
from pallas_kernels.formats import BLOCK, QuantizedArray
from pallas_kernels.pallas_triton import ptx

RESCALE = 2.0**ptx.RESCALE_BITS
_PAIRS = 4  # In a word.


def decode(stored: QuantizedArray, backend: Backend) -> BFloat16[Array, "rows columns"]:
    """A tile's MXFP4 weights divided by RESCALE, with their columns in the order of `reorder`."""
    return _by_half(*stored, backend).swapaxes(2, 3).reshape(len(stored.data), -1)


def decode_unscaled(
    words: UInt32[Array, "rows words"], backend: Backend
) -> BFloat16[Array, "rows columns"]:
    """The codes' own values, in their own order."""
    scale = jnp.full((len(words), 1), 127 + ptx.RESCALE_BITS, jnp.uint8)
    return _by_half(words, scale, backend).reshape(len(words), -1)


def reorder(x: Shaped[Array, "rows columns"]) -> Shaped[Array, "rows columns"]:
    """Within each block, order the columns by pair, then by word, then by half."""
    return x.reshape(len(x), -1, BLOCK // _PAIRS, _PAIRS).swapaxes(2, 3).reshape(x.shape)


def source_column(column: Int32[Array, " columns"]) -> Int32[Array, " columns"]:
    """The column that `reorder` moves to each of these places."""
    return column & -BLOCK | (column & 7) << 2 | column >> 3 & 3


def _by_half(
    words: UInt32[Array, "rows words"], scale: UInt8[Array, "rows blocks"], backend: Backend
) -> BFloat16[Array, "rows blocks halves 4"]:
    halves = jnp.stack([(words >> shift).astype(jnp.uint16) for shift in (0, 16)], -1)
    halves = halves.reshape(*scale.shape, -1)
    scale = jnp.broadcast_to(scale[:, :, None], halves.shape).astype(jnp.uint16)
    values = ptx.mxfp4(halves, scale, backend)
    by_bits = jnp.stack([jnp.stack(values[::2], -1), jnp.stack(values[1::2], -1)], -1)
    return by_bits.reshape(*halves.shape, _PAIRS)
