"""Choosing tokens from logits, of which each device of a rank has its part of the vocabulary.

The token at position p is the argmax of the processed logits plus Gumbel noise keyed by the
request's seed and p. Nothing else enters, so a seeded sample does not depend on how it is served.
The devices exchange a few candidates for each row, and never the logits.

No collective is inside a loop whose length depends on the data. On a GPU, such a loop could not be
in a command buffer, so the host would have to wait for the device to learn when it ends.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from flashjax.engine.step import NO_TOKEN
from flashjax.planning.limits import SAMPLER_CHUNK
from sharding.collectives import exchange, vocab_start
from sharding.parallel_config import ParallelConfig

_GREEDY_BELOW = 1e-5
_GROUPS, _LEAST_GROUP = 4, 8  # Rows are worked on in groups, so that those with less to do skip it.
# A row has about as many candidates as the log of its vocabulary at worst. The chance that 129,280
# equally likely tokens have more than this is below 1e-15.
_CANDIDATES = 48

type Rows = Int32[Array, " rows"]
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
    """`run` takes some rows and their numbers, and leaves those that it does not apply to.

    It also says where all that a device has left is a last resort, for when no other has a token.
    """

    applies: Bool[Array, " rows"]
    run: Callable[[Logits, Rows], tuple[Logits, Bool[Array, " rows"]]]


class _Candidates(NamedTuple):
    """Tokens whose score no likelier token beats. Whatever top-k and top-p cut, one wins."""

    scores: Float32[Array, "rows candidates"]  # -inf where there is none.
    gaps: Float32[Array, "rows candidates"]
    ids: Int32[Array, "rows candidates"]

    def best_below(self, bound: Float32[Array, " rows"]) -> "_Candidates":
        """In each row, the one with the best score among those with a smaller gap."""
        scores = jnp.where(self.gaps < bound[:, None], self.scores, -jnp.inf)
        best = scores.argmax(1)[:, None]
        gaps, ids = (jnp.take_along_axis(each, best, 1)[:, 0] for each in (self.gaps, self.ids))
        return _Candidates(scores.max(1), gaps, ids)


def sample_tokens(
    parallel: ParallelConfig,
    logits: Logits,
    metadata: SamplingMetadata,
    processor: LogitsProcessor | None = None,
    is_a_guess: bool = False,
) -> Tokens:
    """Temperature, then min-p, top-k and top-p, each on what the one before has left.

    A guess saves some collectives, by taking top-p of all the tokens and not of the top-k.
    """
    if parallel.tensor > 1 or len(logits) <= SAMPLER_CHUNK:
        return _sample(parallel, logits, metadata, processor, is_a_guess)

    def sample_chunk(chunk: Array, tokens: Tokens) -> Tokens:
        rows = jnp.minimum(chunk * SAMPLER_CHUNK + jnp.arange(SAMPLER_CHUNK), len(logits) - 1)
        own = processor and LogitsProcessor(
            processor.applies[rows], lambda some, among: processor.run(some, rows[among])
        )
        return tokens.at[rows].set(_sample(parallel, logits[rows], metadata.take(rows), own, False))

    chunks = -(-len(logits) // SAMPLER_CHUNK)
    return lax.fori_loop(0, chunks, sample_chunk, jnp.zeros(len(logits), jnp.int32))


def gumbel_noise(metadata: SamplingMetadata, token_ids: Int32[Array, "#rows ids"]) -> Logits:
    """These entries of `jax.random.gumbel(fold_in(seed, position), [vocab])`, bit for bit."""
    high, low, position = *metadata.seed.T[..., None], metadata.position[:, None].astype(jnp.uint32)
    key, counters = threefry2x32_p.bind(high, low, 0 * position, position), token_ids.astype("u4")
    first, second = threefry2x32_p.bind(*key, 0 * counters, counters)
    from_one_to_two = lax.bitcast_convert_type((first ^ second) >> 9 | 0x3F800000, jnp.float32)
    return -jnp.log(-jnp.log(jnp.maximum(from_one_to_two - 1, jnp.finfo(jnp.float32).tiny)))


def _sample(
    parallel: ParallelConfig,
    raw: Logits,
    metadata: SamplingMetadata,
    processor: LogitsProcessor | None,
    is_a_guess: bool,
) -> Tokens:
    logits, is_last_resort = raw, jnp.zeros(len(raw), bool)
    if processor:
        order, results = jnp.argsort(~processor.applies), (logits, is_last_resort)
        logits, is_last_resort = _for_rows(
            order, processor.applies, lambda rows: processor.run(raw[rows], rows), results
        )
    ids = jnp.arange(raw.shape[1], dtype=jnp.int32) + vocab_start(parallel, raw.shape[1])
    likeliest, top, is_overruled = _likeliest(parallel, logits, ids, is_last_resort)
    draws, truncates = (
        each & (likeliest != NO_TOKEN) for each in (metadata.draws, metadata.truncates)
    )
    has_both = truncates & (metadata.top_k > 0) & (metadata.top_p < 1)
    order = jnp.argsort(-(draws.astype(jnp.int32) + truncates + has_both))

    def gaps_of(rows: Rows) -> Logits:
        """How far each token is from the likeliest, at the row's temperature."""
        temperature = jnp.maximum(metadata.temperature[rows, None], _GREEDY_BELOW)
        gaps = jnp.abs(top[rows, None] - logits[rows]) / temperature
        is_kept = (jnp.exp(-gaps) >= metadata.min_p[rows, None]) & ~is_overruled[rows, None]
        return jnp.where(is_kept, gaps, jnp.inf)

    def own_candidates(rows: Rows) -> _Candidates:
        gaps, own = gaps_of(rows), metadata.take(rows)
        # The likeliest token is never cut, so what scores well below it cannot win.
        floor = (
            gumbel_noise(own, likeliest[rows, None])[:, 0] - 1e-3 if parallel.tensor > 1 else -1e30
        )
        every = _Candidates(
            gumbel_noise(own, ids[None]) - gaps, gaps, jnp.broadcast_to(ids, gaps.shape)
        )
        return _walk(every, truncates[rows], floor, lambda best: best, _no_candidates(len(rows)))

    own = _for_rows(order, draws, own_candidates, _no_candidates(len(raw)))
    candidates = _Candidates._make(jnp.hstack(list(each)) for each in exchange(parallel, *own))
    drawn = candidates.best_below(jnp.full(len(raw), jnp.inf)).ids

    bound = jnp.full(len(raw), jnp.inf)
    if not is_a_guess or parallel.tensor == 1:
        bound = _top_k_bound(parallel, gaps_of, order, metadata.top_k, has_both)
    kept = _best_kept(parallel, gaps_of, order, truncates, candidates, metadata, bound)
    return jnp.where(truncates & (kept >= 0), kept, jnp.where(draws & ~truncates, drawn, likeliest))


