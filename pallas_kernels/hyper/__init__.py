"""Hyper-connections: writing a sublayer's output into the stream, and reading the next's input."""

from jaxtyping import Array, Bool, Float, Float32

from pallas_kernels.backend import Backend
from pallas_kernels.formats import BLOCK
from pallas_kernels.hyper import cpp, gpu, reference
from pallas_kernels.hyper.reference import HyperSettings, HyperWeights, Seam
from pallas_kernels.rows.reference import Norm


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
    if backend.kernels == "pallas":
        return gpu.seam(stream, output, weights, settings, norm, valid, backend)
    if backend.kernels == "cpp" and stream.shape[2] % BLOCK == 0:
        stream, pre = cpp.connect(stream, output, weights, settings, backend)
    else:
        stream, pre = reference.connect(stream, output, weights, settings)
    return Seam(stream, pre, reference.sublayer_input(stream, pre, norm, valid))
