"""`activations`: what an engine rounds and repacks, and what it says of that."""

import jax
import numpy as np
import pytest
from conformance import FEW_SIZES, SMALL_ENGINE, TINY
from flax import nnx

import flashjax
from flashjax import LLM, SamplingParams
from flashjax.engine.loader import Loader
from flashjax.model.repack import describe_activations, to_repack
from flashjax.options import Options
from flashjax.planning.flops import active
from pallas_kernels.cpp import build, library

pytestmark = pytest.mark.skipif(
    not build.library_path().exists() or jax.default_backend() != "cpu",
    reason="needs the C++ kernels",
)
ENGINE = (
    SMALL_ENGINE
    | FEW_SIZES
    | {"dtype": "auto", "kv_cache_dtype": "packed", "num_speculative_tokens": 3}
)
QUESTION = [{"role": "user", "content": "What is 17*19?"}]


@pytest.fixture
def all_round(monkeypatch):
    """The demo's matmuls are too small to round otherwise."""
    monkeypatch.setattr(library, "ROUNDS_FROM", 0)


def is_repacked(linear):
    return jax.tree.leaves(linear.stored)[-1].dtype == "bfloat16" and hasattr(linear, "scale")


def test_the_fp8_weights_and_the_head_are_repacked(all_round):
    model = Loader.from_checkpoint("demo", Options()).read()
    layer = model.layers[1]
    assert all(map(is_repacked, [model.head, layer.attn.wo_a, layer.engram.wkv]))
    assert not any(map(is_repacked, [layer.ffn.gate, layer.compressor.wkv]))
    assert describe_activations(model).startswith("int8")


@pytest.mark.parametrize("options", [{"activations": "full"}, {"dtype": "float32"}])
def test_full_repacks_nothing(all_round, options):
    model = Loader.from_checkpoint("demo", Options(**options)).read()
    assert not any(map(is_repacked, [model.head, model.layers[0].attn.wq_b]))
    assert describe_activations(model) == "full"


def test_a_dequantised_module_rounds_nothing(all_round):
    model = Loader.from_module(flashjax.load("demo", dequantize=True), Options()).read()
    assert (describe_activations(model), is_repacked(model.head)) == ("full", False)


def test_a_copy_of_a_modules_weights_that_would_not_fit_is_refused(all_round, monkeypatch):
    module = flashjax.load("demo")
    monkeypatch.setattr("flashjax.runtime.device.free_host_memory", lambda: 10**5)
    with pytest.raises(flashjax.FlashjaxError, match=r'repacked copy.*set activations to "full"'):
        Loader.from_module(module, Options())


def test_the_roofline_counts_the_bytes_that_are_read(all_round):
    loader = Loader.from_checkpoint(TINY, Options())
    stored = active(Loader.from_checkpoint(TINY, Options(activations="full")).model).output_bytes
    planned, linears = active(loader.model).output_bytes, to_repack(loader.model)
    used = [
        each for each in linears if each not in dict(nnx.iter_graph(loader.model.drafter)).values()
    ]
    before = sum(
        each.weight.get_value().size * each.weight.get_value().dtype.itemsize for each in used
    )
    loader.read()
    after = sum(array.nbytes for each in used for array in each.stored)
    assert planned - stored == after - before != 0


def test_a_model_with_no_large_matmul_says_that_it_rounds_nothing(demo):
    assert "activations=full" in repr(demo)


@pytest.mark.slow
def test_rounding_keeps_the_answer_and_leaves_a_module_as_it_was(all_round):
    module, params = flashjax.load("demo"), SamplingParams(temperature=0, max_tokens=80)
    with LLM(module, **ENGINE) as llm:
        assert "activations=int8" in repr(llm)
        reply = llm.chat(QUESTION, params)
        ids = llm.engine.input_processor.chat_template.render(QUESTION).token_ids
        logits = llm.logits(ids)
    assert (reply.text, reply.accepted_tokens > 0) == ("323", True)
    assert not is_repacked(module.head)
    exact = np.asarray(module(ids))
    assert 1e-3 < np.linalg.norm(logits - exact) / np.linalg.norm(exact) < 0.1


@pytest.mark.mesh
def test_each_device_repacks_its_own_shard(all_round):
    whole, split = (
        Loader.from_checkpoint(TINY, Options(tensor_parallel_size=size)).read() for size in (1, 2)
    )
    for part in lambda m: m.head, lambda m: m.layers[0].attn.wo_b, lambda m: m.layers[0].attn.wq_b:
        assert is_repacked(part(split))
        jax.tree.map(np.testing.assert_array_equal, part(split).stored, part(whole).stored)