def _likeliest(
    parallel: ParallelConfig, logits: Logits, ids: Array, is_last_resort: Bool[Array, " rows"]
) -> tuple[Tokens, Float32[Array, " rows"], Bool[Array, " rows"]]:
    """With its logit, and whether this device's last resort is not needed."""
    own = jnp.where(logits < jnp.inf, logits, jnp.inf)  # A NaN or +inf must fail its request.
    values, tokens, resorts = exchange(
        parallel, own.max(1), ids[own.argmax(1)], is_last_resort.astype(jnp.int32)
    )
    has_choice = ~resorts.all(0)
    values = jnp.where((resorts != 0) & has_choice & (values < jnp.inf), -jnp.inf, values)
    # A tie goes to the first device, and so to the lowest token.
    top, token = values.max(0), jnp.take_along_axis(tokens, values.argmax(0)[None], 0)[0]
    return jnp.where(jnp.isfinite(top), token, NO_TOKEN), top, is_last_resort & has_choice


def _best_kept(
    parallel: ParallelConfig,
    gaps_of: Callable[[Rows], Logits],
    order: Rows,
    truncates: Bool[Array, " rows"],
    candidates: _Candidates,
    metadata: SamplingMetadata,
    top_k_bound: Float32[Array, " rows"],
) -> Tokens:
    """A candidate is kept unless the likelier tokens already fill the top-k or the top-p."""

    def nothing(rows: int) -> tuple[Array, ...]:
        zeros = jnp.zeros((rows, _CANDIDATES), jnp.int32)
        return zeros - 1, zeros, zeros.astype(jnp.float32)

    def weigh(rows: Rows) -> tuple[tuple[Array, ...], Array]:
        gaps = gaps_of(rows)

        def mass_below(bound: Array) -> Array:
            return jnp.where(gaps < bound[:, None], jnp.exp(-gaps), 0).sum(1)

        def likelier(best: _Candidates) -> tuple[Array, ...]:
            count = (gaps < best.gaps[:, None]).sum(1, jnp.int32)
            return jnp.where(best.scores > -jnp.inf, best.ids, -1), count, mass_below(best.gaps)

        own = _Candidates._make(each[rows] for each in candidates)
        return _walk(own, truncates[rows], -1e30, likelier, nothing(len(rows))), mass_below(
            top_k_bound[rows]
        )

    results = nothing(len(order)), jnp.zeros(len(order))
    (ids, counts, masses), total = _for_rows(order, truncates, weigh, results)
    totals = jnp.broadcast_to(total[:, None], masses.shape)
    counts, masses, totals = (each.sum(0) for each in exchange(parallel, counts, masses, totals))
    top_k, top_p = metadata.top_k[:, None], metadata.top_p[:, None]
    is_full = (top_k > 0) & (counts >= top_k) | (top_p < 1) & (masses >= top_p * totals)
    is_kept = ~is_full | (counts == 0)
    first = jnp.take_along_axis(ids, is_kept.argmax(1)[:, None], 1)[:, 0]
    return jnp.where(is_kept.any(1), first, -1)


