"""Bringing the ranks' tokens to the devices that hold their experts, and the results back.

A small step gathers every rank's tokens on every device, which takes the fewest launches. A large
one with expert parallelism is an all-to-all. Neither drops a token, however uneven the routing.
"""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from sharding.collectives import all_ranks, local_ids, sum_for_own_rank
from sharding.parallel_config import DATA, EVERY, TENSOR, ParallelConfig

_CAPACITIES = 4
_DEVIATIONS = 4  # With even routing, about one step in 500 then needs more than the least, at DP 8.

type Experts = Callable[[Array, Array, Array], Float32[Array, "tokens hidden"]]
"""Takes rows, the ids of their experts on this device or -1, and their weights."""


def dispatch(
    parallel: ParallelConfig,
    experts: Experts,
    local_experts: int,
    x: Float[Array, "tokens hidden"],
    topk_ids: Int32[Array, "tokens top_k"],
    topk_weights: Float32[Array, "tokens top_k"],
) -> Float[Array, "tokens hidden"]:
    """This device's part of the routed experts' sum. The rank's devices have yet to add theirs."""
    if parallel.uses_all_to_all(len(x)):
        return _all_to_all(parallel, experts, local_experts, x, topk_ids, topk_weights)
    x, topk_ids, topk_weights = (all_ranks(parallel, a) for a in (x, topk_ids, topk_weights))
    if axes := parallel.mesh_axes("experts"):
        topk_ids = local_ids(topk_ids, axes, local_experts)
    partial = experts(x, topk_ids, topk_weights)
    return sum_for_own_rank(parallel, partial.astype(x.dtype)) if parallel.data > 1 else partial


def capacities(tokens: int, top_k: int, local_experts: int, all_experts: int) -> list[int]:
    """The numbers of rows that a device can send to each other one; a step takes the least it can.

    XLA's shapes are static. The first is what even routing needs, and the last holds every token.
    """
    chance = 1 - math.comb(all_experts - local_experts, top_k) / math.comb(all_experts, top_k)
    even = tokens * chance + _DEVIATIONS * math.sqrt(tokens * chance * (1 - chance))
    share = min(even / tokens, 1)
    steps = range(_CAPACITIES)
    return sorted({math.ceil(tokens * share ** (step / (_CAPACITIES - 1))) for step in steps})


def _all_to_all(
    parallel: ParallelConfig,
    experts: Experts,
    local_experts: int,
    x: Float[Array, "tokens hidden"],
    topk_ids: Int32[Array, "tokens top_k"],
    topk_weights: Float32[Array, "tokens top_k"],
) -> Float32[Array, "tokens hidden"]:
    """All of a rank's devices have its tokens, so each serves those in its place in the others."""
    (tokens, top_k), ranks = topk_ids.shape, jnp.arange(parallel.data)
    holders = ranks * parallel.tensor + lax.axis_index(TENSOR)
    is_sent = (topk_ids // local_experts == holders[:, None, None]).any(2)
    place = jnp.where(is_sent, is_sent.cumsum(1) - 1, tokens)
    slots = jnp.full(place.shape, tokens).at[ranks[:, None], place]
    source = slots.set(jnp.arange(tokens), mode="drop")
    sizes = capacities(tokens, top_k, local_experts, local_experts * parallel.size)
    choice = (lax.pmax(is_sent.sum(1).max(), EVERY) > jnp.array(sizes)).sum()
    # An id is sent one higher, so that a row of zeros has no experts.
    routing = jnp.hstack([topk_ids + 1, lax.bitcast_convert_type(topk_weights, jnp.int32)])

    def send(size: int) -> list[Array]:
        """The rows are padded again on arrival, so that the experts are compiled once."""
        sent = (a.at[source[:, :size]].get(mode="fill", fill_value=0) for a in (x, routing))
        padding = (0, 0), (0, tokens - size), (0, 0)
        return [jnp.pad(lax.all_to_all(each, DATA, 0, 0), padding) for each in sent]

    def bring_back(size: int, results: Float[Array, "ranks tokens hidden"]) -> Array:
        returned = lax.all_to_all(results[:, :size], DATA, 0, 0)
        by_rank = returned.at[ranks[:, None], place].get(mode="fill", fill_value=0)
        return by_rank.sum(0, jnp.float32)

    received = lax.switch(choice, [functools.partial(send, size) for size in sizes])
    rows, words = (each.reshape(parallel.data * tokens, -1) for each in received)
    ids = local_ids(words[:, :top_k] - 1, parallel.mesh_axes("experts"), local_experts)
    results = experts(rows, ids, lax.bitcast_convert_type(words[:, top_k:], jnp.float32))
    results = results.astype(x.dtype).reshape(parallel.data, tokens, -1)
    return lax.switch(choice, [functools.partial(bring_back, size) for size in sizes], results)
