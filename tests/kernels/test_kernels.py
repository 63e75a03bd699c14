"""Every back end of each operation against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from pallas_kernels import indexer as selecting
from pallas_kernels.backend import Backend
from pallas_kernels.formats import QuantizedArray
from pallas_kernels.indexer.types import NEVER_VISIBLE, PagedKeys, Queries
from pallas_kernels.matmul import matmul
from pallas_kernels.moe import routed_experts
from pallas_kernels.moe.sort import sort_into_tiles
from pallas_kernels.moe.types import ExpertWeights

pytestmark = pytest.mark.usefixtures("checked_accesses")
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_mxfp4(rng, shape, exponent):
    """Packed rows, and their values."""
    codes = rng.integers(0, 16, shape, np.uint8)
    scale = rng.integers(exponent + 126, exponent + 129, (*shape[:-1], shape[-1] // 32), np.uint8)
    data = (codes[..., ::2] | codes[..., 1::2] << 4).view(np.uint32)
    return QuantizedArray(data, scale), E2M1[codes] * 2.0 ** (scale.repeat(32, -1) - 127.0)


def relative_error(actual, wanted):
    return np.abs(np.asarray(actual, np.float64) - wanted).max() / np.abs(wanted).max()


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize(("kind", "groups"), [("fp8", 1), ("fp8", 4), ("bfloat16", 1)])
def test_dense_product(tokens, kind, groups, backend):
    """Large enough to take the CPU's own forms, in several blocks."""
    rng, out, inner = np.random.default_rng(0), 4096, 1280
    weight = rng.standard_normal((out, inner)).astype(ml_dtypes.bfloat16)
    values = weight.astype(float)
    if kind == "fp8":
        scale = rng.integers(120, 128, (out // 32, inner // 32), np.uint8)
        elements = weight.astype(ml_dtypes.float8_e4m3fn)
        values = elements.astype(float) * np.kron(2.0 ** (scale - 127.0), np.ones((32, 32)))
        weight = QuantizedArray(elements.view(np.uint8), scale)
    x = rng.standard_normal((tokens, groups, inner), np.float32)
    wanted = np.einsum("tgi,goi->tgo", x, values.reshape(groups, -1, inner)).reshape(tokens, -1)
    actual = jax.jit(functools.partial(matmul, backend=backend))(x, weight)
    assert relative_error(actual, wanted) < 1e-5

    # XLA's form for a GPU. On a CPU, `scaled_dot` is JAX's own expansion of it.
    as_on_gpu = jax.jit(matmul, static_argnums=2)
    actual = as_on_gpu(jnp.asarray(x, jnp.bfloat16), weight, Backend("xla", "gpu"))
    assert relative_error(actual, wanted) < 1e-2


@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "dtype", "tolerance"),
    [
        (1, 256, 128, "float32", 1e-5),
        (70, 160, 96, "float32", 1e-5),  # No size is a power of two.
        (1, 608, 32, "bfloat16", 1e-2),  # The tiles for a token, which split the inner dimension.
        (12, 256, 384, "bfloat16", 1e-2),  # More pairs of one expert than a tile holds.
        (150, 256, 384, "bfloat16", 1e-2),  # The prefill tiles.
    ],
)
@pytest.mark.slow_if(backend="pallas", dtype="bfloat16")
def test_routed_experts(backend, tokens, hidden, width, dtype, tolerance):
    rng, experts, limit = np.random.default_rng(tokens), 6, 2.5
    shapes = [(experts, width, hidden)] * 2 + [(experts, hidden, width)]
    packed, (gate, up, down) = zip(*(random_mxfp4(rng, shape, -5) for shape in shapes), strict=True)
    x = jnp.asarray(rng.standard_normal((tokens, hidden)), dtype)
    topk_weights = rng.random((tokens, 3), np.float32)
    run = jax.jit(functools.partial(routed_experts, limit=limit, backend=backend))

    spread = np.argsort(rng.random((tokens, experts)), 1)[:, :3].astype(np.int32)
    crowded = np.full_like(spread, experts - 1)
    with_padding = np.where(np.arange(tokens)[:, None] % 3 == 1, -1, spread)
    for topk_ids in spread, crowded, with_padding:
        wanted = np.zeros((tokens, hidden))
        for (token, choice), expert in np.ndenumerate(topk_ids):
            if expert >= 0:
                row = np.asarray(x, float)[token]
                a, b = np.minimum(gate[expert] @ row, limit), up[expert] @ row
                inner = a / (1 + np.exp(-a)) * b.clip(-limit, limit)
                wanted[token] += topk_weights[token, choice] * down[expert] @ inner
        assert (
            relative_error(run(x, topk_ids, topk_weights, ExpertWeights(*packed)), wanted)
            < tolerance
        )
    assert not run(x, np.full_like(spread, -1), topk_weights, ExpertWeights(*packed)).any()


def test_every_pair_gets_a_row_of_its_own_in_a_tile_of_its_expert():
    rng, experts, tile_rows = np.random.default_rng(0), 7, 4
    sort = jax.jit(sort_into_tiles, static_argnums=(1, 2))
    for _ in range(200):
        topk_ids = rng.choice(
            np.arange(-1, experts), (13, 2), p=rng.dirichlet([0.4] * (experts + 1))
        )
        tiles = jax.device_get(sort(topk_ids, experts, tile_rows))
        token, choice = np.nonzero(topk_ids >= 0)
        rows = tiles.row[token, choice]
        assert len(set(rows)) == len(rows)
        assert (tiles.row[topk_ids < 0] == -1).all()
        assert (tiles.token[rows] == token).all()
        assert (tiles.expert[rows // tile_rows] == topk_ids[token, choice]).all()
        assert set(rows // tile_rows) == set(range(tiles.used))
        assert tiles.expert.max() < experts


def best(scores, k):
    """Ties go to the lowest index."""
    order = np.argsort(-scores, kind="stable")[:k]
    return order[scores[order] > -np.inf].tolist()


@pytest.mark.parametrize(
    ("keys_as", "heads", "width", "dtype"),
    [("mxfp4", 32, 128, "bfloat16"), ("mxfp4", 3, 96, "float32"), ("floats", 6, 32, "float32")],
)
@pytest.mark.slow_if(backend="pallas")
def test_selection_over_many_spans(backend, keys_as, heads, width, dtype, monkeypatch):
    """Small integers make every score exact, and give plenty of ties."""
    for name, value in {"FIRST_SPAN": 32, "SPAN_GROWTH": 4, "TILE_ROWS": 8}.items():
        monkeypatch.setattr(selecting, name, value)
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
        selector = selecting.Selector(topk, block, blocks)
        select = functools.partial(selecting.select, selector=selector, backend=backend)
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