def _top_k_bound(
    parallel: ParallelConfig,
    gaps_of: Callable[[Rows], Logits],
    order: Rows,
    top_k: Int32[Array, " rows"],
    applies: Bool[Array, " rows"],
) -> Float32[Array, " rows"]:
    """Just above the k-th smallest gap.

    Non-negative floats order as their bits do, so it is found a digit at a time, with no sort. Each
    digit takes a collective, so they are long where there is more than one device.
    """
    width = 4 if parallel.tensor > 1 else 1
    digits = jnp.arange(1, 2**width, dtype=jnp.uint32)

    def refine(step: Array, cut: Array) -> Array:
        shift = (32 - width * (step + 1)).astype(jnp.uint32)
        trials = cut[:, None] | digits << shift

        def count(rows: Rows) -> Array:
            bits = lax.bitcast_convert_type(gaps_of(rows), jnp.uint32)
            return (bits[:, None] < trials[rows, :, None]).sum(2, jnp.int32)

        counts = _for_rows(order, applies, count, jnp.zeros(trials.shape, jnp.int32))
        (counts,) = exchange(parallel, counts)
        return cut | (counts.sum(0) < top_k[:, None]).sum(1, jnp.uint32) << shift

    steps = 32 // width if parallel.tensor > 1 else 32 * applies.any()
    cut = lax.fori_loop(0, steps, refine, jnp.zeros(len(order), jnp.uint32))
    # A subnormal bound would be flushed to zero, and would then keep nothing.
    bound = lax.bitcast_convert_type(cut.clip(0x007FFFFF, 0x7F7FFFFF) + 1, jnp.float32)
    return jnp.where(applies, bound, jnp.inf)


def _no_candidates(rows: int) -> _Candidates:
    zeros = jnp.zeros((rows, _CANDIDATES), jnp.float32)
    return _Candidates(zeros - jnp.inf, zeros, zeros.astype(jnp.int32))


def _walk[T](
    among: _Candidates, goes_on: Array, floor: Any, note: Callable[[_Candidates], Any], notes: T
) -> T:
    """Take the best score, then the best among the likelier tokens, and so on down to `floor`.

    What `note` gives for each fills a column of `notes`. Rows that do not go on take only one.
    """

    def step(state: tuple[Array, Array, T]) -> tuple[Array, Array, T]:
        column, bound, notes = state
        best = among.best_below(bound)
        notes = jax.tree.map(lambda array, new: array.at[:, column].set(new), notes, note(best))
        return column + 1, jnp.where(goes_on & (best.scores > floor), best.gaps, 0), notes

    start = jnp.array(0), jnp.full(len(goes_on), jnp.inf, jnp.float32), notes
    return lax.while_loop(lambda s: (s[0] < _CANDIDATES) & (s[1] > 0).any(), step, start)[2]


def _for_rows[T](order: Rows, wanted: Array, work: Callable[[Rows], Any], results: T) -> T:
    """Put what `work` gives into the wanted rows of `results`. They come first in `order`."""
    size = min(max(len(order) // _GROUPS, _LEAST_GROUP), len(order))

    def one_group(group: Array, results: T) -> T:
        rows = lax.dynamic_slice_in_dim(order, group * size, size)
        return jax.tree.map(lambda array, new: array.at[rows].set(new), results, work(rows))

    return lax.fori_loop(0, -(-wanted.sum() // size), one_group, results)
