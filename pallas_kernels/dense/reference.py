"""The dense product in plain XLA."""

from jaxtyping import Array, Float, Float32

from pallas_kernels.backend import contract
from pallas_kernels.formats import Packed, Stored, dequantize_tiles


def product(x: Float[Array, "tokens groups inner"], weight: Stored) -> Float32[Array, "tokens out"]:
    tokens, groups, inner = x.shape
    matrix = (
        dequantize_tiles(weight, x.dtype) if isinstance(weight, Packed) else weight.astype(x.dtype)
    )
    return contract("tgi,goi->tgo", x, matrix.reshape(groups, -1, inner)).reshape(tokens, -1)
