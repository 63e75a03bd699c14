"""Hyper-connections: writing a sublayer's output into the copies of the stream."""

from jaxtyping import Array, Float, Float32

from pallas_kernels.backend import Backend
from pallas_kernels.formats import BLOCK
from pallas_kernels.hyper import cpp, reference
from pallas_kernels.hyper.reference import HyperSettings, HyperWeights


def connect(
    stream: Float[Array, "tokens copies hidden"],
    output: Float[Array, "tokens hidden"],
    weights: HyperWeights,
    settings: HyperSettings,
    backend: Backend,
) -> tuple[Float[Array, "tokens copies hidden"], Float32[Array, "tokens copies"]]:
    """The new stream, and how the next sublayer mixes its copies."""
    if backend.kernels == "cpp" and stream.shape[2] % BLOCK == 0:
        return cpp.connect(stream, output, weights, settings, backend)
    return reference.connect(stream, output, weights, settings)
