"""What is the C++ back end's own: its instruction sets, its checks, and weights read in place.

The tests of each operation cover it too, with the fastest instructions that round nothing.
"""

import functools
import logging

import jax
import ml_dtypes
import numpy as np
import psutil
import pytest
from conformance import CASES, FEW_SIZES, SMALL_ENGINE, TINY, assert_close, expected
from kernel_helpers import (
    INSTRUCTION_SETS,
    needs_cpp,
    random_mxfp4,
    relative_error,
    rounding_backend,
)

from flashjax import LLM, FlashjaxError
from flashjax.checkpoint.mapped_files import MappedFiles
from flashjax.checkpoint.safetensors_format import read_header
from flashjax.options import Options
from flashjax.runtime.device import start_jax
from pallas_kernels.attention import sparse_attention
from pallas_kernels.attention.types import AttentionInput, Groups, Window
from pallas_kernels.backend import Backend
from pallas_kernels.cpp import build, library
from pallas_kernels.formats import FP4_16, FP8_ROWS, MXFP4, QuantizedArray
from pallas_kernels.hyper_connection import cpp as hyper
from pallas_kernels.hyper_connection import hyper_connection
from pallas_kernels.hyper_connection import reference as plain_hyper
from pallas_kernels.hyper_connection.types import HyperConnectionInput, HyperSettings, HyperWeights
from pallas_kernels.indexer import cpp as indexer
from pallas_kernels.indexer import reference as plain_indexer
from pallas_kernels.indexer.types import PagedKeys, Queries
from pallas_kernels.matmul import cpp as dense
from pallas_kernels.matmul import matmul
from pallas_kernels.moe import routed_experts
from pallas_kernels.moe.types import ExpertWeights, MappedExperts
from pallas_kernels.norm_rope_store.types import Norm
from pallas_kernels.rope import RopeCosSin
from pallas_kernels.split_k import SplitKPartials

pytestmark = needs_cpp
XLA, PORTABLE = Backend("xla", "cpu"), Backend("cpp", "cpu", "portable")
jit_matmul = jax.jit(matmul, static_argnums=2)
experts = jax.jit(routed_experts, static_argnums=(4, 5))
attend = jax.jit(sparse_attention, static_argnums=1)
score = jax.jit(indexer.score, static_argnums=(3, 4, 5))


@pytest.fixture(params=["portable", "avx2", "avx512"])
def cpp(request):
    """The other instruction sets differ from these only where they round."""
    return rounding_backend(request.param, None)


@pytest.fixture(params=["portable", "avx2", "avx512", *library.WITH_BFLOAT16])
def dense_cpp(request):
    return rounding_backend(request.param, 0 if request.param in library.WITH_BFLOAT16 else None)


def as_multiplied(x, backend, tokens):
    rounds = backend.rounds(0) and (backend.target != "amx" or tokens >= 8)
    return (x.astype(ml_dtypes.bfloat16) if rounds else x).astype(float)


@pytest.mark.parametrize("tokens", [7, 1024])
def test_every_code_is_read_exactly(dense_cpp, tokens):
    """One-hot tokens read a weight's columns. Few of them take another path than many."""
    rng, width = np.random.default_rng(0), 1024
    codes = rng.permuted(np.resize(np.arange(256, dtype=np.uint8), (512, width)), axis=0)
    codes = rng.permuted(np.where(codes & 0x7F == 0x7F, 0, codes), axis=1)
    scale = rng.integers(20, 230, (16, 32), np.uint8)
    scales = np.kron(2.0 ** (scale - 127.0), np.ones((32, 32)))
    wanted = (codes.view(ml_dtypes.float8_e4m3fn).astype(float) * scales).T[:tokens]
    x = np.eye(tokens, width, dtype=np.float32)[:, None]
    np.testing.assert_array_equal(jit_matmul(x, QuantizedArray(codes, scale), dense_cpp), wanted)


