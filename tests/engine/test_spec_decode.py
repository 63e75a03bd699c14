import dataclasses
import functools
import random

import jax
import numpy as np
import pytest
from conformance import (
    CASES,
    FEW_SIZES,
    PICTURES,
    TEXT_CASES,
    TINY,
    assert_close,
    assert_idle,
    assert_same_reply,
    expected,
    greedy,
    oracle,
    prompt_of,
    random_tokens,
)
from fakes import scheduler_for, step_without_a_model

import flashjax
from flashjax import SamplingParams
from flashjax.cache.allocator import Allocator
from flashjax.engine.request import Request
from flashjax.engine.scheduler.spec_decode import StepTimes, propose_ngram
from flashjax.engine.step import DraftTokens
from flashjax.engine.sync_engine import run_requests
from flashjax.model.dense_context import DenseContext
from flashjax.planning.limits import SchedulerConfig

SETTINGS = {
    "greedy": {"temperature": 0},
    "top-p": {"seed": 1, "top_p": 0.8},
    "penalties": {
        "seed": 2,
        "temperature": 0.4,
        "frequency_penalty": -0.6,
        "presence_penalty": 1,
        "repetition_penalty": 0.8,
    },
    "grammar": {"seed": 3, "regex": "([a-z]{2,6} ){4}[0-9]{3}", "repetition_penalty": 1.5},
    "min_tokens": {"temperature": 0, "min_tokens": 9, "logit_bias": {1: 50}},
}


def drafts_after(llm, drafts_seen, ids, images=()):
    """DSpark's output when the last of `ids` has just been sampled."""
    params = greedy(1, logit_bias={ids[-1]: 100})
    run_requests(llm.engine, llm.engine.input_processor.process(ids[:-1], params, images))
    return drafts_seen[-1][2]


@pytest.mark.parametrize("case", [*TEXT_CASES, "images"])
@pytest.mark.slow_if(case="long")
def test_drafts_match_the_reference(featured, drafts_seen, case, platform):
    llm, wanted = featured(**FEW_SIZES, kernels="auto"), expected(f"exact/{case}")
    ids = CASES[case]["prompt_ids_unexpanded"] + CASES[case]["greedy_ids"]
    expansion, images = len(wanted["input_ids"]) - len(ids), PICTURES if case == "images" else ()
    for index, position in enumerate(wanted["dspark.positions"]):
        draft = drafts_after(llm, drafts_seen, ids[: position + 2 - expansion], images)
        assert draft.tokens.tolist() == wanted["dspark.tokens"][index, 1:].tolist()
        assert_close(draft.logits, wanted["dspark.logits"][index])
        assert_close(draft.confidence, wanted["dspark.confidence"][index])


@pytest.mark.slow
def test_each_stage_of_the_drafter_matches_the_reference(featured, drafts_seen, monkeypatch):
    llm, wanted, carries = featured(fuse_layers=False), expected("exact/odd"), []
    program = llm.engine.runner.drafter.blocks

    def recording(function):
        def record(*arguments):
            carry, cache = function(*arguments)
            carries.append(jax.tree.map(np.array, carry))  # The next stage uses it up.
            return carry, cache

        return record

    calls = tuple(call._replace(function=recording(call.function)) for call in program.calls)
    monkeypatch.setattr(program, "calls", calls)
    module = flashjax.load(TINY, dtype="float32")
    context = DenseContext(module.execution.backend, False, 5)
    for index, position in enumerate(wanted["dspark.positions"]):
        carries.clear()
        drafts_after(llm, drafts_seen, CASES["odd"]["input_ids"][: position + 2])
        for stage, block in enumerate(module.drafter.blocks):
            attended, mixed, fed, final = carries[4 * stage + 1 : 4 * stage + 5]
            name = f"dspark.mtp.{stage}"
            assert_close(attended.output, wanted[f"{name}.attn_out"][index])
            assert_close(fed.output, wanted[f"{name}.ffn_out"][index])
            assert_close(final.residual, wanted[f"{name}.stream"][index])
            chosen, _ = block.ffn.gate.route(mixed.input, context)
            np.testing.assert_array_equal(np.sort(chosen), wanted[f"{name}.router_indices"][index])


@pytest.fixture(scope="module")
def plain_replies(llm):
    def reply(settings):
        params = SamplingParams(max_tokens=40, logprobs=-1, **SETTINGS[settings])
        return params, llm.generate([prompt_of("odd")], params)[0]

    return functools.cache(reply)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
