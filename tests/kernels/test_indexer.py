"""The indexer's scores and top-k: every back end against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_helpers import random_mxfp4

from pallas_kernels import indexer
from pallas_kernels.backend import Backend
from pallas_kernels.indexer.top_k import top_k
from pallas_kernels.indexer.types import NEVER_VISIBLE, PagedKeys, Queries
from pallas_kernels.tuning import Tile, TuningKey

pytestmark = pytest.mark.usefixtures("checked_accesses")


def best(scores, k):
    """Ties go to the lowest index."""
    order = np.argsort(-scores, kind="stable")[:k]
    return order[scores[order] > -np.inf].tolist()


@pytest.mark.parametrize(
    ("keys_as", "heads", "width", "dtype"),
    [("mxfp4", 32, 128, "bfloat16"), ("mxfp4", 3, 96, "float32"), ("floats", 6, 32, "float32")],
)
@pytest.mark.slow_if(backend=["pallas", "xla"])
@pytest.mark.exhaustive_if(backend="pallas", dtype="float32")
@pytest.mark.slow_if(dtype="float32")
def test_selection_over_many_spans(backend, keys_as, heads, width, dtype, monkeypatch):
    """Small integers make every score exact, and give plenty of ties."""
    for name, value in {"FIRST_SPAN": 32, "SPAN_GROWTH": 4, "TILE_ROWS": 8}.items():
        monkeypatch.setattr(indexer, name, value)
    monkeypatch.setattr("pallas_kernels.indexer.reference._ROWS_TO_SHARE", 8)
    rng, page_rows, block, topk, blocks = np.random.default_rng(1), 6, 4, 12, 40
    pool, values = random_mxfp4(rng, (151, page_rows, width), 0)
    pool = pool if keys_as == "mxfp4" else values.astype(np.float32)
    table = rng.permutation(150).reshape(3, 50).astype(np.int32) + 1
    # A prefill chunk beside two decoded tokens; then short contexts and padding.
    slot = np.array([2] * 6 + [0, 1] + [1] * 5 + [0] * 3, np.int32)
    visible = np.array([*range(295, 301), 1, 170, 0, 3, 12, 13, 97, 0, 0, 0], np.int32)
    # No row sees page 0, or the last page of slot 1.
    for page in 0, table[1, -1]:
        (pool.scale if keys_as == "mxfp4" else pool)[page] = 255 if keys_as == "mxfp4" else np.nan
    query = rng.integers(-1, 2, (len(slot), heads, width)) * (rng.random(width) < 0.1)
    weights = rng.integers(-2, 2, (len(slot), heads)).astype(np.float32)
    weights[0], weights[1, 1:] = -np.abs(weights[0]), 0  # Zeros of either sign.
    queries = Queries(jnp.asarray(query, dtype), weights, slot, visible)

    def run(queries, blocks):
        selector = indexer.Selector(topk, block, blocks)
        select = functools.partial(indexer.select, selector=selector, backend=backend)
        return jax.device_get(jax.jit(select)(queries, PagedKeys(pool, table)))

    full = run(queries, blocks)
    # Another row's weights, so that the candidates shut out some of the best groups.
    limited = run(queries._replace(weights=weights[::-1], candidates=full.candidates), 0)
    for row, seen in enumerate(visible):
        matches = np.maximum(values[table[slot[row]]].reshape(-1, width) @ query[row].T, 0)
        group = np.arange(len(matches))
        scores = np.where(group < seen, matches @ weights[row], -np.inf)
        assert [g for g in full.groups[row] if g >= 0] == best(scores, topk)

        by_block = np.where(group == seen - 1, np.inf, scores).reshape(-1, block).max(1)
        kept = sorted(best(by_block, blocks))
        assert [b for b in full.candidates[row] if b * block < seen] == kept
        assert full.candidates[row].max() * block <= NEVER_VISIBLE

        allowed = (group < seen) & np.isin(group // block, kept)
        scores = np.where(allowed, matches @ weights[::-1][row], -np.inf)
        assert [g for g in limited.groups[row] if g >= 0] == best(scores, topk)


@pytest.mark.slow
def test_top_k_in_several_rounds(pallas, normal):
    scores, k = np.round(20 * normal((4, 1000))) + 0.0, 12
    scores[1, 5:], scores[2], scores[3, ::2] = -np.inf, -np.abs(scores[2]) - 1, np.inf
    sites = (TuningKey("top_k", 4, (count, k), "float32") for count in range(1001))
    small = Backend("pallas", pallas.platform, tuned=tuple((s, Tile(inner=64)) for s in sites))
    values, columns = jax.jit(top_k, static_argnums=(1, 2))(scores, k, small)
    wanted = np.sort(np.argsort(-scores, kind="stable")[:, :k])
    np.testing.assert_array_equal(columns, wanted)
    np.testing.assert_array_equal(values, np.take_along_axis(scores, wanted, 1))