@pytest.mark.parametrize(("out", "inner", "groups"), [(1, 96, 1), (453, 1184, 1), (480, 1120, 3)])
@pytest.mark.parametrize("kind", ["fp8", "bfloat16", "float32"])
@pytest.mark.slow_if(groups=3)
def test_matmuls_with_ragged_edges_and_rows_of_zeros(dense_cpp, kind, out, inner, groups):
    rng = np.random.default_rng(out)
    weight = values = rng.standard_normal((out, inner)).astype(kind.replace("fp8", "float8_e4m3fn"))
    if kind == "fp8":
        scale = rng.integers(120, 128, (-(-out // 32), inner // 32), np.uint8)
        values = weight.astype(float) * np.kron(2.0 ** (scale - 127.0), np.ones((32, 32)))[:out]
        weight = QuantizedArray(weight.view(np.uint8), scale)
    for count in *range(15), 61, 110:
        x = np.zeros((110, groups, inner), np.float32)
        x[rng.permutation(110)[:count]] = rng.standard_normal((count, groups, inner))
        inputs = as_multiplied(x, dense_cpp, count) if kind != "float32" else x
        wanted = inputs.swapaxes(0, 1) @ values.astype(float).reshape(groups, -1, inner).mT
        wanted = wanted.swapaxes(0, 1).reshape(110, -1)
        np.testing.assert_allclose(
            jit_matmul(x, weight, dense_cpp), wanted, atol=1e-5 * abs(wanted).max()
        )


@functools.cache
def large_experts():
    rng, shapes = np.random.default_rng(0), [(4, 512, 1056)] * 2 + [(4, 1056, 512)]
    return tuple(zip(*(random_mxfp4(rng, shape, -6) for shape in shapes), strict=True))


@pytest.mark.parametrize("tokens", [1, 140])
def test_large_experts(cpp, tokens):
    rng, (packed, (gate, up, down)) = np.random.default_rng(1), large_experts()
    x, topk_weights = (
        rng.standard_normal((tokens, 1056), np.float32),
        rng.random((tokens, 2), np.float32),
    )
    topk_ids = rng.choice(4, (tokens, 2), p=[0.6, 0.25, 0.1, 0.05]).astype(np.int32)
    wanted = np.zeros(x.shape)
    for (token, choice), expert in np.ndenumerate(topk_ids):
        row = x[token]
        a, b = np.minimum(gate[expert] @ row, 2.5), (up[expert] @ row).clip(-2.5, 2.5)
        inner = a / (1 + np.exp(-a)) * b * topk_weights[token, choice]
        wanted[token] += down[expert] @ inner
    actual = experts(x, topk_ids, topk_weights, ExpertWeights(*packed), 2.5, cpp)
    assert relative_error(actual, wanted) < 1e-5


@pytest.mark.parametrize(("width", "hidden"), [(128, 768), (288, 1280), (256, 1792)])
def test_experts_in_strips_of_every_height(cpp, width, hidden):
    rng, shapes = np.random.default_rng(0), [(7, width, hidden)] * 2 + [(7, hidden, width)]
    packed, (gate, up, down) = zip(*(random_mxfp4(rng, shape, -6) for shape in shapes), strict=True)
    x = rng.standard_normal((1, hidden), np.float32)
    a, b = gate @ x[0], up @ x[0]
    each = np.einsum("ehw,ew->eh", down, a / (1 + np.exp(-a)) * b)
    for used in range(1, 8):
        topk_ids = np.where(np.arange(7) < used, np.arange(7), -1)[None]
        actual = experts(x, topk_ids, np.ones((1, 7), np.float32), ExpertWeights(*packed), 1e9, cpp)
        assert relative_error(actual[0], each[:used].sum(0)) < 1e-5


@pytest.mark.exhaustive
def test_exact_logits_with_each_instruction_set(cpp, monkeypatch):
    monkeypatch.setattr(library, "fastest", lambda full_precision: cpp)
    with LLM(TINY, **SMALL_ENGINE | FEW_SIZES) as llm:
        assert cpp.target in repr(llm)
        assert_close(llm.logits(CASES["odd"]["input_ids"]), expected("exact/odd")["logits"])


@functools.cache
def attention_case():
    """More heads than a tile, and more rows than are dequantised at a time."""
    rng, tokens, heads, width = np.random.default_rng(0), 5, 70, 96

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    recent = rng.integers(-1, 2 * 40 + tokens, (tokens, 30), np.int32)
    selected = rng.integers(-50, 8 * 16, (tokens, 250), np.int32).clip(-1)
    recent[3] = selected[3] = -1
    rings, own = (jax.jit(FP8_ROWS.quantize)(normal(*rows, width)) for rows in [(2, 40), (tokens,)])
    groups = Groups(jax.jit(FP4_16.quantize)(normal(8, 16, width)), selected)
    rope = RopeCosSin(np.cos(angles := normal(tokens, 12)), np.sin(angles))
    queries = SplitKPartials.of(3 * normal(tokens, heads, width))
    return AttentionInput(queries, rope, normal(heads), Window(rings, own, recent), groups)


@pytest.mark.slow
def test_attention(cpp):
    assert_close(attend(attention_case(), cpp), attend(attention_case(), XLA), 2e-5)


@functools.cache
def indexer_case(candidates):
    """Rows of one sequence share their keys, if they have the same candidates."""
    rng, rows = np.random.default_rng(0), 5
    keys = PagedKeys(
        jax.jit(MXFP4.quantize)(rng.standard_normal((60, 50, 64))),
        rng.permutation(60).reshape(2, 30).astype(np.int32),
    )
    queries = Queries(
        rng.standard_normal((rows, 70, 64), np.float32),
        rng.standard_normal((rows, 70), np.float32),
        np.array([1, 1, 0, 0, 0], np.int32),
        np.array([130, 1500, 1200, 700, 0], np.int32),
        np.sort(rng.integers(0, 400, (3, 280), np.int32))[[0, 0, 1, 2, 2]] if candidates else None,
    )
    operands = queries, keys, np.int32(40), 1100, 4
    return operands, jax.jit(plain_indexer.score, static_argnums=(3, 4, 5))(*operands, XLA)


@pytest.mark.parametrize(("count", "k"), [(1, 1), (70, 70), (1040, 16), (5000, 512)])
def test_top_k_orders_ties_zeros_and_nan_as_xla_does(cpp, count, k):
    rng = np.random.default_rng(0)
    odd = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, -1e-40, 1], count)
    rising, none = np.arange(count) // 3 - 9, np.full(count, -np.inf)
    few = np.where(rng.random(count) < 0.02, odd, none)
    rows = [rng.standard_normal(count), rng.integers(-3, 3, count), odd, rising, none, few]
    scores = np.array(rows, np.float32)
    actual = jax.jit(indexer.top_k, static_argnums=(1, 2))(scores, k, cpp)
    jax.tree.map(np.testing.assert_array_equal, list(actual), list(jax.lax.top_k(scores, k)))


@pytest.mark.parametrize("candidates", [False, True])
def test_index_scores(cpp, candidates):
    operands, wanted = indexer_case(candidates)
    np.testing.assert_allclose(score(*operands, cpp), wanted, atol=3e-4)


@pytest.mark.parametrize(
    ("tokens", "copies", "hidden", "rounds"), [(1, 4, 96, 20), (29, 3, 96, 1), (1, 4, 2752, 2)]
)
@pytest.mark.slow
def test_hyper_connection_and_its_derivative(cpp, tokens, copies, hidden, rounds):
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    mixes, settings = copies * (copies + 2), HyperSettings(1e-6, 1e-3, rounds)
    weights = HyperWeights(normal((mixes, copies * hidden)) / hidden**0.6, normal(mixes), normal(3))
    residual, output = normal((tokens, copies, hidden)), normal((tokens, hidden))
    norm, valid = Norm(normal(hidden), 1e-6), np.arange(tokens) != 3
    inputs = HyperConnectionInput(residual, output, weights, settings, norm, valid)

    @functools.partial(jax.jit, static_argnums=1)
    def run(inputs, backend):
        return (plain_hyper if backend == XLA else hyper).hyper_connection(inputs, backend)

    close = functools.partial(assert_close, tolerance=1e-5)
    jax.tree.map(close, run(inputs, cpp), run(inputs, XLA))
    if cpp == PORTABLE and rounds == 20:

        @jax.grad
        def slope(x, backend):
            return hyper_connection(inputs._replace(residual=x), backend.for_gradients)[0].sum()

        assert_close(slope(residual, cpp), slope(residual, XLA))


def refused(cause, function, *operands):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=cause):
        jax.block_until_ready(function(*operands))


