"""Hyper-connections: mix a sublayer's output into the residual, and make the next one's input."""

from pallas_kernels.backend import Backend
from pallas_kernels.hyper_connection.types import HyperConnectionInput, HyperConnectionOutput


def hyper_connection(inputs: HyperConnectionInput, backend: Backend) -> HyperConnectionOutput:
    return backend.implementation("hyper_connection").hyper_connection(inputs, backend)
