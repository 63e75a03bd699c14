"""Every feature at once, on a small pool, against the plain engine with one request at a time."""

import dataclasses
import random

from conformance import assert_idle, assert_same_reply, oracle, random_tokens
from PIL import Image

from flashjax import SamplingParams
from flashjax.engine.sync_engine import run_requests

# At most other qualities, some top-k of seed 1 has a tie to within rounding, which then decides it.
PICTURES = [Image.effect_mandelbrot((n, 90), (-2, -1, 1, 1), 14) for n in (60, 61, 300)]


def random_request(rng, earlier):
    """A prompt that often begins as an earlier prompt and its reply did."""
    ids, images = [], []
    if earlier and rng.random() < 0.7:
        ids, images = rng.choice(earlier)
        ids = ids[: rng.choice([len(ids), rng.randint(1, len(ids))])][:140]
        images = images[: ids.count(759)]
    if len(images) < 2 and rng.random() < 0.4:
        ids, images = [*ids, 759], [*images, rng.choice(PICTURES)]
    ids = ids + random_tokens(rng.randrange(10**6), rng.randint(1, max(2, 130 - len(ids))))
    settings = rng.choice(
        [
            {"temperature": 0},
            {"top_p": 0.9, "min_tokens": 4},
            {"frequency_penalty": 0.7, "repetition_penalty": 1.2, "stop": ["ee"]},
            {"regex": "[a-z ]{5,40}", "thinking_budget": rng.randint(0, 9)},
            {"temperature": 1e3},  # DSpark's own drafts are then accepted.
            {
                "temperature": 10,
                "top_k": 600,
                "top_p": 0.9,
                "stop_token_ids": list(range(100, 130)),
            },
        ]
    )
    thinks = [749] if "thinking_budget" in settings else []
    params = SamplingParams(
        max_tokens=rng.randint(4, 40),
        seed=rng.randrange(99),
        logprobs=-1,
        logit_bias={759: -1e9},
        **settings,
    )
    return ids + thinks, images, params


def assert_any_mix(llm, server, seed, monkeypatch):
    rng = random.Random(seed)
    engine, earlier, replies, served = server.engine, [], {}, []
    preemptions = engine.stats().total.num_preemptions
    knowing = oracle(replies, lambda _: rng.randint(0, 13))

    def drafter(request, count):
        replies[request.prompt_length] = next(w for s, w in served if s.id == request.id).token_ids
        return None if request.params.temperature > 9 else knowing(request, count)

    monkeypatch.setattr(engine.scheduler.draft_planner, "drafter", drafter)
    for _ in range(30):
        ids, images, params = random_request(rng, earlier)
        plain, requests = (
            each.engine.input_processor.process(ids, params, images) for each in (llm, server)
        )
        requests = [dataclasses.replace(requests[0], priority=len(ids) % 3 * (seed % 2))]
        wanted = run_requests(llm.engine, plain)[0].completion()
        earlier.append((ids + wanted.token_ids, images))
        served.append((*engine.add_requests(requests), wanted))
        for _ in range(rng.randint(0, 12)):
            engine.step()
        if rng.random() < 0.1:
            engine.abort([rng.choice(served[-3:])[0].id])
        if (rank := rng.choice(engine.scheduler.ranks)).running and rng.random() < 0.2:
            rank.preempt()
    while not all(state.finish_reason for state, _ in served):
        engine.step()

    finished = [(s.completion(), wanted) for s, wanted in served if s.finish_reason != "abort"]
    for completion, wanted in finished:
        assert_same_reply(completion, wanted)
    assert_idle(server)
    assert len(finished) > 20
    assert engine.stats().total.num_preemptions > preemptions
    assert any(completion.cached_tokens for completion, _ in finished)
    assert any(completion.accepted_tokens for completion, _ in finished)