def test_wrong_shapes_and_ids_are_refused():
    x, codes = np.ones((2, 1, 64), np.float32), np.zeros((64, 64), np.uint8)
    refused("scales do not match", jit_matmul, x, QuantizedArray(codes, codes[:1, :2]), PORTABLE)
    refused(
        "not as wide", dense.matmul, x[..., :32], QuantizedArray(codes, codes[:2, :2]), PORTABLE
    )
    refused(
        "wrong type", jit_matmul, x, QuantizedArray(codes.view(np.int8), codes[:2, :2]), PORTABLE
    )
    refused("lacks the instructions", jit_matmul, x, x[:, 0], Backend("cpp", "cpu", "sve"))

    (gate, up, down), one = large_experts()[0], np.ones((1, 1), np.float32)

    def route(expert, weights):
        return experts(np.ones((1, 1056)), np.full((1, 1), expert), one, weights, 1.0, PORTABLE)

    for expert in 4, -2:
        refused("expert id is out of range", route, expert, ExpertWeights(gate, up, down))
    refused("weights do not match", route, 0, ExpertWeights(gate, up, up))
    files, places = np.zeros((1, 1056 * 16), np.uint8), np.zeros((1, 3, 2, 2), np.int32)
    assert not route(0, MappedExperts(files, places, 32)).any()
    for shift in 1, -1:
        refused("outside the mapped files", route, 0, MappedExperts(files, places + shift, 32))

    inputs = attention_case()
    window, groups = inputs.window, inputs.groups
    for wrong in [
        inputs._replace(window=window._replace(ids=window.ids * 0 + 85)),
        inputs._replace(groups=groups._replace(ids=groups.ids * 0 + 128)),
    ]:
        refused("row of the KV cache is out of range", attend, wrong, PORTABLE)
    refused("do not match the queries", attend, inputs._replace(sink=inputs.sink[1:]), PORTABLE)

    (queries, keys, *rest), _ = indexer_case(True)
    for cause, wrong in [
        ("slot or a length", (queries._replace(slot=queries.slot + 1), keys)),
        ("slot or a length", (queries._replace(visible=queries.visible + 1), keys)),
        ("page or a candidate", (queries._replace(candidates=-queries.candidates), keys)),
        ("page or a candidate", (queries, keys._replace(page_table=keys.page_table + 60))),
    ]:
        refused(cause, score, *wrong, *rest, PORTABLE)


