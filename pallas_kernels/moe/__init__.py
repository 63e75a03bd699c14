"""The routed experts: a grouped MXFP4 matmul (fused MoE) with a clamped SwiGLU."""

import functools

from pallas_kernels.backend import Backend
from pallas_kernels.derivatives import with_derivative_of
from pallas_kernels.formats import QuantizedArray
from pallas_kernels.moe import gradients, reference
from pallas_kernels.moe.types import ExpertWeights, MappedExperts
from pallas_kernels.shapes import Hidden, HiddenF32, TopKIds, TopKWeights


def routed_experts(
    x: Hidden,
    topk_ids: TopKIds,
    topk_weights: TopKWeights,
    weights: ExpertWeights | MappedExperts,
    limit: float,
    backend: Backend,
) -> HiddenF32:
    """The weighted sum of each token's top-k experts. An id of -1 is skipped."""
    if isinstance(weights, ExpertWeights) and not isinstance(weights.gate, QuantizedArray):
        return reference.float_experts(x, (topk_ids, topk_weights), weights, limit)
    plain, fast = (
        functools.partial(module.mxfp4_experts, limit=limit, backend=backend)
        for module in (gradients, backend.implementation("experts"))
    )
    experts = with_derivative_of(plain, fast) if backend.differentiable else fast
    return experts(x, (topk_ids, topk_weights), weights)
