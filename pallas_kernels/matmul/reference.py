"""The dense product in plain XLA."""

from collections.abc import Callable, Sequence

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.backend import Backend, contract
from pallas_kernels.formats import Packed, Stored, dequantize_tiles
from pallas_kernels.split_k import Deferred


def products(
    x: Deferred, weights: Sequence[Stored], backend: Backend, dtype: DTypeLike
) -> list[Deferred]:
    return in_turn(product, x, weights, dtype)


def in_turn(
    multiply: Callable[[Array, Stored], Array],
    x: Deferred,
    weights: Sequence[Stored],
    dtype: DTypeLike,
) -> list[Deferred]:
    """Several products, from a function that makes one."""
    grouped = x.value().reshape(x.shape[0], -1, jax.tree.leaves(weights)[0].shape[1])
    return [Deferred(multiply(grouped, weight)[None], dtype) for weight in weights]


def product(x: Float[Array, "tokens groups inner"], weight: Stored) -> Float32[Array, "tokens out"]:
    tokens, groups, inner = x.shape
    matrix = (
        dequantize_tiles(weight, x.dtype) if isinstance(weight, Packed) else weight.astype(x.dtype)
    )
    return contract("tgi,goi->tgo", x, matrix.reshape(groups, -1, inner)).reshape(tokens, -1)