def test_wide_ids_and_float16_weights():
    with jax.enable_x64():
        inputs = attention_case()
        wide = inputs.window._replace(ids=inputs.window.ids.astype(np.int64))
        actual = attend(inputs._replace(window=wide), PORTABLE)
    assert_close(actual, attend(attention_case(), XLA), 2e-5)
    x = np.ones((1, 1, 32), np.float32)
    assert jit_matmul(x, np.ones((2, 32), np.float16), PORTABLE).tolist() == [[32, 32]]


def test_only_the_default_options_may_round(monkeypatch):
    monkeypatch.delenv(library.ISA_VARIABLE, raising=False)
    fastest, choose = library.instruction_sets()[-1], lambda **o: start_jax(Options(**o))
    assert choose() == choose(dtype="bfloat16") == rounding_backend(fastest, library.ROUNDS_FROM)
    for options in {"dtype": "float32"}, {"kv_cache_dtype": "float32"}, {"activations": "full"}:
        assert choose(**options) == Backend("cpp", "cpu", fastest)


def test_the_environment_chooses_the_instruction_set(monkeypatch):
    assert set(library.instruction_sets()) <= set(INSTRUCTION_SETS)
    monkeypatch.setenv(library.ISA_VARIABLE, "Portable")
    assert start_jax(Options()).target == "portable"
    monkeypatch.setenv(library.ISA_VARIABLE, "sve")
    with pytest.raises(FlashjaxError, match=r"FLASHJAX_CPU_ISA is 'sve', but .* only portable"):
        start_jax(Options())


def test_without_the_library_xla_is_used_and_that_is_said(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(build.BuildError, match="no C\\+\\+ compiler"):
        build.build(tmp_path / "library.so")
    monkeypatch.setattr(library, "library_path", lambda: tmp_path / "library.so")
    monkeypatch.setattr(library, "instruction_sets", library.instruction_sets.__wrapped__)
    with caplog.at_level(logging.WARNING):
        assert start_jax(Options()) == XLA
    assert "XLA is in use" in caplog.text
    with pytest.raises(FlashjaxError, match=r"not been built.*pallas_kernels\.cpp\.build"):
        start_jax(Options(kernels="cpp"))
    (tmp_path / "library.so").write_text("not a library")
    with pytest.raises(FlashjaxError, match="cannot be loaded"):
        start_jax(Options(kernels="cpp"))


def mapped_files():
    return {mapping.path for mapping in psutil.Process().memory_maps()}


def test_the_array_of_files_is_the_files_themselves(checkpoint):
    tensors = [t for path in checkpoint.glob("*.safetensors") for t in read_header(path).values()]
    files = MappedFiles(tensors)
    for tensor, (row, column) in zip(tensors[::97], files.places(tensors[::97]), strict=True):
        with tensor.path.open("r+b") as file:
            file.seek(tensor.start)
            file.write(b"new")
        assert bytes(np.asarray(files.array)[row:].reshape(-1)[column:][:3]) == b"new"


@pytest.mark.parametrize("experts", ["device", "host", "disk"])
@pytest.mark.slow
@pytest.mark.usefixtures("own_cache_folder")
def test_an_engine_reads_in_place_until_it_is_closed(checkpoint, experts):
    shards = {str(path) for path in checkpoint.glob("*.safetensors")}
    with LLM(checkpoint, **SMALL_ENGINE | FEW_SIZES | {"kernels": "cpp"}, experts=experts) as llm:
        assert "engram=disk" in repr(llm)
        assert shards & mapped_files()
        types = [a.dtype for a in jax.tree.leaves(llm.engine.runner.weights.encoder)]
        assert np.uint32 not in types  # No stack of experts.
        assert_close(llm.logits(CASES["odd"]["input_ids"]), expected("exact/odd")["logits"])
    assert not shards & mapped_files()
