"""The routed experts: a grouped product with MXFP4 weights and a clamped SwiGLU."""

from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.backend import Backend
from pallas_kernels.formats import QuantizedArray
from pallas_kernels.moe import reference
from pallas_kernels.moe.types import ExpertWeights, MappedExperts


def routed_experts(
    x: Float[Array, "tokens hidden"],
    topk_ids: Int32[Array, "tokens top_k"],
    topk_weights: Float32[Array, "tokens top_k"],
    weights: ExpertWeights | MappedExperts,
    limit: float,
    backend: Backend,
) -> Float32[Array, "tokens hidden"]:
    """The weighted sum of each token's top-k experts. An id of -1 is skipped."""
    if isinstance(weights, ExpertWeights) and not isinstance(weights.gate, QuantizedArray):
        return reference.float_experts(x, topk_ids, topk_weights, weights, limit)
    return backend.implementation("experts").packed_experts(
        x, topk_ids, topk_weights, weights, limit, backend
    )
