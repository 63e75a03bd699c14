"""Half-model prefill and prefix caching: less work, and the same logits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conformance import (
    as_array,
    assert_case,
    assert_idle,
    assert_same_reply,
    greedy,
    prompt_of,
    random_tokens,
    whole_case,
)
from PIL import Image

from flashjax.cache.replay import PrefixHit, Replay
from flashjax.config import RELEASE
from flashjax.engine.runner.input_batch import BatchBuilder

PARAMS = greedy(10, logprobs=-1, ignore_eos=True)
TOOLS = [{"type": "function", "function": {"name": "run", "parameters": {"type": "object"}}}]
ROOMY = {"max_model_len": 1024, "num_pages": 256}


@pytest.fixture
def decoder_rows(monkeypatch):
    """The positions of prompts that the decoder runs."""
    positions, build = [], BatchBuilder.build

    def record(*arguments):
        batch = build(*arguments)
        positions.extend(p for each in batch.decoder.segments for p in range(each.start, each.end))
        return batch

    monkeypatch.setattr(BatchBuilder, "build", record)
    return positions


def poison_windows(llm):
    runner = llm.engine.runner
    rings = runner.cache.windows, runner.cache.open_groups
    windows, groups = jax.tree.map(lambda ring: jnp.full_like(ring, jnp.nan), rings)
    runner.cache = runner.cache._replace(windows=windows, open_groups=groups)


@pytest.mark.parametrize("length", [60, 61, 62, 63, 200])
@pytest.mark.parametrize("chunk", [7, 32])
@pytest.mark.slow_if(length=[60, 63])
@pytest.mark.slow_if(chunk=7, length=[62, 200])
def test_exact_replay_equals_the_whole_model(llm, engine, decoder_rows, length, chunk):
    server, prompt = (
        engine(decoder_replay="exact", max_num_batched_tokens=chunk),
        random_tokens(0, length),
    )
    poison_windows(server)
    (completion,) = server.generate([prompt], PARAMS)
    assert decoder_rows[0] == max(length - 61, 0)
    assert_same_reply(completion, llm.generate([prompt], PARAMS)[0])


def test_the_releases_decoder_runs_2541_positions():
    assert Replay(RELEASE, "exact").plan(10_000, 10_000, PrefixHit()).decoder_from == 10_000 - 2541


@pytest.mark.slow
def test_bounded_replay_runs_one_window_and_changes_the_logits(llm, featured, decoder_rows):
    server, request = featured(decoder_replay="bounded"), ([prompt_of("long")], PARAMS)
    poison_windows(server)
    (cold,) = server.generate(*request)
    assert decoder_rows[0] == 200 - 16
    (plain,) = llm.generate(*request)
    assert 0.05 < np.abs(as_array(cold.logprobs)[0] - as_array(plain.logprobs)[0]).max() < 3
    poison_windows(server)
    (warm,) = server.generate(*request)
    assert warm.cached_tokens == 192
    assert_same_reply(warm, cold)


@pytest.mark.parametrize("replay", ["exact", "bounded"])
@pytest.mark.slow_if(replay="bounded")
def test_prompt_logprobs_run_every_layer_on_every_token(featured, replay):
    server = featured(decoder_replay=replay)
    for _ in range(2):
        (completion,) = server.generate(*whole_case("long"))
        assert completion.cached_tokens == 0
        assert_case(completion, "long")


@pytest.mark.parametrize("length", [7, 8, 9, 15, 16, 17, 95, 96, 97])
@pytest.mark.slow_if(length=[7, 8, 15, 16, 17, 95, 96, 97])
def test_a_then_b_in_the_same_slot_then_a_again(llm, featured, length):
    server, (a, b) = featured(), (random_tokens(seed, length) for seed in (1, 2))
    for prompt, cached in (a, 0), (b, 0), (a, (length - 1) // 8 * 8):
        (completion,) = server.generate([prompt], PARAMS)
        assert completion.cached_tokens == cached
        assert_same_reply(completion, llm.generate([prompt], PARAMS)[0])
    assert_idle(server)


def test_a_hit_covers_generated_tokens(llm, featured):
    server, prompt = featured(), random_tokens(3, 90)
    (first,) = server.generate([prompt], greedy(40, ignore_eos=True))
    longer = prompt + first.token_ids + [5, 6, 7]
    (second,) = server.generate([longer], PARAMS)
    assert second.cached_tokens == 128
    assert_same_reply(second, llm.generate([longer], PARAMS)[0])


@pytest.mark.parametrize(("shared", "cached"), [(48, 0), (176, 176 - 151)])
@pytest.mark.slow_if(shared=48)
def test_pages_with_no_snapshot_get_their_windows_by_replay_and_leave_one(
    llm, featured, shared, cached
):
    server = featured()
    for seed, wanted in (1, 0), (2, cached), (3, shared):
        prompt = random_tokens(0, shared) + random_tokens(seed, 35)
        poison_windows(server)
        (completion,) = server.generate([prompt], PARAMS)
        assert completion.cached_tokens == wanted
        assert_same_reply(completion, llm.generate([prompt], PARAMS)[0])


def test_a_salt_keeps_prefixes_apart(featured):
    server, prompt = featured(), random_tokens(0, 20)
    salted = (dataclasses.replace(PARAMS, cache_salt=salt) for salt in [None, "a", "", "a", None])
    assert [server.generate([prompt], p)[0].cached_tokens for p in salted] == [0, 0, 0, 16, 16]


@pytest.mark.slow
def test_no_page_is_shared_from_a_different_image_on(llm, featured):
    server = featured()

    def ask(llm, colour):
        content = [" the" * 16, Image.new("RGB", (90, 90), colour), " and" * 30]
        return llm.chat([{"role": "user", "content": content}], PARAMS, thinking=False)

    assert ask(server, "red").cached_tokens == 0
    pool = server.engine.scheduler.ranks[0].kv_cache.pages
    published = len(pool._page_of)
    blue = ask(server, "blue")
    assert_same_reply(blue, ask(llm, "blue"))
    assert len(pool._page_of) == 2 * published - 2  # Two lie before it.
    red = ask(server, "red")
    assert red.cached_tokens == (red.prompt_tokens - 1) // 8 * 8
    assert_same_reply(red, ask(llm, "red"))
    assert np.abs(as_array(red.logprobs)[0] - as_array(blue.logprobs)[0]).max() > 1e-2


@pytest.mark.parametrize(
    "options",
    [{"thinking": False}, {}, pytest.param({"tools": TOOLS}, marks=pytest.mark.exhaustive)],
    ids=["thinking off", "thinking on", "with tools"],
)
@pytest.mark.slow
def test_the_next_turn_of_a_chat_hits(engine, featured, options):
    size = ROOMY if "tools" in options else {}
    server, plain = featured(**size), engine(**size)
    messages = [{"role": "user", "content": "The river runs past the old town. " * 5}]
    first = server.chat(messages, greedy(30, thinking_budget=9), **options)
    messages += [
        {"role": "assistant", "content": first.text, "reasoning_content": first.reasoning},
        {"role": "user", "content": "And then?"},
    ]
    second = server.chat(messages, PARAMS, **options)
    assert second.cached_tokens >= (first.prompt_tokens - 1) // 8 * 8
    assert_same_reply(second, plain.chat(messages, PARAMS, **options))


def test_the_next_turn_resumes_from_the_end_of_the_reply(llm, featured):
    """Random tokens would be rendered as others, so the reply is held to ordinary text."""
    server, reply = featured(), "In the morning the boats go out. " * 3 + "They come back."
    messages = [{"role": "user", "content": "When?"}]
    first = server.chat(messages, greedy(99, choices=[reply]), thinking=False)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Why?"}]
    second = server.chat(messages, PARAMS, thinking=False)
    assert second.cached_tokens == (first.prompt_tokens + len(first.token_ids) - 1) // 8 * 8 > 16
    assert_same_reply(second, llm.chat(messages, PARAMS, thinking=False))


@pytest.mark.slow
def test_a_third_conversation_hits_the_system_prompt(llm, featured):
    server, system = (
        featured(),
        {"role": "system", "content": "The boats go out in the morning. " * 8},
    )
    for question in "Why do they go? " * 4, "How many are there? " * 4, "What is the weather? " * 4:
        messages = [system, {"role": "user", "content": question}]
        completion = server.chat(messages, PARAMS)
        assert_same_reply(completion, llm.chat(messages, PARAMS))
    opening = server.engine.chat_template.render(
        [system, {"role": "user", "content": ""}]
    ).token_ids[:-2]
    assert completion.cached_tokens == len(opening) // 8 * 8
