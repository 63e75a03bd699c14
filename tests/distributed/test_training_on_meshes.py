"""The module, its gradients and `update_weights` on meshes of CPU devices."""

import functools

import numpy as np
import pytest
from compiling import recording_compiles
from conformance import FEW_SIZES, SMALL_ENGINE, TINY, assert_close, greedy, random_tokens
from training import adapted, adapter_gradients, assert_same_gradients, move, sampled_logprobs

import flashjax
from flashjax import LLM
from flashjax.checkpoint.fingerprint import checkpoint_fingerprint

pytestmark = pytest.mark.mesh

IDS = np.array([random_tokens(seed, 30) for seed in range(3)])  # Two ranks do not divide three.
MASK = np.arange(30) < np.array([[30], [17], [25]])
MIXED = {"tensor_parallel_size": 2, "data_parallel_size": 2, "enable_expert_parallel": True}


def loss(module):
    return module.logprobs(IDS, MASK).mean()


@functools.cache
def dequantised_gradients():
    return adapter_gradients(adapted(TINY, dequantize=True), loss)


@pytest.mark.parametrize(
    "layout",
    [
        MIXED,
        pytest.param({"tensor_parallel_size": 4}, marks=pytest.mark.exhaustive),
        pytest.param({"data_parallel_size": 2, "engram": "disk"}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_gradients_are_those_of_dequantised_weights_on_one_device(layout):
    assert_same_gradients(adapter_gradients(adapted(TINY, **layout), loss), dequantised_gradients())


def test_an_engine_shares_the_modules_mesh_and_takes_its_updates():
    module = adapted(TINY, **MIXED)
    params = greedy(4, logprobs=0, return_routed_experts=True, ignore_eos=True)
    with LLM(module, **SMALL_ENGINE | FEW_SIZES, context_parallel_from=8) as llm:
        assert "-tp 2 -dp 2 --enable-expert-parallel" in repr(llm)
        ours, theirs = llm.engine.runner.weights.head[...], module.head.weight[...]
        pairs = zip(ours.addressable_shards, theirs.addressable_shards, strict=True)
        assert all(
            a.data.unsafe_buffer_pointer() == b.data.unsafe_buffer_pointer() for a, b in pairs
        )
        before = llm.generate(IDS[:, :16], params)
        move(module, 1)
        with recording_compiles() as seen:
            llm.update_weights(module)
            after = llm.generate(IDS[:, :16], params)
        assert not seen
    assert np.abs(sampled_logprobs(before[0]) - sampled_logprobs(after[0])).max() > 0.01
    for layer in module.layers:  # Only the engine's own routes now give its logprobs.
        layer.ffn.gate.bias[...] += np.arange(16, dtype=np.float32)
    ids = [each.prompt_token_ids + each.token_ids for each in after]
    found = module.logprobs(ids, routed_experts=[each.routed_experts for each in after])
    assert_close(found[:, -4:], [*map(sampled_logprobs, after)])


@pytest.mark.exhaustive
def test_a_module_and_an_engine_of_other_layouts(tmp_path):
    module, single = adapted(TINY, **MIXED), adapted(TINY, 1)
    assert_close(module(IDS), adapted(TINY)(IDS))
    options = SMALL_ENGINE | FEW_SIZES | {"max_lora_rank": 8}
    with LLM(TINY, **options) as one, LLM(TINY, **options, tensor_parallel_size=4) as four:
        for llm, given in (one, module), (four, module), (four, single):
            llm.update_weights(given)
            assert_close(llm.logits(IDS[0]), given(IDS)[0])
    flashjax.save_lora(module, tmp_path)
    flashjax.load_lora(single, tmp_path)
    assert_close(single(IDS), module(IDS))


def test_a_module_on_a_mesh_is_saved_as_on_one_device(tmp_path):
    flashjax.save(
        flashjax.load(TINY, data_parallel_size=8, enable_expert_parallel=True), tmp_path / "a"
    )
    flashjax.save(flashjax.load(TINY), tmp_path / "b")
    assert checkpoint_fingerprint(tmp_path / "a") == checkpoint_fingerprint(tmp_path / "b")
