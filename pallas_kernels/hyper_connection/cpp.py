"""Hyper-connections in C++, in place."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32

from pallas_kernels.backend import Backend
from pallas_kernels.cpp.library import call, with_derivative_of
from pallas_kernels.formats import BLOCK
from pallas_kernels.hyper_connection import reference
from pallas_kernels.hyper_connection.types import HyperConnectionOutput, HyperSettings, HyperWeights
from pallas_kernels.norm_rope_store.types import Norm


def hyper_connection(
    residual: Float[Array, "tokens copies hidden"],
    output: Float32[Array, "tokens hidden"],
    weights: HyperWeights,
    settings: HyperSettings,
    norm: Norm,
    valid: Bool[Array, " tokens"],
    backend: Backend,
) -> HyperConnectionOutput:
    if residual.shape[2] % BLOCK:
        return reference.hyper_connection(residual, output, weights, settings, norm, valid, backend)
    residual, pre = mix_residual(residual, output, weights, settings, backend)
    return HyperConnectionOutput(
        residual, pre, reference.sublayer_input(residual, pre, norm, valid)
    )


def mix_residual(
    residual: Float[Array, "tokens copies hidden"],
    output: Float[Array, "tokens hidden"],
    weights: HyperWeights,
    settings: HyperSettings,
    backend: Backend,
) -> tuple[Float[Array, "tokens copies hidden"], Float32[Array, "tokens copies"]]:
    def fast(residual: Array, output: Array, weights: HyperWeights) -> tuple[Array, Array]:
        written, pre = call(
            "mix_residual",
            backend,
            [residual.shape, residual.shape[:2]],
            *(array.astype(jnp.float32) for array in (residual, output, *weights)),
            in_place=True,
            norm_eps=np.float32(settings.norm_eps),
            eps=np.float32(settings.eps),
            sinkhorn_iters=settings.sinkhorn_iters,
        )
        return written.astype(residual.dtype), pre

    plain = functools.partial(reference.mix_residual, settings=settings)
    return with_derivative_of(plain, fast)(residual, output, weights)
