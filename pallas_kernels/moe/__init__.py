"""The routed experts: a grouped product with MXFP4 weights and a clamped SwiGLU."""

from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.backend import Backend
from pallas_kernels.formats import Packed
from pallas_kernels.moe import reference
from pallas_kernels.moe.types import ExpertWeights, MappedExperts


def routed_experts(
    x: Float[Array, "tokens hidden"],
    chosen: Int32[Array, "tokens active"],
    gates: Float32[Array, "tokens active"],
    weights: ExpertWeights | MappedExperts,
    limit: float,
    backend: Backend,
) -> Float32[Array, "tokens hidden"]:
    """The sum of each token's chosen experts, weighted by `gates`. A choice of -1 is skipped."""
    if isinstance(weights, ExpertWeights) and not isinstance(weights.gate, Packed):
        return reference.float_experts(x, chosen, gates, weights, limit)
    return backend.implementation("experts").packed_experts(
        x, chosen, gates, weights, limit, backend
    )
