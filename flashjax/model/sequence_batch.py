"""Checking and padding the token ids that a module is called with."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32

from flashjax.config import ModelConfig
from flashjax.errors import FlashjaxError, require

_SHORT, _SHORT_MULTIPLE, _LONG_MULTIPLE = 256, 8, 64  # The kernels' tiles must divide a length.
_LEAST_SPAN = 4  # An image's tokens: its start, a cell, a newline and its end.
_IDS = "a non-empty array of integer token ids"


class SequenceBatch(NamedTuple):
    """Each sequence's tokens come first, and its padding after them."""

    ids: Int32[Array, "batch length"]
    mask: Bool[Array, "batch length"]
    routed_experts: Int32[Array, "batch length layers top_k"] | None = None  # -1 where it is free.
    is_refused: Bool[Array, " batch"] | None = None  # For a fault that was found under `jit`.

    def padded(self, config: ModelConfig, ranks: int) -> "SequenceBatch":
        """To as many sequences for each rank, of whole groups. Every id is then in range."""
        batch, length = self.ids.shape
        unit = math.lcm(
            _SHORT_MULTIPLE if length <= _SHORT else _LONG_MULTIPLE, config.whole_groups
        )

        def pad(array: Array, fill: int) -> Array:
            widths = (0, -batch % ranks), (0, -length % unit), *[(0, 0)] * (array.ndim - 2)
            return jnp.pad(array, widths, constant_values=fill)

        ids = jnp.where(self.mask, self.ids.clip(0, config.vocab_size - 1), 0)
        experts = None if self.routed_experts is None else pad(self.routed_experts, -1)
        return SequenceBatch(pad(ids, 0), pad(self.mask, False), experts)

    def is_valid(self, config: ModelConfig) -> Bool[Array, " batch"]:
        holds = (~self.mask | (self.ids >= 0) & (self.ids < config.vocab_size)).all(1)
        if self.is_refused is not None:
            holds &= ~self.is_refused
        if self.routed_experts is None:
            return holds
        return holds & (self.routed_experts < config.n_routed_experts).all((1, 2, 3))


def checked_ids(config: ModelConfig, token_ids: Any, mask: Any = True) -> Int32[Array, "*shape"]:
    """Values are checked unless they are traced. Padding may hold any integer."""
    ids = _as_array(token_ids)
    if not (ids.ndim and ids.size and jnp.issubdtype(ids.dtype, jnp.integer)):
        raise FlashjaxError(f"the model takes {_IDS}")
    if isinstance(ids, np.ndarray) and not _is_traced(mask):
        real = np.where(mask, ids, 0)
        config.check_token_ids("the input", (real.min(), real.max()))
    return jnp.asarray(ids, jnp.int32)


def batch_to_score(
    config: ModelConfig, token_ids: Any, mask: Any, routed_experts: Any
) -> tuple[SequenceBatch, Callable[[Float32[Array, "batch length"]], Array]]:
    """The batch for `Transformer.logprobs`, and a function that lays its result out as the input.

    That function takes the logprob of the token that follows each of the batch's.
    """
    if _is_list(token_ids) and token_ids and _as_array(token_ids[0]).ndim:
        rows = [_as_array(row) for row in token_ids]
        require(all(row.ndim == 1 and row.size for row in rows), "token_ids", token_ids, _IDS)
        if len(lengths := {len(row) for row in rows}) > 1:
            require(mask is None, "mask", mask, "left out for sequences of several lengths")
            token_ids = _stack(rows, max(lengths), 0)
            mask = np.arange(max(lengths)) < np.array([[len(row)] for row in rows])
    shape = _as_array(token_ids).shape
    mask = np.ones(shape, bool) if mask is None else _as_array(mask) != 0
    require(mask.shape == shape, "the shape of mask", mask.shape, f"that of token_ids, {shape}")
    ids = checked_ids(config, token_ids, mask)
    require(ids.ndim <= 2, "the shape of token_ids", shape, "[tokens] or [batch, tokens]")
    require(shape[-1] > 1, "the number of tokens", shape[-1], "at least 2")

    ids, mask = jnp.atleast_2d(ids), jnp.atleast_2d(mask)
    sequence, order = jnp.arange(len(ids))[:, None], jnp.argsort(~mask, 1, stable=True)
    experts, is_refused = None, _has_image(config, ids, mask)
    if not _is_traced(is_refused) and is_refused.any():
        index = int(is_refused.argmax())
        raise FlashjaxError(f"sequence {index} has an image, and the module takes only text")
    if routed_experts is not None:
        is_by_sequence = _is_list(routed_experts) and len(shape) == 2
        experts = _checked_experts(config, routed_experts, shape, mask, is_by_sequence)
        if is_by_sequence:
            extra = mask.sum(1) - np.array([len(own) for own in routed_experts])
            is_refused |= (extra < 0) | (extra > 1)
        else:
            experts = experts[sequence, order]

    def as_the_input(following: Float32[Array, "batch length"]) -> Array:
        before = mask.cumsum(1)[:, :-1]
        own = following[sequence, jnp.maximum(before - 1, 0)]
        return jnp.where(mask[:, 1:] & (before > 0), own, 0).reshape(*shape[:-1], -1)

    batch = SequenceBatch(ids[sequence, order], mask[sequence, order], experts, is_refused)
    return batch, as_the_input


