"""The C++ kernels' cheaper arithmetic, with each instruction set that this CPU has."""

import dataclasses
import functools

import jax
import ml_dtypes
import numpy as np
import pytest
from kernel_helpers import E2M1, INSTRUCTION_SETS, needs_cpp, random_mxfp4, rounding_backend

from pallas_kernels.formats import QuantizedArray
from pallas_kernels.matmul import cpp as dense
from pallas_kernels.matmul import matmul
from pallas_kernels.moe import routed_experts
from pallas_kernels.moe.types import ExpertWeights

pytestmark = needs_cpp
jit_matmul = jax.jit(matmul, static_argnums=2)
repack = jax.jit(dense.repack, static_argnums=1)
experts = jax.jit(routed_experts, static_argnums=(4, 5))
TOKENS = 70  # The matmuls skip rows of zeros, so one compile serves every count up to this.
COUNTS = 1, 2, 7, 19, 33, TOKENS


@pytest.fixture(params=INSTRUCTION_SETS)
def cpp(request):
    return rounding_backend(request.param)


def values_of(repacked):
    data, scale = map(np.asarray, repacked)
    return (data - 128.0) * scale.astype(float).repeat(32, 1)


def by_block(array):
    return array.reshape(*array.shape[:-1], -1, 32)


def peaks(array):
    return abs(by_block(array)).max(-1).repeat(32, -1)


