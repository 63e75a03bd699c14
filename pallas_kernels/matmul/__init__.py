"""Matmuls with dense weights: FP8 tiles, bfloat16 or float32. The MXFP4 matmul is in `moe/`."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend
from pallas_kernels.formats import MaybeQuantized
from pallas_kernels.matmul import gradients
from pallas_kernels.shapes import Grouped, Projected
from pallas_kernels.split_k import SplitKPartials


def matmul(x: Grouped, weight: MaybeQuantized, backend: Backend) -> Projected:
    """x times an [out, inner] weight, whose rows fall into equal runs, one for each group of x."""
    return matmuls(SplitKPartials.of(x), [weight], backend, jnp.float32)[0].value()


def matmuls(
    x: SplitKPartials, weights: Sequence[MaybeQuantized], backend: Backend, dtype: DTypeLike
) -> list[SplitKPartials]:
    """`matmul` for several weights that share an input. x may have its groups flattened.

    A split-K matmul returns partial sums, which the next kernel adds.
    """
    kernels = gradients if backend.differentiable else backend.implementation("matmul")
    return kernels.matmuls(x, weights, backend, dtype)
