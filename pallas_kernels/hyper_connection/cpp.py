"""Hyper-connections in C++, in place."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32

from pallas_kernels.backend import Backend
from pallas_kernels.cpp.library import call, with_derivative_of
from pallas_kernels.formats import BLOCK
from pallas_kernels.hyper_connection import reference
from pallas_kernels.hyper_connection.types import HyperSettings, HyperWeights, Seam
from pallas_kernels.norm_rope_store.types import Norm


def seam(
    stream: Float[Array, "tokens copies hidden"],
    output: Float32[Array, "tokens hidden"],
    weights: HyperWeights,
    settings: HyperSettings,
    norm: Norm,
    valid: Bool[Array, " tokens"],
    backend: Backend,
) -> Seam:
    if stream.shape[2] % BLOCK:
        return reference.seam(stream, output, weights, settings, norm, valid, backend)
    stream, pre = connect(stream, output, weights, settings, backend)
    return Seam(stream, pre, reference.sublayer_input(stream, pre, norm, valid))


def connect(
    stream: Float[Array, "tokens copies hidden"],
    output: Float[Array, "tokens hidden"],
    weights: HyperWeights,
    settings: HyperSettings,
    backend: Backend,
) -> tuple[Float[Array, "tokens copies hidden"], Float32[Array, "tokens copies"]]:
    def fast(stream: Array, output: Array, weights: HyperWeights) -> tuple[Array, Array]:
        written, pre = call(
            "connect",
            backend,
            [stream.shape, stream.shape[:2]],
            *(array.astype(jnp.float32) for array in (stream, output, *weights)),
            in_place=True,
            norm_eps=np.float32(settings.norm_eps),
            eps=np.float32(settings.eps),
            sinkhorn_iters=settings.sinkhorn_iters,
        )
        return written.astype(stream.dtype), pre

    plain = functools.partial(reference.connect, settings=settings)
    return with_derivative_of(plain, fast)(stream, output, weights)
