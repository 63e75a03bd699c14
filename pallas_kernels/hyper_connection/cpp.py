"""Hyper-connections in C++, in place."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.backend import Backend
from pallas_kernels.cpp.library import call
from pallas_kernels.formats import BLOCK
from pallas_kernels.hyper_connection import reference
from pallas_kernels.hyper_connection.types import HyperConnectionInput, HyperConnectionOutput


def hyper_connection(inputs: HyperConnectionInput, backend: Backend) -> HyperConnectionOutput:
    residual, output, weights, settings, norm, valid = inputs
    if residual.shape[2] % BLOCK:
        return reference.hyper_connection(inputs, backend)
    shapes = residual.shape, residual.shape[:2], output.shape
    written, pre, x = call(
        "hyper_connection",
        backend,
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        *(array.astype(jnp.float32) for array in (residual, output, *weights, norm.weight)),
        valid,
        in_place=True,
        norm_eps=np.float32(settings.norm_eps),
        eps=np.float32(settings.eps),
        input_eps=np.float32(norm.eps),
        sinkhorn_iters=settings.sinkhorn_iters,
    )
    return HyperConnectionOutput(written.astype(residual.dtype), pre, x.astype(residual.dtype))