def fp8_weight(rng, rows, width, scales=(120, 128)):
    codes = (16 * rng.standard_normal((rows, width))).astype(ml_dtypes.float8_e4m3fn)
    scale = rng.integers(*scales, (-(-rows // 32), width // 32), np.uint8)
    values = codes.astype(float) * np.kron(2.0 ** (scale - 127.0), np.ones((32, 32)))[:rows]
    return QuantizedArray(codes.view(np.uint8), scale), values


def hard_tokens(rng, count, width):
    """In turn: plain, with outliers, with blocks of zeros, all alike, and tiny and huge blocks."""
    x = np.zeros((TOKENS, width), np.float32)
    for index, row in enumerate(rng.permutation(TOKENS)[:count], start=count):
        values, blocks = rng.standard_normal(width), width // 32
        x[row] = [
            values,
            values * np.where(rng.random(width) < 0.01, 1e4, 1),
            values * (np.arange(blocks) % 2 == 0).repeat(32),
            rng.choice([-3.0, 3.0], blocks).repeat(32),
            values * 2.0 ** rng.integers(-40, 40, blocks).repeat(32),
        ][index % 5]
    return x


def assert_within_rounding(actual, x, weights):
    """No input may move by more than half a step. A step is at most 1/31 of its block's peak."""
    error = np.asarray(actual, float) - x.astype(float) @ weights.T
    assert (abs(error) <= peaks(x) @ abs(weights).T / 61.9).all()
    spread = np.sqrt(peaks(x).astype(float) ** 2 @ (weights**2).T)
    usual = np.median(abs(error[spread > 0]) / spread[spread > 0])
    assert usual < 0.004


@pytest.mark.parametrize("kind", ["fp8", "bfloat16"])
def test_repacking_rounds_each_block_by_its_own_peak(cpp, kind):
    weight, values = fp8_weight(rng := np.random.default_rng(0), 70, 160, scales=(12, 240))
    if kind == "bfloat16":
        values *= np.where(rng.random(values.shape) < 0.01, 64, 1)
        values[3] = values[:, 32:64] = 0
        weight = values.astype(ml_dtypes.bfloat16)
    assert (abs(values_of(repack(weight, cpp)) - values) <= peaks(values) / 251).all()


@pytest.mark.parametrize(
    ("rows", "width", "groups"), [(1, 32, 1), (453, 1184, 1), (210, 1024, 3), (70, 96, 1)]
)
@pytest.mark.slow_if(rows=[210, 70])
def test_dense(cpp, rows, width, groups):
    rng = np.random.default_rng(rows)
    weight = repack(fp8_weight(rng, rows, width)[0], cpp)
    for count in COUNTS:
        x = hard_tokens(rng, count, groups * width).reshape(TOKENS, groups, width)
        results = np.split(np.asarray(jit_matmul(x, weight, cpp)), groups, 1)
        for group, values in enumerate(np.split(values_of(weight), groups)):
            if rows > 1 or count == TOKENS:
                assert_within_rounding(results[group], x[:, group], values)


@pytest.mark.parametrize("scales", [(20, 24), (226, 230), (20, 200)])
def test_dense_with_extreme_scales(cpp, scales):
    rng = np.random.default_rng(0)
    weight = repack(fp8_weight(rng, 453, 1184, scales)[0], cpp)
    for count in 3, TOKENS:
        x = rng.standard_normal((TOKENS, 1184), np.float32) * (np.arange(TOKENS) < count)[:, None]
        assert_within_rounding(jit_matmul(x[:, None], weight, cpp), x, values_of(weight))


def test_the_largest_products_do_not_saturate(cpp):
    """Without VNNI, x86 sums them in 16 bits."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (453, 1184))
    signs[:2] = [[1], [-1]]
    weight, x = repack(signs.astype(ml_dtypes.bfloat16), cpp), np.zeros((TOKENS, 1184), np.float32)
    x[:8] = signs[:8]
    actual = np.asarray(jit_matmul(x[:, None], weight, cpp))
    np.testing.assert_allclose(actual[:8, :8].diagonal(), 1184, rtol=1 / 62)


def test_a_token_does_not_depend_on_its_batch_mates(cpp):
    rng = np.random.default_rng(0)
    weight, x = repack(fp8_weight(rng, 453, 1184)[0], cpp), hard_tokens(rng, TOKENS, 1184)[:, None]
    x[19 if cpp.target == "amx" else TOKENS :] = 0  # More than that are multiplied in bfloat16.
    alone = x * (np.arange(TOKENS) == 5)[:, None, None]
    np.testing.assert_array_equal(jit_matmul(alone, weight, cpp)[5], jit_matmul(x, weight, cpp)[5])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("count", [3, TOKENS])
def test_a_nan_reaches_its_own_results_and_no_others(cpp, bad, count):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((453, 1184))
    x = rng.standard_normal((TOKENS, 1184), np.float32) * (np.arange(TOKENS) < count)[:, None]
    values[7, 600] = x[1, 1183] = bad
    actual = jit_matmul(x[:, None], repack(values.astype(ml_dtypes.bfloat16), cpp), cpp)[:count]
    wanted = (np.arange(count) == 1)[:, None] | (np.arange(453) == 7)
    np.testing.assert_array_equal(~np.isfinite(actual), wanted)


@functools.cache
def identity(width):
    """An MXFP4 expert's matrix."""
    codes = 2 * np.eye(width, dtype=np.uint8)[None]
    data = (codes[..., ::2] | codes[..., 1::2] << 4).view(np.uint32)
    return QuantizedArray(data, np.full((1, width, width // 32), 127, np.uint8))


@pytest.mark.parametrize("width", [32, 608])
def test_every_mxfp4_code_and_scale_is_read_exactly(cpp, width):
    """A token with one value rounds to itself, and picks a column of `down`."""
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 16, (1, width, width), np.uint8)
    scale = rng.integers(16, 226, (1, width, width // 32), np.uint8)
    down = QuantizedArray((codes[..., ::2] | codes[..., 1::2] << 4).view(np.uint32), scale)
    values = E2M1[codes[0]] * 2.0 ** (scale[0].repeat(32, 1) - 127.0)
    weights, shares = ExpertWeights(identity(width), identity(width), down), np.ones((32, 1), "f4")
    for count in 2, 32:
        columns = rng.permutation(width)[:32]
        ids = np.where(np.arange(32) < count, 0, -1)[:, None]
        actual = experts(32 * np.eye(width, dtype="f4")[columns], ids, shares, weights, 1e9, cpp)
        wanted = 1024 * values.T[columns[:count]]
        np.testing.assert_allclose(actual[:count], wanted, rtol=1e-5)


@pytest.mark.parametrize(("width", "hidden"), [(512, 1056), (96, 160)])
@pytest.mark.slow_if(width=96)
def test_experts(cpp, width, hidden):
    rng, shapes = np.random.default_rng(1), [(5, width, hidden)] * 2 + [(5, hidden, width)]
    packed, (gate, up, down) = zip(*(random_mxfp4(rng, shape, -6) for shape in shapes), strict=True)
    for count in COUNTS:
        x, shares = rng.standard_normal((TOKENS, hidden), "f4"), rng.random((TOKENS, 3), "f4")
        x[1::3, ::97] *= 8
        x[2::3, 32:96] = 0
        ids = rng.choice(5, (TOKENS, 3), p=[0.55, 0.25, 0.1, 0.07, 0.03]).astype(np.int32)
        ids[count:] = -1
        a, b = np.minimum(gate @ x.T, 7), (up @ x.T).clip(-7, 7)
        each = (down @ (a / (1 + np.exp(-a)) * b))[ids, :, np.arange(TOKENS)[:, None]]
        wanted = np.einsum("tkh,tk->th", each, shares * (ids >= 0))
        error = experts(x, ids, shares, ExpertWeights(*packed), 7.0, cpp) - wanted
        assert (np.linalg.norm(error, axis=1) <= 0.04 * np.linalg.norm(wanted, axis=1)).all()
        assert 1e-4 < np.linalg.norm(error) / np.linalg.norm(wanted) < 0.025


def test_the_largest_mxfp4_products_do_not_saturate(cpp):
    sixes = QuantizedArray(np.full((1, 32, 4), 0x77777777, np.uint32), identity(32).scale)
    x, one = np.ones((1, 32), np.float32), np.ones((1, 1), np.float32)
    actual = experts(x, np.zeros((1, 1), np.int32), one, ExpertWeights(*[sixes] * 3), 1e9, cpp)
    np.testing.assert_allclose(actual, (6 * 32) ** 3, rtol=1e-5)


def test_a_small_matmul_rounds_nothing(cpp):
    rng, backend = np.random.default_rng(0), dataclasses.replace(cpp, rounds_from=64 * 32 + 1)
    weights = ExpertWeights(
        *(random_mxfp4(rng, s, -6)[0] for s in [(1, 32, 64)] * 2 + [(1, 64, 32)])
    )
    operands = rng.standard_normal((1, 64), "f4"), np.zeros((1, 1), "i4"), np.ones((1, 1), "f4")
    full = dataclasses.replace(cpp, rounds_from=None)
    np.testing.assert_array_equal(*(experts(*operands, weights, 7.0, b) for b in (backend, full)))
    assert not dense.repacks(np.zeros((64, 32), np.uint8), backend)
    assert dense.repacks(np.zeros((65, 32), np.uint8), backend)
