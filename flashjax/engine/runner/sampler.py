"""The sampler, and draft acceptance (the work of vLLM's rejection sampler), on the device.

The token at position p is the argmax of the processed logits plus Gumbel noise keyed by the
request's seed and p. Nothing else enters, so a seeded sample does not depend on how it is served.
A draft is accepted when it equals that token, so speculative decoding changes no reply.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from flashjax.engine.runner.padding import RankRows, fields_by_rank, for_one_rank, row_offsets
from flashjax.engine.runner.request_table import CachedRequestState
from flashjax.engine.step import NO_TOKEN, GrammarMasks
from flashjax.inputs.structured_output import Mask
from sharding.mesh import ONE_DEVICE, DeviceMesh, Replicated, per_rank

_GREEDY_BELOW = 1e-5
_LARGEST = 1e30  # Logits and settings are kept inside this, so that their differences are finite.


class PenaltyState(NamedTuple):
    """What a slot's request adds to its logits. It is filled only for requests that use it."""

    token_counts: Int32[Array, "slots vocab"]  # 2 for each use in the reply, 1 for the prompt.
    bias: Float32[Array, "slots vocab"]
    ends: Bool[Array, "slots vocab"]  # Tokens that would end the reply.


class SamplingMetadata(NamedTuple):
    """An entry for each row of logits."""

    slot: Int32[Array, " rows"]  # -1 if the row has no penalty state.
    position: Int32[Array, " rows"]
    depth: Int32[Array, " rows"]  # How many drafts of its own request come before the row.
    draft: Int32[Array, " rows"]  # The guess at the row's token; -1 in a request's last row.
    top_k: Int32[Array, " rows"]
    may_end: Int32[Array, " rows"]
    seed_high: Int32[Array, " rows"]
    seed_low: Int32[Array, " rows"]
    temperature: Float32[Array, " rows"]
    top_p: Float32[Array, " rows"]
    min_p: Float32[Array, " rows"]
    presence: Float32[Array, " rows"]
    frequency: Float32[Array, " rows"]
    repetition: Float32[Array, " rows"]


_INTEGERS = SamplingMetadata._fields.index("temperature")


class SamplerOutput(NamedTuple):
    tokens: Int32[Array, " rows"]
    accepted: Bool[Array, " rows"]  # Every draft before the row was accepted.


class SampleRequest(NamedTuple):
    """A request's rows of logits: after its last token, and after each draft."""

    request: CachedRequestState
    drafts: Sequence[int] = ()


