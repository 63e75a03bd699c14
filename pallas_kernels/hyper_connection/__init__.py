"""Hyper-connections: writing a sublayer's output into the stream, and reading the next's input."""

from jaxtyping import Array, Bool, Float, Float32

from pallas_kernels.backend import Backend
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
    """`norm` is the next sublayer's."""
    kernels = backend.implementation("hyper_connection")
    return kernels.seam(stream, output, weights, settings, norm, valid, backend)
