"""Hyper-connections: writing a sublayer's output into the stream, and reading the next's input."""

from jaxtyping import Array, Bool, Float, Float32

from pallas_kernels.backend import Backend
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
    """`norm` is the next sublayer's."""
    kernels = backend.implementation("hyper_connection")
    return kernels.hyper_connection(residual, output, weights, settings, norm, valid, backend)
