"""The dense matmul in plain XLA."""

from collections.abc import Callable, Sequence

import jax
from jax.typing import DTypeLike
from jaxtyping import Array

from pallas_kernels.backend import Backend, einsum_f32
from pallas_kernels.formats import FP8_ROWS, MaybeQuantized, QuantizedArray, dequantize_tiles
from pallas_kernels.shapes import Grouped, Projected
from pallas_kernels.split_k import SplitKPartials


def matmuls(
    x: SplitKPartials, weights: Sequence[MaybeQuantized], backend: Backend, dtype: DTypeLike
) -> list[SplitKPartials]:
    is_packed = all(isinstance(weight, QuantizedArray) for weight in weights)
    inner = jax.tree.leaves(weights)[0].shape[1]
    if is_packed and backend.rounds_to_mxfp8("matmul", x.dtype, inner):
        x = SplitKPartials.of(FP8_ROWS.round(x.value()))
    return one_by_one(matmul, x, weights, dtype)


def one_by_one(
    one_matmul: Callable[[Array, MaybeQuantized], Array],
    x: SplitKPartials,
    weights: Sequence[MaybeQuantized],
    dtype: DTypeLike,
) -> list[SplitKPartials]:
    """Implement `matmuls` with a function that computes one matmul."""
    grouped = x.value().reshape(x.shape[0], -1, jax.tree.leaves(weights)[0].shape[1])
    return [SplitKPartials(one_matmul(grouped, weight)[None], dtype) for weight in weights]


def matmul(x: Grouped, weight: MaybeQuantized) -> Projected:
    tokens, groups, inner = x.shape
    if isinstance(weight, QuantizedArray):
        weight = dequantize_tiles(weight, x.dtype)
    by_group = weight.astype(x.dtype).reshape(groups, -1, inner)
    return einsum_f32("tgi,goi->tgo", x, by_group).reshape(tokens, -1)
