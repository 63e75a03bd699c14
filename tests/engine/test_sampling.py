import dataclasses
import functools
import random

import jax
import numpy as np
import pytest
from conformance import (
    CASES,
    TINY,
    as_array,
    assert_close,
    expected,
    greedy,
    log_softmax,
    prompt_of,
)
from sampling import assert_equals_the_plain_sampler

from flashjax import SamplingParams
from flashjax.engine.runner.token_choice import SamplingMetadata, sample_tokens
from flashjax.inputs.detokenizer import IncrementalDetokenizer, Vocabulary
from flashjax.inputs.tokenizer import read_tokenizer
from sharding.mesh import ONE_DEVICE
from sharding.parallel_config import ParallelConfig

SHORT, PROMPT = CASES["short"], prompt_of("short")
LOGITS = np.array([2.0, 1.5, 1.0, 0.2, 0.0, -0.5, -1.0, -3.0], np.float32)


SAMPLE = jax.jit(functools.partial(sample_tokens, ParallelConfig()))


def draw(params, rows=4096):
    """Half of the rows differ in their seed, and half in their position."""
    row = np.arange(rows, dtype=np.uint32)
    seeds = np.stack([0 * row, (1 - row % 2) * row << 20], 1)
    settings = np.float32(params.temperature), np.int32(params.top_k or 0)
    settings += np.float32(params.top_p), np.float32(params.min_p)
    metadata = SamplingMetadata(1 + row % 2 * row, seeds, *(np.full(rows, s) for s in settings))
    return np.asarray(SAMPLE(np.tile(LOGITS, (rows, 1)), metadata))


@pytest.mark.parametrize("rows", [5, 300])
@pytest.mark.slow_if(rows=5)
def test_the_sampler_equals_the_plain_one(rows, platform):
    assert_equals_the_plain_sampler(ONE_DEVICE, rows)


@pytest.mark.parametrize(
    ("params", "kept"),
    [
        ({}, 8),
        ({"temperature": 2.5}, 8),
        ({"top_k": 3}, 3),
        ({"top_k": 100}, 8),
        ({"top_p": 0.7}, 3),  # The running sum is 0.42, 0.67, 0.82.
        ({"top_p": 1e-6}, 1),
        ({"min_p": 0.15}, 4),
        ({"top_k": 3, "top_p": 0.7}, 2),  # Among those three it is 0.51, 0.81.
        ({"temperature": 0.5, "min_p": 0.15}, 2),
    ],
)
def test_the_distribution(params, kept, platform):
    tokens = draw(SamplingParams(**params))
    chances = np.exp(log_softmax(LOGITS[:kept] / params.get("temperature", 1)))
    counts = np.bincount(tokens)
    assert len(counts) == kept
    wanted = chances * len(tokens)
    assert ((counts - wanted) ** 2 / wanted).sum() < 24.3  # Chi-square's 99.9% point, 7 degrees.


@pytest.mark.parametrize("temperature", [0, 1e-40, 1e-4])
def test_a_vanishing_temperature_is_greedy(temperature):
    assert not draw(SamplingParams(temperature=temperature)).any()


@pytest.mark.parametrize(
    "settings",
    [
        {"presence_penalty": 2},
        {"frequency_penalty": -1.5},
        {"repetition_penalty": 0.5},
        {"logit_bias": {340: -100, 7: 4.5}},
        {
            "presence_penalty": -2,
            "frequency_penalty": 0.7,
            "repetition_penalty": 1.2,
            "logit_bias": {0: 5},
        },
    ],
)
def test_penalties_and_bias_follow_their_definitions(llm, settings):
    params = greedy(27, ignore_eos=True, logprobs=-1, **settings)
    (completion,) = llm.generate([PROMPT], params)
    reply = completion.token_ids
    assert reply[:24] != SHORT["greedy_ids"]
    raw = llm.logits(PROMPT + reply)[len(PROMPT) - 1 : -1]
    assert_close(as_array(completion.logprobs), log_softmax(raw))
    for step, logits in enumerate(raw.astype(float)):
        for token, bias in settings.get("logit_bias", {}).items():
            logits[token] += bias
        for token in {*PROMPT, *reply[:step]}:
            logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        counts = np.bincount(reply[:step], minlength=len(logits)) if step else 0
        logits -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
        assert reply[step] == logits.argmax()


