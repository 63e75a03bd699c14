"""The router's top-k in XLA."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float32

from pallas_kernels.backend import Backend
from pallas_kernels.derivatives import TOP_K_CHOICE
from pallas_kernels.router.types import Routing
from pallas_kernels.shapes import TopK


def route(routing: Routing, top_k: int, factor: float, backend: Backend) -> TopK:
    bias = jnp.where(routing.in_image[:, None], routing.image_bias, routing.bias)
    _, topk_ids = lax.top_k(_scores(lax.stop_gradient(routing.logits)) + bias, top_k)
    if (replayed := routing.replayed) is not None:
        is_given = (replayed >= 0).all(1, keepdims=True)
        topk_ids = jnp.where(is_given, jnp.minimum(replayed, len(routing.bias) - 1), topk_ids)
    topk_ids = checkpoint_name(topk_ids, TOP_K_CHOICE)
    # Only the chosen are differentiated: the slope is infinite where a score has underflowed.
    scores = _scores(jnp.take_along_axis(routing.logits, topk_ids, 1))
    total = scores.sum(1, keepdims=True) + 1e-20
    return jnp.where(routing.valid[:, None], topk_ids, -1), factor * scores / total


def _scores(logits: Float32[Array, "tokens n"]) -> Float32[Array, "tokens n"]:
    return jnp.sqrt(jax.nn.softplus(logits))
