"""The router's top-k as a Pallas kernel, a program for each token."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.backend import Backend
from pallas_kernels.pallas_triton.indexing import full_range, read, write
from pallas_kernels.pallas_triton.launch import launch
from pallas_kernels.router.types import Routing
from pallas_kernels.shapes import TopK
from pallas_kernels.tile_configs import tile_for


def route(routing: Routing, top_k: int, factor: float, backend: Backend) -> TopK:
    tokens, experts = routing.logits.shape
    in_image, valid = routing.in_image.astype(jnp.int32), routing.valid.astype(jnp.int32)
    routing = routing._replace(in_image=in_image, valid=valid)
    out = tuple(jax.ShapeDtypeStruct((tokens, top_k), t) for t in (jnp.int32, jnp.float32))
    tile = tile_for(backend, "router", tokens, (experts,), jnp.float32)
    kernel = functools.partial(_kernel, factor)
    return launch("router", kernel, [routing], out, (tokens,), backend, tile=tile)


def _kernel(factor: float, routing: Any, outs: Any) -> None:
    token, count, top_k = pl.program_id(0), routing.logits.shape[1], outs[0].shape[1]
    experts, places = full_range(count), full_range(top_k)
    logits = read(routing.logits, token, experts)
    scores = jnp.sqrt(jnp.maximum(logits, 0) + jnp.log1p(jnp.exp(-jnp.abs(logits))))
    bias, image_bias = read(routing.bias, experts), read(routing.image_bias, experts)
    ranks = scores + jnp.where(read(routing.in_image, token) != 0, image_bias, bias)
    # A NaN must still choose a real expert, and reaches the result through the top-k weights.
    ranks = jnp.where(experts.ids < count, jnp.where(ranks == ranks, ranks, jnp.inf), -jnp.inf)
    topk_ids, weights = jnp.zeros_like(places.ids), jnp.zeros(len(places.ids), jnp.float32)
    for place in range(top_k):
        best = jnp.where(ranks == ranks.max(), experts.ids, count - 1).min()
        topk_ids = jnp.where(places.ids == place, best, topk_ids)
        best_score = jnp.where(experts.ids == best, scores, 0).sum()
        weights = jnp.where(places.ids == place, best_score, weights)
        ranks = jnp.where(experts.ids == best, -jnp.inf, ranks)
    write(outs[0], token, places, value=jnp.where(read(routing.valid, token) != 0, topk_ids, -1))
    write(outs[1], token, places, value=factor * weights / (weights.sum() + 1e-20))
