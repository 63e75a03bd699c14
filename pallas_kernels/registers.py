"""Steps on register tiles that the GPU kernels share, in the subset of JAX that Triton lowers."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, UInt8, UInt32

from pallas_kernels.formats import BLOCK, CODES_PER_WORD, decode_e8m0, e2m1_reduced


def expand_mxfp4(
    words: UInt32[Array, "rows words"], scale: UInt8[Array, "rows blocks"], dtype: DTypeLike
) -> Float[Array, "rows width"]:
    """The values divided by E2M1_SHORTFALL, which the caller restores once, after its sum."""
    code = lax.broadcasted_iota(jnp.uint32, (1, 1, CODES_PER_WORD), 2)
    values = e2m1_reduced(words[:, :, None], code).reshape(*scale.shape, BLOCK)
    return (values * decode_e8m0(scale)[:, :, None]).astype(dtype).reshape(len(words), -1)


def dot_rows(a: Float[Array, "m inner"], b: Float[Array, "n inner"]) -> Float32[Array, "m n"]:
    """a times the transpose of b. Float32 operands keep every bit."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.dot(a, b.T, precision=precision, preferred_element_type=jnp.float32)
