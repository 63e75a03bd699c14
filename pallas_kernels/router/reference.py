"""The router's top-k in XLA."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backend import Backend
from pallas_kernels.router.types import Routing
from pallas_kernels.shapes import TopK


def route(routing: Routing, top_k: int, factor: float, backend: Backend) -> TopK:
    scores = jnp.sqrt(jax.nn.softplus(routing.logits))
    bias = jnp.where(routing.in_image[:, None], routing.image_bias, routing.bias)
    _, topk_ids = lax.top_k(scores + bias, top_k)
    scores = jnp.take_along_axis(scores, topk_ids, 1)
    total = scores.sum(1, keepdims=True) + 1e-20
    return jnp.where(routing.valid[:, None], topk_ids, -1), factor * scores / total