@pytest.mark.exhaustive_if(count=[1, 2, 3, 4])
@pytest.mark.slow_if(settings=["top-p", "penalties"])
def test_the_reply_equals_plain_decoding_at_any_draft_length(
    plain_replies, featured, settings, count, monkeypatch
):
    (params, plain), prompt = plain_replies(settings), prompt_of("odd")
    server, rng = featured(num_speculative_tokens=count), random.Random(count)
    assert_same_reply(server.generate([prompt], params)[0], plain)  # With DSpark's own drafts.

    drafter = oracle({len(prompt): plain.token_ids}, lambda _: rng.randint(0, count + 2))
    monkeypatch.setattr(server.engine.scheduler.draft_planner, "drafter", drafter)
    (forced,) = server.generate([prompt], params)
    assert_same_reply(forced, plain)
    assert 0 < forced.accepted_tokens <= forced.drafted_tokens


@pytest.mark.parametrize("length", [33, 34])
@pytest.mark.parametrize("accepted", range(6))
@pytest.mark.slow_if(length=34)
@pytest.mark.slow_if(accepted=[1, 3, 4])
def test_the_state_after_any_number_of_accepted_drafts(
    llm, featured, drafts_seen, length, accepted, monkeypatch
):
    """Later logits and later drafts both show it."""
    prompt, params = (
        random_tokens(0, length),
        greedy(1 + 5 * (accepted + 1), logprobs=-1, ignore_eos=True),
    )
    (plain,) = llm.generate([prompt], params)
    server = featured(async_scheduling=False)
    drafter = oracle({length: plain.token_ids}, lambda _: accepted)
    monkeypatch.setattr(server.engine.scheduler.draft_planner, "drafter", drafter)
    (completion,) = server.generate([prompt], params)
    assert_same_reply(completion, plain)
    assert completion.accepted_tokens == 5 * accepted
    last = drafts_seen[-1][2]
    assert_close(
        last.logits, drafts_after(featured(), drafts_seen, prompt + plain.token_ids).logits
    )


@pytest.mark.slow
def test_drafts_after_a_hit_and_after_a_preemption_equal_a_cold_runs(featured, drafts_seen):
    prompt, params = prompt_of("long"), greedy(16)

    def drafts_of(llm, others=()):
        drafts_seen.clear()
        completion = llm.generate(
            [*others, prompt], [*[greedy(30, ignore_eos=True)] * len(others), params]
        )[-1]
        # A preempted request loses its unread step, and drafts there again.
        ours = {known: d.logits for r, known, d in drafts_seen if len(r.prompt_token_ids) == 200}
        return completion, np.array(list(ours.values()))

    _, cold = drafts_of(featured(decoder_replay="off", enable_prefix_caching=False))
    llm = featured()
    drafts_of(llm)
    completion, after_hit = drafts_of(llm)
    assert completion.cached_tokens == 192
    assert_close(after_hit, cold)

    llm, before = featured(), llm.engine.stats().total.num_preemptions
    _, after_preemption = drafts_of(llm, [random_tokens(1, 100)])
    assert llm.engine.stats().total.num_preemptions > before
    assert_close(after_preemption, cold)


@pytest.mark.slow
def test_requests_that_come_and_go_equal_their_solo_runs(llm, featured, monkeypatch):
    """The middle one of three ends, and a fourth takes its slot and prefills beside drafts."""
    prompts = [random_tokens(n, n) for n in (9, 10, 11, 70)]
    params = [
        SamplingParams(max_tokens=n, seed=n, logprobs=-1, ignore_eos=True) for n in (45, 6, 46, 20)
    ]
    plain = llm.generate(prompts, params)
    featured = functools.partial(featured, async_scheduling=False)  # Or the oracle would be late.
    server = featured()
    replies = {reply.prompt_tokens: reply.token_ids for reply in plain}
    for drafter in None, oracle(replies, lambda request: request.num_output_tokens % 6):
        monkeypatch.setattr(server.engine.scheduler.draft_planner, "drafter", drafter)
        solo = [
            featured().generate([prompt], own)[0]
            for prompt, own in zip(prompts, params, strict=True)
        ]
        monkeypatch.setattr(featured().engine.scheduler.ranks[0].kv_cache, "slots", Allocator(3))
        for together, alone, wanted in zip(
            server.generate(prompts, params), solo, plain, strict=True
        ):
            assert_same_reply(together, wanted)
            assert (together.drafted_tokens, together.accepted_tokens) == (
                alone.drafted_tokens,
                alone.accepted_tokens,
            )
    assert all(alone.accepted_tokens for alone in solo)


