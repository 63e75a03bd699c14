"""Choosing tokens from logits, of which each device of a rank has its part of the vocabulary.

The token at position p is the argmax of the processed logits plus Gumbel noise keyed by the
request's seed and p. Nothing else enters, so a seeded sample does not depend on how it is served.
The devices exchange a few numbers for each row, and never the logits.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from flashjax.engine.step import NO_TOKEN
from flashjax.planning.limits import SAMPLER_CHUNK
from sharding.collectives import all_reduce, exchange, vocab_start
from sharding.parallel_config import ParallelConfig

_GREEDY_BELOW = 1e-5
_FEW = 8  # If top-k and top-p apply to no more than one in this many, they skip the other rows.

type Logits = Float32[Array, "rows shard"]
type Tokens = Int32[Array, " rows"]


class SamplingMetadata(NamedTuple):
    """An entry for each row of logits."""

    position: Int32[Array, " rows"]
    seed: UInt32[Array, "rows 2"]
    temperature: Float32[Array, " rows"]
    top_k: Int32[Array, " rows"]
    top_p: Float32[Array, " rows"]
    min_p: Float32[Array, " rows"]

    @property
    def draws(self) -> Bool[Array, " rows"]:
        return self.temperature >= _GREEDY_BELOW

    @property
    def truncates(self) -> Bool[Array, " rows"]:
        return self.draws & ((self.top_k > 0) | (self.top_p < 1))

    def take(self, rows: Array | slice) -> "SamplingMetadata":
        return SamplingMetadata._make(field[rows] for field in self)


class LogitsProcessor(NamedTuple):
    applies: Bool[Array, " rows"]
    run: Callable[[Logits, Int32[Array, " rows"]], Logits]  # Takes some rows, and their numbers.


def sample_tokens(
    parallel: ParallelConfig,
    logits: Logits,
    metadata: SamplingMetadata,
    processor: LogitsProcessor | None = None,
) -> Tokens:
    """Rows are sorted by the work that they need, and those that are only greedy are left out."""
    needs_work = metadata.draws | processor.applies if processor else metadata.draws
    work = needs_work.astype(jnp.int32) + metadata.draws + metadata.truncates
    work += metadata.truncates & (metadata.top_k > 0) & (metadata.top_p < 1)
    order, size = jnp.argsort(-work), min(len(logits), SAMPLER_CHUNK)

    def choose(chunk: Array, tokens: Tokens) -> Tokens:
        rows = lax.dynamic_slice_in_dim(order, chunk * size, size)
        some = processor.run(logits[rows], rows) if processor else logits[rows]
        return tokens.at[rows].set(_choose(parallel, some, metadata.take(rows)))

    likeliest, _ = _likeliest(parallel, logits)
    return lax.fori_loop(0, -(-needs_work.sum() // size), choose, likeliest)


def gumbel_noise(metadata: SamplingMetadata, token_ids: Int32[Array, " shard"]) -> Logits:
    """These entries of `jax.random.gumbel(fold_in(seed, position), [vocab])`, bit for bit."""
    seeds = jax.random.wrap_key_data(metadata.seed, impl="threefry2x32")
    keys = jax.random.key_data(jax.vmap(jax.random.fold_in)(seeds, metadata.position))
    counters = token_ids.astype(jnp.uint32)[None]
    first, second = threefry2x32_p.bind(keys[:, :1], keys[:, 1:], 0 * counters, counters)
    from_one_to_two = lax.bitcast_convert_type((first ^ second) >> 9 | 0x3F800000, jnp.float32)
    return -jnp.log(-jnp.log(jnp.maximum(from_one_to_two - 1, jnp.finfo(jnp.float32).tiny)))


def _likeliest(parallel: ParallelConfig, logits: Logits) -> tuple[Tokens, Float32[Array, " rows"]]:
    """And its logit. A NaN or +inf must fail its request, and not pass for a token."""
    own = jnp.where(logits < jnp.inf, logits, jnp.inf)
    ids = own.argmax(1).astype(jnp.int32) + vocab_start(parallel, own.shape[1])
    values, ids = exchange(parallel, own.max(1), ids)
    top = values.max(0)
    return jnp.where(jnp.isfinite(top), _of_the_best(values, ids), NO_TOKEN), top


def _of_the_best(values: Float32[Array, "devices rows"], entries: Array) -> Array:
    """A tie goes to the first device, and so to the lowest token."""
    return jnp.take_along_axis(entries, values.argmax(0)[None], 0)[0]


def _choose(parallel: ParallelConfig, logits: Logits, metadata: SamplingMetadata) -> Tokens:
    """Temperature, then min-p, top-k and top-p, each on what the one before has left."""
    likeliest, top = _likeliest(parallel, logits)

    def draw() -> Tokens:
        temperature = jnp.maximum(metadata.temperature, _GREEDY_BELOW)[:, None]
        gaps = jnp.abs(top[:, None] - logits) / temperature
        gaps = jnp.where(jnp.exp(-gaps) >= metadata.min_p[:, None], gaps, jnp.inf)
        ids = jnp.arange(logits.shape[1]) + vocab_start(parallel, logits.shape[1])
        scores = gumbel_noise(metadata, ids) - gaps
        drawn = _of_the_best(*exchange(parallel, scores.max(1), ids[scores.argmax(1)]))

        def truncated(count: int) -> Callable[[], Tokens]:
            some = gaps[:count], scores[:count], metadata.take(slice(count))
            return lambda: drawn.at[:count].set(_draw_within_cuts(parallel, *some))

        sizes = [len(gaps) // _FEW, len(gaps)] if len(gaps) > _FEW else [len(gaps)]
        branch = (metadata.truncates.sum() > jnp.array([0, *sizes[:-1]])).sum()
        drawn = lax.switch(branch, [lambda: drawn, *map(truncated, sizes)])
        return jnp.where(metadata.draws & (likeliest != NO_TOKEN), drawn, likeliest)

    return lax.cond(metadata.draws.any(), draw, lambda: likeliest)


def _draw_within_cuts(
    parallel: ParallelConfig, gaps: Logits, scores: Logits, metadata: SamplingMetadata
) -> Tokens:
    """The best score among the tokens that top-k and top-p keep, with no sort.

    A candidate is kept unless the likelier tokens already fill the top-k or the top-p. If they do,
    the next candidate is the best of those. That takes few rounds, as the noise favours them too.
    """
    has_top_k = metadata.truncates & (metadata.top_k > 0)
    has_top_p = metadata.truncates & (metadata.top_p < 1)
    start = vocab_start(parallel, gaps.shape[1])

    def below(bound: Float32[Array, " rows"]) -> tuple[Array, ...]:
        """Of the tokens with smaller gaps: their number, their mass, the best, and its gap."""
        inside = gaps < bound[:, None]
        left = jnp.where(inside, scores, -jnp.inf)
        best = left.argmax(1).astype(jnp.int32)
        counts, masses, values, ids, own_gaps = exchange(
            parallel,
            inside.sum(1, jnp.int32),
            jnp.where(inside, jnp.exp(-gaps), 0).sum(1),
            left.max(1),
            best + start,
            jnp.take_along_axis(gaps, best[:, None], 1)[:, 0],
        )
        return counts.sum(0), masses.sum(0), *(_of_the_best(values, a) for a in (ids, own_gaps))

    def try_candidate(state: tuple[Tokens, Array, Array]) -> tuple[Tokens, Array, Array]:
        token, gap, _ = state
        count, mass, next_token, next_gap = below(gap)
        is_full = has_top_k & (count >= metadata.top_k) | has_top_p & (mass >= enough)
        is_out = is_full & (next_gap < gap) & (count > 0)
        return jnp.where(is_out, next_token, token), jnp.where(is_out, next_gap, gap), is_out.any()

    # Top-p's total is that of the top-k.
    _, total, token, gap = below(
        _top_k_bound(parallel, gaps, metadata.top_k, has_top_k & has_top_p)
    )
    enough = metadata.top_p * total
    return lax.while_loop(lambda state: state[2], try_candidate, (token, gap, jnp.array(True)))[0]


def _top_k_bound(
    parallel: ParallelConfig, gaps: Logits, top_k: Int32[Array, " rows"], applies: Array
) -> Float32[Array, " rows"]:
    """Just above the k-th smallest gap.

    Non-negative floats order as their bits do, so it is found a bit at a time.
    """
    bits = lax.bitcast_convert_type(gaps, jnp.int32)

    def refine(step: Array, cut: Array) -> Array:
        trial = cut | 1 << (30 - step).astype(jnp.int32)
        count = all_reduce(parallel, (bits < trial[:, None]).sum(1, jnp.int32))
        return jnp.where(count < top_k, trial, cut)

    steps = jnp.where(applies.any(), 31, 0)
    cut = lax.fori_loop(0, steps, refine, jnp.zeros(len(gaps), jnp.int32))
    # A subnormal bound would be flushed to zero, and would then keep nothing.
    bound = lax.bitcast_convert_type(cut.clip(0x007FFFFF, 0x7F7FFFFF) + 1, jnp.float32)
    return jnp.where(applies, bound, jnp.inf)