def pack_metadata(
    requests: Sequence[SampleRequest], size: int, vocab_size: int, ranks: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """The integer and the float fields of `SamplingMetadata`. Spare rows are padding."""
    integers = np.zeros((_INTEGERS, ranks * size), np.int32)
    floats = np.zeros((len(SamplingMetadata._fields) - _INTEGERS, ranks * size), np.float32)
    metadata: Any = SamplingMetadata(*integers, *floats)
    metadata.slot[:], metadata.draft[:], metadata.top_p[:] = -1, -1, 1
    for (request, drafts), rows in zip(requests, rows_of(requests, size), strict=True):
        params, depth = request.params, np.arange(len(drafts) + 1)
        metadata.slot[rows] = request.slot if request.has_penalty_state else -1
        metadata.position[rows] = positions = len(request.token_ids) + depth
        metadata.depth[rows], metadata.draft[rows] = depth, [*drafts, -1]
        metadata.top_k[rows] = min(params.top_k or 0, vocab_size)
        metadata.may_end[rows] = positions >= request.prompt_length + params.min_tokens
        seed = np.array(divmod(request.seed % 2**64, 2**32), np.uint32).view(np.int32)
        metadata.seed_high[rows], metadata.seed_low[rows] = seed
        metadata.temperature[rows] = min(params.temperature, _LARGEST)
        metadata.top_p[rows], metadata.min_p[rows] = params.top_p, params.min_p
        metadata.presence[rows] = params.presence_penalty
        metadata.frequency[rows] = params.frequency_penalty
        metadata.repetition[rows] = min(max(params.repetition_penalty, 1 / _LARGEST), _LARGEST)
    return fields_by_rank(integers, ranks), fields_by_rank(floats, ranks)


def sampled_rows(requests: Sequence[SampleRequest]) -> list[RankRows]:
    return [(each.request.rank, len(each.drafts) + 1) for each in requests]


def rows_of(requests: Sequence[SampleRequest], size: int) -> list[slice]:
    starts = row_offsets(sampled_rows(requests), size)
    return [slice(at, at + len(r.drafts) + 1) for at, r in zip(starts, requests, strict=True)]


class Sampler:
    """Owns each slot's penalty state on the device. The model runner calls it once a step."""

    def __init__(
        self, slots: int, vocab_size: int, max_drafts: int, mesh: DeviceMesh = ONE_DEVICE
    ) -> None:
        self._vocab_size, self._max_drafts, self._mesh = vocab_size, max_drafts, mesh
        shape, types = (mesh.data * slots, vocab_size), ("int32", "float32", bool)
        abstract = PenaltyState._make(jax.ShapeDtypeStruct(shape, t) for t in types)
        self._penalties = mesh.zeros(abstract)

    def sample(
        self,
        logits: Float32[Array, "rows vocab"],
        requests: Sequence[SampleRequest],
        grammar_masks: GrammarMasks,
    ) -> SamplerOutput:
        mesh, size = self._mesh, len(logits) // self._mesh.data
        masks: dict[int, Mask] = {}
        for (request, _), rows in zip(requests, rows_of(requests, size), strict=True):
            self._load_penalty_state(request)
            own = enumerate(grammar_masks.get(request.id, ()), rows.start)
            masks |= {row: mask for row, mask in own if mask is not None}
        if masks:
            logits = self.apply_grammar_mask(logits, masks)
        metadata = pack_metadata(requests, size, self._vocab_size, mesh.data)
        self._penalties, sampled = _sample(
            mesh, self._penalties, logits, *metadata, max_drafts=self._max_drafts
        )
        return sampled

    def apply_grammar_mask(
        self, logits: Float32[Array, "rows vocab"], masks: Mapping[int, Mask]
    ) -> Array:
        words = np.full((len(logits), math.ceil(self._vocab_size / 32)), 2**32 - 1, np.uint32)
        for row, mask in masks.items():
            words[row] = mask[: words.shape[1]]
        return _apply_grammar_mask(self._mesh, logits, words)

    def warm_up(self) -> None:
        self._upload(0, 0, self._blank_row())

    def _load_penalty_state(self, request: CachedRequestState) -> None:
        params = request.params
        penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty - 1
        needed = any(penalties) or params.logit_bias or params.min_tokens
        if needed and not request.has_penalty_state:
            row = self._blank_row()
            row.token_counts[request.token_ids[: request.prompt_length]] = 1
            np.add.at(row.token_counts, request.token_ids[request.prompt_length :], 2)
            bias = params.logit_bias or {}
            row.bias[list(bias)] = np.clip(list(bias.values()), -_LARGEST, _LARGEST)
            row.ends[list(request.end_tokens)] = True
            self._upload(request.rank, request.slot, row)
            request.has_penalty_state = True

    def _blank_row(self) -> Any:
        return jax.tree.map(lambda array: np.zeros(self._vocab_size, array.dtype), self._penalties)

    def _upload(self, rank: int, slot: int, row: PenaltyState) -> None:
        index = for_one_rank([slot], rank, self._mesh.data)
        self._penalties = _set_row(self._mesh, self._penalties, index, Replicated(row))


@per_rank(donate_argnums=0)
def _set_row(penalties: PenaltyState, slot: Int32[Array, " 1"], row: Replicated) -> PenaltyState:
    return jax.tree.map(lambda array, new: array.at[slot[0]].set(new), penalties, row.value)


@per_rank()
@jax.named_scope("grammar")
def _apply_grammar_mask(
    logits: Float32[Array, "rows vocab"], words: UInt32[Array, "rows words"]
) -> Array:
    bits = (words[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return jnp.where(bits.reshape(len(words), -1)[:, : logits.shape[1]], logits, -jnp.inf)


@per_rank(donate_argnums=0)
@jax.named_scope("sampler")
def _sample(
    penalties: PenaltyState, logits: Array, integers: Array, floats: Array, max_drafts: int
) -> tuple[PenaltyState, SamplerOutput]:
    metadata, row = SamplingMetadata(*integers, *floats), jnp.arange(len(logits))[:, None]
    back = jnp.arange(1, max_drafts + 1)
    earlier, in_block = jnp.maximum(row - back, 0), back <= metadata.depth[:, None]

    token_counts, bias, ends = (array[metadata.slot] for array in penalties)
    token_counts = token_counts.at[row, jnp.maximum(metadata.draft[earlier], 0)].add(2 * in_block)
    penalized = _penalize(logits, PenaltyState(token_counts, bias, ends), metadata)
    tokens = sample_tokens(jnp.where(metadata.slot[:, None] >= 0, penalized, logits), metadata)
    # A NaN or +inf must fail its request, and not pass for a token.
    finite = (logits < jnp.inf).all(1) & (logits > -jnp.inf).any(1)
    tokens = jnp.where(finite, tokens, NO_TOKEN)

    # Draft acceptance: a row counts if every draft before it equals the token sampled there.
    accepted = ((tokens == metadata.draft)[earlier] | ~in_block).all(1)
    where = (metadata.slot, tokens)
    token_counts = penalties.token_counts.at[where].add(
        2 * accepted, mode="drop", wrap_negative_indices=False
    )
    return penalties._replace(token_counts=token_counts), SamplerOutput(tokens, accepted)


def sample_tokens(
    logits: Float32[Array, "rows vocab"], metadata: SamplingMetadata
) -> Int32[Array, " rows"]:
    likeliest, greedy = logits.argmax(1).astype(jnp.int32), metadata.temperature < _GREEDY_BELOW
    return lax.cond(
        greedy.all(),
        lambda: likeliest,
        lambda: jnp.where(greedy, likeliest, _draw(logits, metadata)),
    )


def _penalize(
    logits: Float32[Array, "rows vocab"], penalties: PenaltyState, metadata: SamplingMetadata
) -> Array:
    columns: SamplingMetadata = jax.tree.map(lambda array: array[:, None], metadata)
    token_counts, masked = penalties.token_counts, logits == -jnp.inf
    logits += penalties.bias
    weakened = jnp.where(logits > 0, logits / columns.repetition, logits * columns.repetition)
    logits = jnp.where(token_counts > 0, weakened, logits).clip(-_LARGEST, _LARGEST)
    logits -= columns.frequency * (token_counts // 2) + columns.presence * (token_counts > 1)
    too_early = masked | (penalties.ends & (columns.may_end == 0))
    # A grammar that can only end overrules min_tokens.
    return jnp.where(
        jnp.where(too_early.all(1, keepdims=True), masked, too_early), -jnp.inf, logits
    )


def _draw(
    logits: Float32[Array, "rows vocab"], metadata: SamplingMetadata
) -> Int32[Array, " rows"]:
    """Temperature, then min-p, top-k and top-p, each on what the one before has left."""
    temperature = jnp.maximum(metadata.temperature, _GREEDY_BELOW)[:, None]
    gaps = jnp.abs(logits.max(1, keepdims=True) - logits) / temperature
    gaps = jnp.where(jnp.exp(-gaps) >= metadata.min_p[:, None], gaps, jnp.inf)
    gaps = _keep_nearest(gaps, jnp.ones_like(gaps), metadata.top_k, metadata.top_k > 0)
    mass = jnp.exp(-gaps)
    gaps = _keep_nearest(gaps, mass, metadata.top_p * mass.sum(1), metadata.top_p < 1)

    def noise(seed: UInt32[Array, " 2"], position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32)

    seeds = lax.bitcast_convert_type(
        jnp.stack([metadata.seed_high, metadata.seed_low], 1), jnp.uint32
    )
    return (jax.vmap(noise)(seeds, metadata.position) - gaps).argmax(1).astype(jnp.int32)


def _keep_nearest(
    gaps: Float32[Array, "rows vocab"], weights: Array, enough: Array, applies: Bool[Array, " rows"]
) -> Float32[Array, "rows vocab"]:
    """Keep the smallest gaps whose weights add up to `enough`, and any that tie with the last.

    Non-negative floats order as their bits do, so the cut is found a bit at a time, with no sort.
    """
    bits = lax.bitcast_convert_type(gaps, jnp.int32)

    def refine(step: Array, cut: Array) -> Array:
        trial = cut | 1 << (30 - step).astype(jnp.int32)
        below = jnp.where(bits < trial[:, None], weights, 0).sum(1)
        return jnp.where(below < enough, trial, cut)

    steps = jnp.where(applies.any(), 31, 0)
    cut = lax.fori_loop(0, steps, refine, jnp.zeros(len(gaps), jnp.int32))
    return jnp.where(applies[:, None] & (bits > cut[:, None]), jnp.inf, gaps)
