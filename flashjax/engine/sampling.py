"""Choosing tokens on the device.

The token at position p is the argmax of the processed logits plus Gumbel noise keyed by the
request's seed and p. Nothing else enters, so a seeded sample does not depend on how it is served.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from flashjax.engine.request import Request

_GREEDY_BELOW = 1e-5
_LARGEST = 1e30  # Logits and settings are kept inside this, so that their differences are finite.


class History(NamedTuple):
    """What a slot's request adds to its logits. It is filled only for requests that use it."""

    uses: Int32[Array, "slots vocab"]  # Twice the count in the reply, plus 1 if in the prompt.
    bias: Float32[Array, "slots vocab"]
    ends: Bool[Array, "slots vocab"]  # Tokens that would end the reply.


class Settings(NamedTuple):
    """An entry for each row of logits."""

    slot: Int32[Array, " rows"]  # -1 if the row has no history.
    position: Int32[Array, " rows"]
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


_INTEGERS = Settings._fields.index("temperature")


class Sampler:
    def __init__(self, slots: int, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._history = History(
            *(jnp.zeros((slots, vocab_size), t) for t in ("int32", "float32", bool))
        )
        # Whose history each slot holds, and up to what length. Anything else is uploaded anew.
        self._holds: dict[int, tuple[weakref.ref[Request], int]] = {}

    def sample(
        self, logits: Float32[Array, "rows vocab"], requests: Sequence[Request]
    ) -> Int32[Array, " rows"]:
        """The next token of each request. Rows past the last request are padding."""
        integers = np.zeros((_INTEGERS, len(logits)), np.int32)
        floats = np.zeros((len(Settings._fields) - _INTEGERS, len(logits)), np.float32)
        settings: Any = Settings(*integers, *floats)
        settings.slot[:], settings.top_p[:] = -1, 1
        for row, request in enumerate(requests):
            params = request.params
            settings.slot[row] = self._history_slot(request)
            settings.position[row] = len(request.token_ids)
            settings.top_k[row] = min(params.top_k or 0, self._vocab_size)
            settings.may_end[row] = request.generated >= params.min_tokens
            seed = np.array(divmod(request.seed % 2**64, 2**32), np.uint32).view(np.int32)
            settings.seed_high[row], settings.seed_low[row] = seed
            settings.temperature[row] = min(params.temperature, _LARGEST)
            settings.top_p[row], settings.min_p[row] = params.top_p, params.min_p
            settings.presence[row] = params.presence_penalty
            settings.frequency[row] = params.frequency_penalty
            settings.repetition[row] = min(max(params.repetition_penalty, 1 / _LARGEST), _LARGEST)
        tokens: Array
        self._history, tokens = _sample(self._history, logits, integers, floats)
        return tokens

    def warm_up(self) -> None:
        self._upload(0, self._blank_row())

    def _history_slot(self, request: Request) -> int:
        params, length = request.params, len(request.token_ids)
        penalized = (
            params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        )
        if not (penalized or params.logit_bias or params.min_tokens):
            return -1
        if self._holds.get(request.slot) != (weakref.ref(request), length):
            row = self._blank_row()
            row.uses[request.token_ids[: request.prompt_length]] = 1
            np.add.at(row.uses, request.token_ids[request.prompt_length :], 2)
            bias = params.logit_bias or {}
            row.bias[list(bias)] = np.clip(list(bias.values()), -_LARGEST, _LARGEST)
            row.ends[list(request.end_tokens)] = True
            self._upload(request.slot, row)
        self._holds[request.slot] = (weakref.ref(request), length + 1)
        return request.slot

    def _blank_row(self) -> Any:
        return jax.tree.map(lambda array: np.zeros(self._vocab_size, array.dtype), self._history)

    def _upload(self, slot: int, row: History) -> None:
        self._holds.pop(slot, None)
        self._history = _set_row(self._history, np.int32(slot), row)


@functools.partial(jax.jit, donate_argnums=0)
def _set_row(history: History, slot: Int32[Array, ""], row: History) -> History:
    return History(*(array.at[slot].set(new) for array, new in zip(history, row, strict=True)))


@functools.partial(jax.jit, donate_argnums=0)
@jax.named_scope("sampler")
def _sample(
    history: History, logits: Float32[Array, "rows vocab"], integers: Array, floats: Array
) -> tuple[History, Int32[Array, " rows"]]:
    settings = Settings(*integers, *floats)
    logits = jnp.where(settings.slot[:, None] >= 0, _penalize(logits, history, settings), logits)
    likeliest, greedy = logits.argmax(1).astype(jnp.int32), settings.temperature < _GREEDY_BELOW
    tokens = lax.cond(
        greedy.all(),
        lambda: likeliest,
        lambda: jnp.where(greedy, likeliest, _draw(logits, settings)),
    )
    uses = history.uses.at[settings.slot, tokens].add(2, mode="drop", wrap_negative_indices=False)
    return history._replace(uses=uses), tokens


def _penalize(logits: Float32[Array, "rows vocab"], history: History, settings: Settings) -> Array:
    uses, bias, ends = (array[settings.slot] for array in history)
    columns: Settings = jax.tree.map(lambda array: array[:, None], settings)
    logits += bias
    weakened = jnp.where(logits > 0, logits / columns.repetition, logits * columns.repetition)
    logits = jnp.where(uses > 0, weakened, logits).clip(-_LARGEST, _LARGEST)
    logits -= columns.frequency * (uses // 2) + columns.presence * (uses > 1)
    return jnp.where(ends & (columns.may_end == 0), -jnp.inf, logits)


def _draw(logits: Float32[Array, "rows vocab"], settings: Settings) -> Int32[Array, " rows"]:
    """Temperature, then min-p, top-k and top-p, each on what the one before has left."""
    temperature = jnp.maximum(settings.temperature, _GREEDY_BELOW)[:, None]
    gaps = jnp.abs(logits.max(1, keepdims=True) - logits) / temperature
    gaps = jnp.where(jnp.exp(-gaps) >= settings.min_p[:, None], gaps, jnp.inf)
    gaps = _keep_nearest(gaps, jnp.ones_like(gaps), settings.top_k, settings.top_k > 0)
    mass = jnp.exp(-gaps)
    gaps = _keep_nearest(gaps, mass, settings.top_p * mass.sum(1), settings.top_p < 1)

    def noise(seed: UInt32[Array, " 2"], position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32)

    seeds = lax.bitcast_convert_type(
        jnp.stack([settings.seed_high, settings.seed_low], 1), jnp.uint32
    )
    return (jax.vmap(noise)(seeds, settings.position) - gaps).argmax(1).astype(jnp.int32)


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
