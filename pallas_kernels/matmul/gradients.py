"""The dense matmul with a derivative. The backward pass dequantises each weight again."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from pallas_kernels.backend import Backend
from pallas_kernels.derivatives import with_derivative_of
from pallas_kernels.formats import MaybeQuantized, QuantizedArray, dequantize_tiles
from pallas_kernels.matmul import reference, xla
from pallas_kernels.shapes import Grouped, Projected
from pallas_kernels.split_k import SplitKPartials


def matmuls(
    x: SplitKPartials, weights: Sequence[MaybeQuantized], backend: Backend, dtype: DTypeLike
) -> list[SplitKPartials]:
    if all(jax.tree.leaves(weight)[0].dtype == jnp.float32 for weight in weights):
        return reference.one_by_one(reference.matmul, x, weights, dtype)

    def fast(x: Array, weights: Sequence[MaybeQuantized]) -> list[Array]:
        kernels = backend.implementation("matmul")
        results = kernels.matmuls(SplitKPartials.of(x), weights, backend, dtype)
        return [each.value() for each in results]

    def plain(x: Array, weights: Sequence[MaybeQuantized]) -> list[Array]:
        one_matmul = jax.checkpoint(functools.partial(_matmul, backend=backend))
        results = reference.one_by_one(one_matmul, SplitKPartials.of(x), weights, dtype)
        return [each.value() for each in results]

    return [*map(SplitKPartials.of, with_derivative_of(plain, fast)(x.value(), weights))]


def _matmul(x: Grouped, weight: MaybeQuantized, backend: Backend) -> Projected:
    if backend.on_cpu or x.dtype == jnp.float32:
        return xla.matmul(x, weight, backend)
    tokens, groups, inner = x.shape
    matrix = dequantize_tiles(weight, x.dtype) if isinstance(weight, QuantizedArray) else weight
    # With a float32 result, the backward matmul would be in float32 too.
    by_group = jnp.einsum("tgi,goi->tgo", x, matrix.astype(x.dtype).reshape(groups, -1, inner))
    return by_group.reshape(tokens, -1).astype(jnp.float32)
