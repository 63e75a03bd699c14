"""Hyper-connections: mix a sublayer's output into the residual, and make the next one's input."""

import functools

from pallas_kernels.backend import Backend
from pallas_kernels.derivatives import with_derivative_of
from pallas_kernels.hyper_connection import reference
from pallas_kernels.hyper_connection.types import HyperConnectionInput, HyperConnectionOutput


def hyper_connection(inputs: HyperConnectionInput, backend: Backend) -> HyperConnectionOutput:
    kernels = backend.implementation("hyper_connection")
    plain, fast = (
        functools.partial(m.hyper_connection, backend=backend) for m in (reference, kernels)
    )
    needs_derivative = backend.differentiable and kernels is not reference
    return (with_derivative_of(plain, fast) if needs_derivative else fast)(inputs)