@pytest.mark.parametrize(
    "settings",
    [{"stop": "! ol"}, {"stop_token_ids": [3]}, {"min_tokens": 3, "logit_bias": {1: 100}}],
    ids=["stop string", "stop token", "end token"],
)
def test_nothing_follows_a_stop_inside_an_accepted_block(llm, featured, settings, monkeypatch):
    prompt, params = prompt_of("short"), greedy(24, logprobs=-1, **settings)
    (plain,) = llm.generate([prompt], params)
    past_the_stop = dataclasses.replace(params, stop=(), stop_token_ids=())
    reply = llm.generate([prompt], past_the_stop)[0].token_ids + [1] * 5
    server = featured()
    monkeypatch.setattr(
        server.engine.scheduler.draft_planner, "drafter", oracle({5: reply}, lambda _: 5)
    )
    (completion,) = server.generate([prompt], params)
    assert_same_reply(completion, plain)
    assert (completion.drafted_tokens, completion.accepted_tokens) == (5, len(plain.token_ids) - 1)
    assert_idle(server)


def test_a_stop_string_inside_an_accepted_block_saves_no_window_past_the_stop(
    featured, monkeypatch
):
    """The stop is found after the scheduler has taken drafts that cross a page boundary."""
    server, prompt = featured(), CASES["short"]["input_ids"][:14]
    reply = server.generate([prompt], greedy(12))[0].token_ids
    stop = server.engine.input_processor.tokenizer.decode(reply[:2])
    server, drafter = featured(), oracle({14: reply}, lambda _: 5)
    monkeypatch.setattr(server.engine.scheduler.draft_planner, "drafter", drafter)
    assert server.generate([prompt], greedy(12, stop=stop))[0].token_ids == reply[:2]
    assert server.generate([prompt + reply], greedy(1))[0].cached_tokens == 8


def test_a_grammar_starts_inside_the_block_that_ends_the_thinking(llm, featured, monkeypatch):
    schema = {
        "properties": {"a": {"type": "boolean"}},
        "type": "object",
        "required": ["a"],
        "additionalProperties": False,
    }
    chat = (
        [{"role": "user", "content": "Hello"}],
        greedy(24, logprobs=-1, thinking_budget=2, json_schema=schema),
    )
    plain, server = llm.chat(*chat), featured()
    for right in 5, 2:  # With 2, the draft after the end of thinking is masked.
        drafter = oracle({plain.prompt_tokens: plain.token_ids}, lambda _, right=right: right)
        monkeypatch.setattr(server.engine.scheduler.draft_planner, "drafter", drafter)
        completion = server.chat(*chat)
        assert_same_reply(completion, plain)
        assert completion.accepted_tokens >= right
    assert plain.token_ids[2] == 750
    assert plain.text in ('{"a": true}', '{"a": false}')


@pytest.mark.parametrize("length", [250, 251, 254])
def test_drafts_stop_at_the_end_of_the_context(llm, featured, length):
    params = SamplingParams(temperature=1e6, seed=0, logprobs=-1, ignore_eos=True)
    request = [random_tokens(0, length)], params
    (completion,) = featured().generate(*request)
    assert_same_reply(completion, llm.generate(*request)[0])
    assert len(completion.token_ids) == 256 - length == completion.accepted_tokens + 1


def test_the_drafter_shares_the_samplers_noise(featured):
    """At so high a temperature only the noise counts, so even a random drafter is right."""
    params = SamplingParams(max_tokens=31, temperature=1e6, seed=0, ignore_eos=True)
    (completion,) = featured().generate([prompt_of("short")], params)
    assert completion.accepted_tokens == completion.drafted_tokens == 25


def test_ngram_drafts_go_through_the_same_verifier(llm, featured):
    request = [[7, 8, 9] * 4], greedy(30, logprobs=-1, logit_bias={7: 30, 8: 30, 9: 30})
    (completion,) = featured(speculative_method="ngram").generate(*request)
    assert_same_reply(completion, llm.generate(*request)[0])
    assert completion.accepted_tokens