def _has_image(
    config: ModelConfig, ids: Int32[Array, "batch length"], mask: Bool[Array, "batch length"]
) -> Bool[Array, " batch"]:
    """A lone placeholder is a token like any other, to an engine too."""
    placeholder = -1 if config.image_token_id is None else config.image_token_id
    before = jnp.pad(mask & (ids == placeholder), ((0, 0), (_LEAST_SPAN, 0))).cumsum(1)
    return (before[:, _LEAST_SPAN:] - before[:, :-_LEAST_SPAN] == _LEAST_SPAN).any(1)


def _checked_experts(
    config: ModelConfig, given: Any, shape: tuple[int, ...], mask: Array, is_by_sequence: bool
) -> Int32[Array, "batch length layers top_k"]:
    """The last token is never run, so it may have no row."""
    each, (batch, length) = (config.num_hidden_layers, config.num_experts_per_tok), mask.shape
    wanted = f"integers of shape [tokens - 1, {each[0]}, {each[1]}] for each sequence"
    if any(own is None for own in (given if is_by_sequence else ())):
        raise FlashjaxError("routed_experts has a None; sample with return_routed_experts=True")
    arrays = [_as_array(own) for own in given] if is_by_sequence else [_as_array(given)]
    for array in arrays:
        leading = () if is_by_sequence else shape[:-1]
        fits = array.shape[:-3] == leading and array.shape[-2:] == each and array.ndim >= 3
        fits &= jnp.issubdtype(array.dtype, jnp.integer)
        require(fits, "routed_experts", f"{array.dtype} {list(array.shape)}", wanted)
        if isinstance(array, np.ndarray) and (most := array.max(initial=0)) >= (
            count := config.n_routed_experts
        ):
            raise FlashjaxError(f"routed_experts names expert {most}, but the model has {count}")
    rows = arrays if is_by_sequence else list(arrays[0].reshape(batch, -1, *each))
    require(len(rows) == batch, "len(routed_experts)", len(rows), f"{batch}, one a sequence")
    counts = np.asarray(mask).sum(1) if is_by_sequence and not _is_traced(mask) else None
    for index, own in enumerate(rows):
        tokens = length if counts is None else int(counts[index])
        fits = len(own) in (tokens - 1, tokens) or (is_by_sequence and counts is None)
        name = f"the number of rows in routed_experts for sequence {index}"
        require(fits and len(own) <= length, name, len(own), f"{tokens - 1}, for {tokens} tokens")
    return jnp.asarray(_stack(rows, length, -1), jnp.int32)


def _stack(rows: Sequence[Any], length: int, fill: int) -> Any:
    module = jnp if _is_traced(rows) else np

    def padded(row: Any) -> Any:
        widths = (0, length - len(row)), *[(0, 0)] * (row.ndim - 1)
        signed = row.astype(np.int32) if jnp.issubdtype(row.dtype, jnp.unsignedinteger) else row
        return module.pad(signed, widths, constant_values=fill)

    return module.stack(list(map(padded, rows)))


def _as_array(value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        return value
    try:
        return (jnp if _is_list(value) and _is_traced(value[:1]) else np).asarray(value)
    except ValueError:
        raise FlashjaxError("the sequences differ in length; pad them, or call logprobs") from None


def _is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)
