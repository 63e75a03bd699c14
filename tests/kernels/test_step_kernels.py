"""The rest of a step's operations, with every back end against XLA's.

Sizes are no powers of two unless they are the release's, and Pallas's accesses are checked.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_kernels import random_mxfp4, relative_error

from pallas_kernels.attention import sparse_attention
from pallas_kernels.attention.types import AttentionInput, Groups, Window
from pallas_kernels.backend import Backend
from pallas_kernels.formats import FP4_16, FP8_ROWS, MXFP4, quantize_tiles
from pallas_kernels.hyper_connection import hyper_connection
from pallas_kernels.hyper_connection.types import HyperConnectionInput, HyperSettings, HyperWeights
from pallas_kernels.indexer.top_k import top_k
from pallas_kernels.matmul import matmuls
from pallas_kernels.moe import routed_experts
from pallas_kernels.moe.types import ExpertWeights
from pallas_kernels.norm_rope_store import store_rows
from pallas_kernels.norm_rope_store.types import Norm, NormRopeInput
from pallas_kernels.pallas_triton import indexing
from pallas_kernels.pallas_triton.launch import launch
from pallas_kernels.rope import RopeCosSin
from pallas_kernels.router import route
from pallas_kernels.router.types import Routing
from pallas_kernels.split_k import SplitKPartials
from pallas_kernels.tuning import Tile, TuningKey

pytestmark = pytest.mark.usefixtures("checked_accesses")
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2}


@pytest.fixture
def normal():
    return functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)


@pytest.fixture
def pallas(platform):
    """With a real GPU's tiles, so that loops are split as they would be there."""
    return Backend("pallas", platform, "h100" if platform == "cpu" else "")


def both(function, backend, *operands):
    """The results of the back end and of XLA."""
    backends = backend, Backend("xla", backend.platform)
    return [jax.jit(functools.partial(function, backend=each))(*operands) for each in backends]


def assert_agree(actual, wanted, dtype):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert relative_error(a, np.asarray(b, float)) < TOLERANCES[dtype]


def turn_of(angles):
    return RopeCosSin(np.cos(angles), np.sin(angles))


def test_an_access_out_of_range_is_caught_unless_it_is_masked(checked_accesses):
    def kernel(x, out, end):
        lanes = indexing.block_range(1, 4, end)
        indexing.write(out, indexing.full_range(4), value=indexing.read(x, lanes))

    def run(end):
        out = jax.ShapeDtypeStruct((4,), jnp.float32)
        body, interpreter = functools.partial(kernel, end=end), Backend("pallas", "cpu")
        launch("test", body, [jnp.ones(6)], out, (1,), interpreter, Tile()).block_until_ready()
        jax.effects_barrier()

    if jax.default_backend() != "cpu":
        pytest.skip("only the interpreter is checked")
    run(end=6)
    assert not checked_accesses
    run(end=7)
    assert checked_accesses.pop() == (6,)


@pytest.mark.parametrize(
    ("tokens", "dtype"), [(3, "bfloat16"), (40, "bfloat16"), (130, "bfloat16"), (5, "float32")]
)
@pytest.mark.slow_if(dtype="bfloat16")
def test_fp8_products_in_a_chain(pallas, normal, tokens, dtype):
    """Two weights in a launch, their SwiGLU read from its parts, and then a grouped product."""
    shapes = (96, 608), (96, 608), (3 * 40, 96), (3 * 50, 40)
    weights = [jax.jit(quantize_tiles)(normal(shape) / shape[1] ** 0.5) for shape in shapes]

    def chain(x, weights, backend):
        gate, up = matmuls(SplitKPartials.of(x), weights[:2], backend, jnp.float32)
        (down,) = matmuls(
            SplitKPartials(gate.parts, dtype, up.parts, 1.5), weights[2:3], backend, dtype
        )
        assert len(gate.parts) > 1 or backend.kernels == "xla"
        return matmuls(down, weights[3:], backend, jnp.float32)[0].value()

    x = jnp.asarray(normal((tokens, 608)), dtype)
    assert_agree(*both(chain, pallas, x, weights), dtype)


@pytest.mark.slow
def test_experts_whose_sums_come_in_many_parts(pallas, normal):
    """A step of the loop each, since so few rows leave the GPU empty."""
    rng, shapes = np.random.default_rng(0), [(3, 32, 608), (3, 32, 608), (3, 608, 32)]
    weights = ExpertWeights(*(random_mxfp4(rng, shape, -5)[0] for shape in shapes))
    operands = jnp.asarray(normal((1, 608)), "bfloat16"), np.int32([[2, 0]]), normal((1, 2))
    experts = functools.partial(routed_experts, limit=2.5)
    assert_agree(*both(experts, pallas, *operands, weights), "bfloat16")