def test_the_lookup_finds_the_latest_longest_match():
    rng = random.Random(0)
    for _ in range(500):  # These ids' bytes also match one another out of step.
        tokens = [rng.choice([0, 1, 256, 65_536]) for _ in range(rng.randint(1, 30))]
        ends = (
            end
            for length in (4, 3, 2)
            for end in range(len(tokens) - 1, length - 1, -1)
            if tokens[end - length : end] == tokens[-length:]
        )
        wanted = (tokens[next(ends, len(tokens)) :] * 3)[:3]
        assert list(propose_ngram(Request(tokens, SamplingParams(), 99), 3).tokens) == wanted


@pytest.mark.parametrize(
    ("seconds_a_row", "kept"), [(0.0, 10), (0.1, 6), (10.0, 0)], ids=["free", "cheap", "dear"]
)
def test_adaptive_verification_keeps_the_drafts_that_pay(seconds_a_row, kept):
    scheduler = scheduler_for(SchedulerConfig(99, 2, 16, 0, 8, 99, num_drafts=5))
    for token in range(2):
        scheduler.add(Request([token], SamplingParams(), 99))
    step_without_a_model(scheduler)
    planner = scheduler.draft_planner
    planner.drafter = lambda r, n: DraftTokens([0] * n, [[0.9, 0.3][r.prompt_token_ids[0]]] * n)
    planner.times = StepTimes([1, 2, 4, 8, 16])
    for rows in [1, 2, 4, 8, 16] * 9:
        planner.times.record(rows, 1 + seconds_a_row * rows)
    assert scheduler.schedule().decoding.num_drafts == [kept]


@pytest.mark.slow
def test_the_device_verifies_the_likeliest_drafts(featured, monkeypatch):
    """Three requests have 15 drafts, and the budget has room for 5."""
    server, params = featured(**FEW_SIZES, async_scheduling=False), greedy(9, ignore_eos=True)
    chances = {3: 0.1, 4: 0.95, 5: 0.9}

    def drafter(request, count):
        return DraftTokens([767] * count, [chances[request.prompt_token_ids[0]]] * count)

    monkeypatch.setattr(server.engine.scheduler.draft_planner, "drafter", drafter)
    completions = server.generate([[3], [4], [5]], params)
    assert [each.drafted_tokens for each in completions] == [0, 8 * 4, 8 * 1]


def test_a_size_that_was_dropped_in_a_slow_spell_is_tried_again():
    times = StepTimes([1, 8])
    for rows, seconds in [(8, 30.0)] * 9 + [(1, 1.0)] * 9:
        times.record(rows, seconds)
    assert times.estimates()[1] == 30
    for _ in range(600):
        times.record(1, 1.0)
    assert times.estimates()[1] == 1


@pytest.mark.parametrize(("seconds_a_row", "kept"), [(0.0, 5), (1.0, 2), (99.0, 0)])
def test_a_prior_chooses_the_drafts_before_any_step_is_timed(seconds_a_row, kept):
    scheduler = scheduler_for(SchedulerConfig(99, 2, 16, 0, 8, 99, num_drafts=5))
    scheduler.add(Request([0], SamplingParams(), 99))
    step_without_a_model(scheduler)
    planner = scheduler.draft_planner
    planner.drafter = lambda _, n: DraftTokens([0] * n, [0.8] * n)
    planner.times = StepTimes(range(1, 9), lambda rows: 1.5 + seconds_a_row * rows)
    assert scheduler.schedule().decoding.num_drafts == [kept]


def test_timings_replace_a_prior_and_scale_the_rest_of_it():
    times = StepTimes([1, 2, 4], lambda rows: 1.0 + rows)
    for _ in range(4):
        times.record(1, 20.0)
    assert times.estimates() == pytest.approx([20, 0.85 * 30, 0.85 * 50])


def test_one_slow_step_does_not_rule_a_size_out():
    times = StepTimes([1, 8])
    for rows, seconds in [(1, 1.0)] * 9 + [(8, 30.0)] * 2:
        times.record(rows, seconds)
    assert times.estimates()[1] == 1
    for _ in range(2):
        times.record(8, 2.0)
    assert times.estimates()[1] == 2


@pytest.mark.slow
def test_the_default_engine_speculates_adaptively_and_gives_the_plain_reply(llm, featured):
    request = [prompt_of("short")], greedy(90, logprobs=-1, ignore_eos=True)
    server = featured(num_speculative_tokens=None, adaptive_verification=True)
    (completion,) = server.generate(*request)
    assert_same_reply(completion, llm.generate(*request)[0])
    assert completion.drafted_tokens
    assert server.engine.scheduler.draft_planner.times.steps > 80
