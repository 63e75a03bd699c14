"""The experts' MXFP4 matmul in C++, from stacks or straight from the checkpoint's files."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pallas_kernels.backend import Backend
from pallas_kernels.cpp.library import call
from pallas_kernels.moe.types import ExpertWeights, MappedExperts
from pallas_kernels.shapes import Hidden, HiddenF32, TopK


def mxfp4_experts(
    x: Hidden, topk: TopK, weights: ExpertWeights | MappedExperts, limit: float, backend: Backend
) -> HiddenF32:
    width = weights.width if isinstance(weights, MappedExperts) else weights.gate.data.shape[1]
    settings: Any = {"limit": np.float32(limit), "rounds": backend.rounds(width * x.shape[1])}

    def run(name: str, x: Array, *operands: Array, **attributes: Any) -> Array:
        return call(
            name, backend, x.shape, x.astype(jnp.float32), *operands, **settings, **attributes
        )

    if isinstance(weights, MappedExperts):
        operands = x, *topk, weights.files, weights.places
        return run("mapped_experts", *operands, width=width)
    return run("experts", x, *topk, *jax.tree.leaves(weights))
