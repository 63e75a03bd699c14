"""The indexer's scores and top-k: every back end against NumPy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_helpers import random_mxfp4

from flashjax.options import Options
from flashjax.runtime.device import start_jax
from pallas_kernels import indexer
from pallas_kernels.backend import Backend
from pallas_kernels.indexer.top_k import top_k
from pallas_kernels.indexer.types import NEVER_VISIBLE, PagedKeys, Queries
from pallas_kernels.tuning import Tile

pytestmark = pytest.mark.usefixtures("checked_accesses")


def best(scores, k):
    """Ties go to the lowest index."""
    order = np.argsort(-scores, kind="stable")[:k]
    return order[scores[order] > -np.inf].tolist()


@pytest.mark.parametrize(
    ("keys_as", "heads", "width", "dtype"),
    [("mxfp4", 32, 128, "bfloat16"), ("mxfp4", 3, 96, "float32"), ("floats", 6, 32, "float32")],
)
@pytest.mark.slow_if(backend=["pallas", "triton", "xla"])
@pytest.mark.exhaustive_if(backend=["pallas", "triton"], dtype="float32")
@pytest.mark.slow_if(dtype="float32")
def test_selection_over_many_spans(backend, keys_as, heads, width, dtype, monkeypatch):
    """Small integers make every score exact, and give plenty of ties."""
    sizes = {"FIRST_SPAN": 32, "FIRST_GPU_SPAN": 100, "MAX_GPU_SCORES": 1600}
    for name, value in (sizes | {"SPAN_GROWTH": 4, "TILE_ROWS": 8}).items():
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


@pytest.mark.parametrize(("width", "k"), [(1000, 12), (2048, 16), (45, 3), (20, 100)])
@pytest.mark.slow
def test_top_k_of_rows_that_end_anywhere(gpu_kernels, normal, width, k, monkeypatch):
    """With narrow tiles, the first two go through several levels of maxima."""
    tile = Tile(inner=64, warps=1)
    monkeypatch.setattr("pallas_kernels.indexer.top_k.tile_for", lambda *_: tile)
    scores = np.tile(np.round(3 * normal((5, width))), (6, 1))  # With zeros of both signs.
    scores[1::5, 5:], scores[2::5], scores[3::5, ::2] = -np.inf, -np.abs(scores[2]) - 1, np.inf
    scores[4::5] = normal((6, width)) * 10.0 ** np.arange(-15, 15, 5)[:, None]
    counts = np.repeat([width, width - 1, width // 2 + 1, k + 1, k, 0], 5).clip(0, width)
    inside = np.arange(width) < counts[:, None]
    unwritten = np.where(np.arange(width) % 2, np.nan, np.inf).astype(np.float32)
    run = jax.jit(functools.partial(top_k, k=k, scored=width, backend=gpu_kernels))
    values, columns = jax.device_get(run(np.where(inside, scores, unwritten), counts))
    for row, count in enumerate(counts):
        wanted = np.sort(np.argsort(-scores[row, :count], kind="stable")[:k])
        np.testing.assert_array_equal(columns[row, : len(wanted)], wanted)
        np.testing.assert_array_equal(values[row, : len(wanted)], scores[row, wanted])
        assert (values[row, len(wanted) :] == -np.inf).all()


@pytest.mark.parametrize(
    ("target", "kernels", "heads", "dtype"),
    [
        ("h100", "pallas", 32, "bfloat16"),
        ("mi300x", "pallas", 3, "float32"),
        ("b200", "triton", 32, "bfloat16"),
        ("mi355x", "triton", 3, "bfloat16"),
    ],
)
@pytest.mark.slow
def test_a_prompts_rows_share_their_keys(platform, target, kernels, heads, dtype, monkeypatch):
    """With a long context, 64 rows of one sequence take the scan. The last rows are padding."""
    monkeypatch.setattr(indexer, "FIRST_GPU_SPAN", 64)
    monkeypatch.setattr("pallas_kernels.indexer.layout.SCAN_SPAN", 64)
    rng, launches = np.random.default_rng(2), []
    pool, values = random_mxfp4(rng, (80, 8, 128), 0)
    table = rng.permutation(80).reshape(2, 40).astype(np.int32)
    visible = np.int32([*range(250, 310), 0, 0, 0, 0])
    query = rng.integers(-1, 2, (64, heads, 128)) * (rng.random(128) < 0.1)
    weights = rng.integers(-2, 2, (64, heads)).astype(np.float32)
    queries = Queries(jnp.asarray(query, dtype), weights, np.int32(visible > 0), visible)
    backend = Backend(kernels, "cpu", target)
    if platform == "gpu":
        backend = start_jax(Options(kernels=kernels))
    recording = dataclasses.replace(backend, record_launch=lambda own: launches.append(own.name))
    select = jax.jit(indexer.select, static_argnums=(2, 3))
    operands = queries, PagedKeys(pool, table), indexer.Selector(12, 4)
    groups = select(*operands, backend).groups.tolist()
    select.trace(*operands, recording)
    assert "indexer_scan" in launches
    for row, seen in enumerate(visible):
        scores = np.maximum(values[table[1]].reshape(-1, 128) @ query[row].T, 0) @ weights[row]
        assert [g for g in groups[row] if g >= 0] == best(scores[:seen], 12)


@pytest.mark.parametrize("others", [0, 9, 70])
@pytest.mark.slow
@pytest.mark.exhaustive_if(others=[0, 70])
def test_decoding_rows_do_not_cost_a_prompt_its_scan(others, monkeypatch):
    """Beside 70 other rows, the prompt has too few to be worth a pass of its own."""
    for name in "FIRST_GPU_SPAN", "SCAN_SPAN", "layout.SCAN_SPAN":
        monkeypatch.setattr(f"pallas_kernels.indexer.{name}", 64)
    rng, passes, select_tile = np.random.default_rng(3), [], indexer._select_tile
    pool, _ = random_mxfp4(rng, (96, 8, 32), 0)
    keys = PagedKeys(pool, rng.permutation(96).reshape(4, 24).astype(np.int32))
    slot = np.int32([*np.arange(others) % 3, *[3] * (124 - others), 0, 0, 0, 0])
    visible = np.int32([*rng.integers(1, 192, others), *range(68 + others, 192), 0, 0, 0, 0])
    heads, weights = rng.integers(-1, 2, (128, 2, 32)), rng.integers(-2, 2, (128, 2))
    queries = Queries(jnp.asarray(heads, "bfloat16"), np.float32(weights), slot, visible)

    def noting(*arguments):
        own = arguments[-1]
        is_one_sequence = ((own.slot == own.slot[0]) | (own.visible == 0)).all()
        jax.debug.callback(lambda flag: passes.append(bool(flag)), is_one_sequence, ordered=True)
        return select_tile(*arguments)

    def run(kernels):
        select = functools.partial(indexer.select, selector=indexer.Selector(12, 4, 5))
        run = jax.jit(functools.partial(select, backend=Backend(kernels, "cpu")))
        return jax.device_get(run(queries, keys))

    wanted = run("xla")
    monkeypatch.setattr(indexer, "_select_tile", noting)
    actual = run("pallas")
    jax.effects_barrier()
    assert passes == {0: [True], 9: [True, False], 70: [False]}[others]
    np.testing.assert_array_equal(actual.groups, wanted.groups)
    np.testing.assert_array_equal(actual.candidates[:124], wanted.candidates[:124])
