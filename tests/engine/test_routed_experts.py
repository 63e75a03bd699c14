"""The experts that the engine chose, and holding the module to them."""

import dataclasses

import numpy as np
import pytest
from conformance import TINY, assert_close, greedy, prompt_of, random_tokens
from training import EXACT, sampled_logprobs

import flashjax
from flashjax import SamplingParams

WITH_EXPERTS = greedy(12, ignore_eos=True, logprobs=0, return_routed_experts=True)


def assert_routes(completion, plain):
    ids = completion.prompt_token_ids + completion.token_ids[:-1]
    wanted = np.stack([layer.experts for layer in plain.trace(ids).layers], 1)
    np.testing.assert_array_equal(completion.routed_experts, wanted)


def test_they_are_the_traces_through_drafts_chunks_and_cached_prefixes(llm, featured):
    server, prompts = featured(), [prompt_of(case) for case in ("short", "odd", "long")]
    assert server.generate(prompts, greedy(1))[0].routed_experts is None
    *asked, other = server.generate([*prompts, prompts[1]], [WITH_EXPERTS] * 3 + [greedy(9)])
    assert other.routed_experts is None
    assert other.cached_tokens
    assert any(each.drafted_tokens for each in asked)
    for completion in asked:
        assert_routes(completion, llm)


@pytest.mark.slow
def test_they_survive_preemption_and_end_with_a_stop(llm, featured):
    server, before = featured(), featured().engine.stats().total.num_preemptions
    params = dataclasses.replace(WITH_EXPERTS, max_tokens=60)
    completions = server.generate([random_tokens(seed, 60) for seed in range(4)], params)
    assert server.engine.stats().total.num_preemptions > before
    stopping = dataclasses.replace(params, stop_token_ids=[completions[0].token_ids[5]])
    for completion in *completions, *server.generate([random_tokens(0, 60)], stopping):
        assert_routes(completion, llm)


@pytest.mark.slow
def test_accepted_drafts_have_theirs(demo):
    question = [{"role": "user", "content": "What is 17*19?"}]
    reply = demo.chat(question, greedy(99, return_routed_experts=True))
    assert reply.accepted_tokens > 5
    assert_routes(reply, demo)


@pytest.mark.slow
def test_replayed_experts_take_the_place_of_the_routers(llm):
    module = flashjax.load(TINY, **EXACT)
    samples = llm.generate([random_tokens(0, 12), random_tokens(1, 20)], WITH_EXPERTS)
    ids = [each.prompt_token_ids + each.token_ids for each in samples]
    routes = [each.routed_experts for each in samples]
    wanted = module.logprobs(ids)
    assert_close(wanted[1, -12:], sampled_logprobs(samples[1]))
    assert_close(module.logprobs(ids, routed_experts=routes), wanted)

    for layer in module.layers:  # It sways the choice, and not the weights.
        layer.ffn.gate.bias[...] = layer.ffn.gate.bias[...][::-1] + np.arange(16)
    assert np.abs(module.logprobs(ids) - wanted).max() > 0.1
    assert_close(module.logprobs(ids, routed_experts=routes), wanted)
    left = np.stack([np.pad(ids[0], (8, 0)), ids[1]]), np.arange(32) >= np.array([[8], [0]])
    stacked = np.stack([np.pad(routes[0], ((8, 0), (0, 0), (0, 0))), routes[1]]).astype(np.uint8)
    for given in routes, stacked:
        assert_close(module.logprobs(*left, given)[0, 8:], wanted[0, :-8])
    assert_close(
        module.logprobs(ids, routed_experts=np.full((2, 31, 10, 4), -1)), module.logprobs(ids)
    )


@pytest.mark.slow
def test_the_trainer_agrees_with_the_default_sampler(platform, demo):
    module = flashjax.load("demo", kv_cache_dtype="packed")
    questions = [f"What is {n}*{20 - n}?" for n in range(4)] + ["Who are you?", "Say 12 4 9 again."]
    params = SamplingParams(seed=0, n=4, max_tokens=40, logprobs=0, return_routed_experts=True)
    samples = demo.chat([[{"role": "user", "content": text}] for text in questions], params)
    ids = [each.prompt_token_ids + each.token_ids for each in samples]
    found = module.logprobs(ids, routed_experts=[each.routed_experts for each in samples])
    gaps = [
        own[each.prompt_tokens - 1 :][: len(each.token_ids)] - sampled_logprobs(each)
        for own, each in zip(np.asarray(found), samples, strict=True)
    ]
    assert np.abs(np.concatenate(gaps)).mean() < 0.01
