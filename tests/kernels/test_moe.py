"""The experts' MXFP4 matmul: every back end against float64 NumPy, and split-K against XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_helpers import assert_agree, both, random_mxfp4, relative_error

from pallas_kernels.moe import routed_experts
from pallas_kernels.moe.sort import sort_into_tiles
from pallas_kernels.moe.types import ExpertWeights

pytestmark = pytest.mark.usefixtures("checked_accesses")


@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "dtype", "tolerance"),
    [
        (1, 256, 128, "float32", 1e-5),
        (70, 160, 96, "float32", 1e-5),  # No size is a power of two.
        (1, 608, 32, "bfloat16", 1e-2),  # The tiles for one token, which use split-K.
        (12, 256, 384, "bfloat16", 1e-2),  # More pairs of one expert than a tile holds.
        (150, 256, 384, "bfloat16", 1e-2),  # The prefill tiles.
    ],
)
@pytest.mark.slow_if(backend=["pallas", "xla"], dtype="bfloat16")
@pytest.mark.slow_if(backend="pallas", tokens=1)
@pytest.mark.slow_if(backend="triton")
@pytest.mark.exhaustive_if(backend="triton", tokens=[70, 150])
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


@pytest.mark.slow
def test_experts_with_many_split_k_partials(gpu_kernels, normal):
    """A step of the loop each, since so few rows leave the GPU empty."""
    rng, shapes = np.random.default_rng(0), [(3, 32, 608), (3, 32, 608), (3, 608, 32)]
    weights = ExpertWeights(*(random_mxfp4(rng, shape, -5)[0] for shape in shapes))
    operands = jnp.asarray(normal((1, 608)), "bfloat16"), np.int32([[2, 0]]), normal((1, 2))
    experts = functools.partial(routed_experts, limit=2.5)
    assert_agree(*both(experts, gpu_kernels, *operands, weights), "bfloat16")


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
