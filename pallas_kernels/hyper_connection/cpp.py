"""Hyper-connections in C++, in place."""

import jax.numpy as jnp
import numpy as np

from pallas_kernels.backend import Backend
from pallas_kernels.cpp.library import call, with_derivative_of
from pallas_kernels.formats import BLOCK
from pallas_kernels.hyper_connection import reference
from pallas_kernels.hyper_connection.types import HyperConnectionInput, HyperConnectionOutput
from pallas_kernels.shapes import CopyWeights, Residual


def hyper_connection(inputs: HyperConnectionInput, backend: Backend) -> HyperConnectionOutput:
    if inputs.residual.shape[2] % BLOCK:
        return reference.hyper_connection(inputs, backend)
    residual, pre = mix_residual(inputs, backend)
    x = reference.sublayer_input(residual, pre, inputs.norm, inputs.valid)
    return HyperConnectionOutput(residual, pre, x)


def mix_residual(inputs: HyperConnectionInput, backend: Backend) -> tuple[Residual, CopyWeights]:
    def fast(inputs: HyperConnectionInput) -> tuple[Residual, CopyWeights]:
        residual, output, weights, settings, _, _ = inputs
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

    return with_derivative_of(reference.mix_residual, fast)(inputs)