@pytest.mark.parametrize(
    ("tokens", "heads", "width", "dtype", "packed"),
    [(2, 8, 512, "bfloat16", True), (7, 19, 96, "float32", True), (3, 3, 32, "float32", False)],
)
@pytest.mark.slow_if(backend="pallas", dtype="bfloat16")
def test_attention(backend, normal, tokens, heads, width, dtype, packed):
    """Interpreted, the first and the last are split over the rows, and the second is not."""
    rng = np.random.default_rng(1)
    recent = rng.integers(-1, 2 * 20 + tokens, (tokens, 21), np.int32)
    selected = rng.integers(-20, 5 * 6, (tokens, 70), np.int32).clip(-1)
    recent[1] = selected[1] = -1
    rings, own, pool = normal((2, 20, width)), normal((tokens, width)), normal((5, 6, width))
    rings[0, 0] = pool[0, 0] = np.nan
    recent[recent == 0], selected[selected == 0] = -1, -1
    if packed:
        rings, own, pool = jax.jit(
            lambda: (FP8_ROWS.quantize(rings), FP8_ROWS.quantize(own), FP4_16.quantize(pool))
        )()
    queries = SplitKPartials(normal((2, tokens, heads, width)), dtype)
    window, groups = Window(rings, own, recent), Groups(pool, selected)
    inputs = AttentionInput(queries, turn_of(normal((tokens, 12))), normal(heads), window, groups)
    assert_agree(*both(sparse_attention, backend, inputs), dtype)


@pytest.mark.parametrize(
    ("tokens", "copies", "hidden", "dtype"), [(2, 4, 1056, "bfloat16"), (19, 3, 96, "float32")]
)
@pytest.mark.slow_if(backend="pallas", dtype="bfloat16")
def test_hyper_connection(backend, normal, tokens, copies, hidden, dtype):
    mixes, settings = copies * (copies + 2), HyperSettings(1e-6, 1e-3, 5)
    weights = HyperWeights(normal((mixes, copies * hidden)) / hidden**0.5, normal(mixes), normal(3))
    residual = jnp.asarray(normal((tokens, copies, hidden)), dtype)
    norm, valid = Norm(normal(hidden), 1e-6), np.arange(tokens) != 1
    output = normal((tokens, hidden))
    inputs = HyperConnectionInput(residual, output, weights, settings, norm, valid)
    actual, wanted = both(hyper_connection, backend, inputs)
    assert_agree(actual, wanted, dtype)
    assert_agree(actual.pre, wanted.pre, "float32")  # `fn` keeps every bit in either type.
    assert not actual.input[1].any()


@pytest.mark.parametrize("row_format", [FP8_ROWS, FP4_16, MXFP4], ids=["fp8", "fp4_16", "mxfp4"])
def test_rows_are_stored_bit_for_bit(pallas, normal, row_format):
    """Multiples of a quarter give many ties, and the rows span many scales."""
    x = np.round(4 * normal((9, 96))) * 2.0 ** np.arange(-24, 12, 4, dtype=np.float32)[:, None]
    table = jax.jit(row_format.quantize)(normal((3, 5, 96)))
    ids = np.array([14, -1, 0, 3, 4, 5, -1, 9, 1], np.int32)
    store = functools.partial(store_rows, row_format=row_format, table=table, ids=ids)
    jax.tree.map(
        np.testing.assert_array_equal, *both(store, pallas, NormRopeInput(SplitKPartials.of(x)))
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_rows_are_summed_normalised_and_turned(pallas, normal, dtype):
    rows = NormRopeInput(
        SplitKPartials(normal((7, 3, 96)), dtype), Norm(normal(96), 1e-6), turn_of(normal((3, 12)))
    )
    table, ids = jnp.array(normal((2, 2, 96))), np.array([3, -1, 0], np.int32)
    store = functools.partial(store_rows, row_format=FP8_ROWS, table=table, ids=ids)
    assert_agree(*both(store, pallas, rows), dtype)


def test_router(pallas, normal):
    logits = np.round(3 * normal((6, 24)))  # With ties.
    logits[2], logits[3, 7] = -200, 200
    flags = np.arange(6) == 4, np.arange(6) != 5
    routing = Routing(logits, np.zeros(24, np.float32), 8 * np.round(normal(24)), *flags)
    choose = functools.partial(route, top_k=5, factor=1.5)
    (topk_ids, topk_weights), (wanted, its_gates) = both(choose, pallas, routing)
    np.testing.assert_array_equal(topk_ids, wanted)
    np.testing.assert_allclose(topk_weights, its_gates, atol=1e-6)


def test_top_k_in_several_rounds(pallas, normal):
    scores, k = np.round(20 * normal((4, 1000))) + 0.0, 12
    scores[1, 5:], scores[2], scores[3, ::2] = -np.inf, -np.abs(scores[2]) - 1, np.inf
    sites = (TuningKey("top_k", 4, (count, k), "float32") for count in range(1001))
    small = Backend("pallas", pallas.platform, tuned=tuple((s, Tile(inner=64)) for s in sites))
    values, columns = jax.jit(top_k, static_argnums=(1, 2))(scores, k, small)
    wanted = np.sort(np.argsort(-scores, kind="stable")[:, :k])
    np.testing.assert_array_equal(columns, wanted)
    np.testing.assert_array_equal(values, np.take_along_axis(scores, wanted, 1))