@pytest.mark.parametrize("count", [0, 3, 25])
def test_logprobs_hold_the_token_and_the_likeliest(llm, count):
    params = SamplingParams(
        max_tokens=1, seed=1, temperature=5, logprobs=count, prompt_logprobs=count
    )
    (completion,) = llm.generate([PROMPT], params)
    assert completion.prompt_logprobs[0] is None
    reported = completion.prompt_logprobs[1:] + completion.logprobs
    wanted = log_softmax(expected("exact/short")["logits"][: len(PROMPT)])
    for entry, token, row in zip(reported, PROMPT[1:] + completion.token_ids, wanted, strict=True):
        assert set(entry) == {token, *np.argsort(-row)[:count]}
        assert_close(list(entry.values()), row[list(entry)])


def test_n_completions_differ_and_repeat(llm):
    params = SamplingParams(n=2, seed=-3, max_tokens=6, ignore_eos=True)
    completions = llm.generate([PROMPT, [0, 5]], params)
    assert [completion.prompt_tokens for completion in completions] == [5, 5, 2, 2]
    assert completions[0].token_ids != completions[1].token_ids
    assert llm.generate([PROMPT, [0, 5]], params) == completions
    unseeded = llm.generate(
        [PROMPT] * 2, dataclasses.replace(params, seed=None, n=1, temperature=5)
    )
    assert unseeded[0].token_ids != unseeded[1].token_ids


def test_the_end_token(llm):
    ends = {"logit_bias": {1: 100}}
    stopped, delayed, ignored = llm.generate(
        [PROMPT] * 3,
        [greedy(5, **ends), greedy(5, min_tokens=3, **ends), greedy(5, ignore_eos=True, **ends)],
    )
    assert (stopped.token_ids, stopped.text, stopped.finish_reason) == ([1], "", "stop")
    assert (delayed.token_ids, delayed.finish_reason) == ([*SHORT["greedy_ids"][:3], 1], "stop")
    assert (ignored.token_ids, ignored.text, ignored.finish_reason) == ([1] * 5, "", "length")


@pytest.mark.parametrize(
    ("settings", "text", "tokens"),
    [
        ({"stop_token_ids": [3]}, "al.me", 4),
        ({"stop": "d wr"}, "al.me! ol", 6),
        ({"stop": ["never", "! old write", "e! o"]}, "al.m", 5),
        ({"stop": ["al"]}, "", 1),
        ({"stop": ["al"], "min_tokens": 1}, SHORT["greedy_text"].removesuffix("al fis"), 23),
    ],
)
def test_stops(llm, settings, text, tokens):
    (completion,) = llm.generate([PROMPT], greedy(24, **settings))
    assert (completion.text, completion.finish_reason) == (text, "stop")
    assert completion.token_ids == SHORT["greedy_ids"][:tokens]
    assert "".join(llm.stream(PROMPT, greedy(24, **settings))) == text


def test_a_reply_ends_with_the_context(llm):
    (completion,) = llm.generate([[5] * 253], greedy(None, ignore_eos=True))
    assert (len(completion.token_ids), completion.finish_reason) == (3, "length")


def test_streamed_text_is_the_whole_text_and_is_never_taken_back():
    """Random tokens split characters anywhere, and the stop strings overlap."""
    rng, tokenizer = random.Random(0), read_tokenizer(TINY / "tokenizer.json")
    vocabulary = Vocabulary(tokenizer)
    for _ in range(1000):
        pool = rng.sample(range(768), rng.choice([2, 768]))
        ids, (skips, keeps) = (
            rng.choices(pool, k=rng.randint(1, 30)),
            rng.choices([True, False], k=2),
        )
        whole = tokenizer.decode(ids, skips)
        starts = rng.choices(range(len(whole) + 1), k=rng.randint(0, 3))
        stops = [whole[at : at + rng.randint(1, 9)] + rng.choice(["", "\0\0"]) for at in starts]
        params = SamplingParams(
            stop=list(filter(None, stops)),
            skip_special_tokens=skips,
            include_stop_str_in_output=keeps,
        )
        stream, streamed = IncrementalDetokenizer(vocabulary, params), ""
        for token in ids:
            if stream.push(token, may_stop=True):
                break
            streamed += stream.take_text()
        stream.end(may_stop=True)
        found = [(whole.index(s) + len(s), whole.index(s)) for s in params.stop if s in whole]
        end, start = min(found, default=(len(whole), len(whole)))
        assert streamed + stream.take_text() == stream.text == whole[: end if keeps else start]
