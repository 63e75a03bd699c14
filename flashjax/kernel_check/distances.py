"""How far a kernel's result is from XLA's, as a fraction of the largest value.

A result that is wrong in kind, such as another integer or a NaN, is infinitely far.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from pallas_kernels.backend import Backend
from pallas_kernels.formats import MaybeQuantized, QuantizedArray, RowFormat
from pallas_kernels.indexer import Selection, Selector, reference
from pallas_kernels.indexer.types import PagedKeys, Queries
from pallas_kernels.norm_rope_store.types import NormRopeInput, StoredRows

_NUDGE = 0.01  # More than a step of bfloat16, and less than one of any scale.
_XLA = Backend("xla", "cpu")  # The reference is the same on every platform.
_score = jax.jit(functools.partial(reference.score, backend=_XLA), static_argnums=(3, 4))


def relative_error(actual: Any, wanted: Any) -> float:
    """The error of the worst array in two pytrees."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True)
    return max(_array_error(np.asarray(a), np.asarray(b)) for a, b in pairs)


def _array_error(actual: np.ndarray, wanted: np.ndarray) -> float:
    if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
        return math.inf
    if not jnp.issubdtype(wanted.dtype, jnp.floating):
        return 0.0 if np.array_equal(actual, wanted) else math.inf
    actual, wanted = (np.asarray(each, np.float32) for each in (actual, wanted))
    return _fraction(np.abs(actual - wanted).max(), wanted)


def _fraction(excess: float, of: np.ndarray) -> float:
    fraction = float(excess) / max(float(np.abs(of).max()), 1e-30)
    return math.inf if math.isnan(fraction) else max(fraction, 0.0)


def stored_rows_error(
    table: MaybeQuantized,
    rows: NormRopeInput,
    ids: Int32[Array, " tokens"],
    row_format: RowFormat,
    actual: StoredRows,
    wanted: StoredRows,
) -> float:
    """The table must hold the rows at `ids`, and be otherwise unchanged.

    A value on the edge between two codes or scales may take either. So what counts is how much
    further each is from its unrounded value than rounding explains.
    """
    own, updated = actual
    for before, new, after in zip(*map(jax.tree.leaves, (table, own, updated)), strict=True):
        expected = np.array(before)
        expected.reshape(-1, expected.shape[-1])[np.asarray(ids)] = new
        if not np.array_equal(after, expected):
            return math.inf
    if not isinstance(own, QuantizedArray):
        return relative_error(own, wanted[0])
    excess, values = _beyond_rounding(own, rows, row_format)
    return _fraction(np.asarray(excess).max(), np.asarray(values))


@functools.partial(jax.jit, static_argnums=2)
def _beyond_rounding(
    own: QuantizedArray, rows: NormRopeInput, row_format: RowFormat
) -> tuple[Float32[Array, "tokens width"], Float32[Array, "tokens width"]]:
    values = rows.value().astype(jnp.float32)
    nudged = values * jnp.array([1 - _NUDGE, 1, 1 + _NUDGE])[:, None, None]
    explained = jnp.abs(row_format.round(nudged) - values).max(0)
    return jnp.abs(row_format.dequantize(own, jnp.float32) - values) - explained, values


def selection_error(
    queries: Queries, keys: PagedKeys, selector: Selector, actual: Selection, wanted: Selection
) -> float:
    """Near ties may fall either way, so it is the scores of the choices that must agree."""
    size, rows = selector.block_size, len(queries.slot)
    blocks = math.ceil(int(np.max(np.asarray(queries.visible))) / size)
    everything = queries._replace(candidates=None)
    scores = np.asarray(_score(everything, keys, np.int32(0), blocks * size, size))
    if queries.candidates is not None:
        listed = np.zeros((rows, blocks + 1), bool)
        np.put_along_axis(listed, np.minimum(np.asarray(queries.candidates), blocks), True, 1)
        scores = np.where(listed[:, :-1].repeat(size, 1), scores, -np.inf)
    if not np.array_equal(np.asarray(actual.groups) < 0, np.asarray(wanted.groups) < 0):
        return math.inf
    pairs = [[_scores_of(each.groups, scores) for each in (actual, wanted)]]
    if selector.blocks:
        best = scores.reshape(rows, blocks, size).max(-1)
        best[np.arange(rows), (np.asarray(queries.visible) - 1) // size] = np.inf  # Always kept.
        pairs.append([np.sort(_scores_of(each.candidates, best)) for each in (actual, wanted)])
    with np.errstate(invalid="ignore"):
        gaps = [np.where(a == b, 0, np.abs(a - b)).max() for a, b in pairs]
    return _fraction(np.max(gaps), scores[np.isfinite(scores)])


def _scores_of(picks: Any, scores: Float32[np.ndarray, "rows n"]) -> Float32[np.ndarray, "rows k"]:
    """-inf for an id that names nothing, and NaN for a row that names something twice."""
    ids, count = np.asarray(picks), scores.shape[1]
    found = np.take_along_axis(scores, ids.clip(0, count - 1), 1)
    ordered = np.sort(ids)
    repeats = (np.diff(ordered) == 0) & (ordered[:, 1:] >= 0) & (ordered[:, 1:] < count)
    found = np.where((ids >= 0) & (ids < count), found, -np.inf)
    return np.where(repeats.any(1, keepdims=True), np.nan, found)
