"""Every feature at once, on a small pool, against the plain engine with one request at a time."""

import random

import pytest
from conformance import assert_idle, assert_same_reply, oracle, random_tokens
from PIL import Image

from flashjax import SamplingParams
from flashjax.api import _completion

PICTURES = [Image.effect_mandelbrot((n, 90), (-2, -1, 1, 1), 9) for n in (60, 61, 300)]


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


@pytest.mark.parametrize(("seed", "chunk"), [(0, 32), (1, 7), (2, 13), (3, 32)])
@pytest.mark.slow
def test_any_mix_gives_the_plain_logits(llm, featured, seed, chunk, monkeypatch):
    rng, server = random.Random(seed), featured(max_num_batched_tokens=chunk)
    engine, earlier, replies, served = server._engine, [], {}, []
    preemptions, knowing = (
        engine.scheduler.preemptions,
        oracle(replies, lambda _: rng.randint(0, 7)),
    )

    def drafter(request, count):
        replies[request.prompt_length] = dict(served)[request].token_ids
        return request.drafts if request.params.temperature > 9 else knowing(request, count)

    monkeypatch.setattr(engine.speculation, "drafter", drafter)
    for _ in range(30):
        ids, images, params = random_request(rng, earlier)
        plain, request = (s._requests.process(ids, params, "it", images)[0] for s in (llm, server))
        llm._finish([plain])
        earlier.append((ids + _completion(plain).token_ids, images))
        served.append((request, _completion(plain)))
        engine.add([request])
        for _ in range(rng.randint(0, 12)):
            engine.step()
        if rng.random() < 0.1:
            engine.cancel([rng.choice(served[-3:])[0]])
        if engine.scheduler.running and rng.random() < 0.2:
            engine.scheduler.preempt()
    while not all(request.finish_reason for request, _ in served):
        engine.step()

    finished = [(_completion(r), wanted) for r, wanted in served if r.finish_reason != "abort"]
    for completion, wanted in finished:
        assert_same_reply(completion, wanted)
    assert_idle(server)
    assert len(finished) > 20
    assert engine.scheduler.preemptions > preemptions
    assert any(completion.cached_tokens for completion, _ in finished)
    assert any(completion.accepted_tokens for completion, _ in finished)
