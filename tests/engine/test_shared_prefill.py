"""Requests that arrive together compute their common prefix once."""

import dataclasses

import pytest
from conformance import assert_idle, assert_same_reply, greedy, poison, random_tokens
from fakes import scheduler_for, step_without_a_model

from flashjax import SamplingParams
from flashjax.config import RELEASE
from flashjax.engine.prefix_hash import extend_page_hashes
from flashjax.engine.request import Request
from flashjax.planning.limits import SchedulerConfig

PARAMS = greedy(4, logprobs=-1, ignore_eos=True)


@pytest.fixture
def computed(monkeypatch):
    """Makes a list that gets the length of each chunk that an engine runs."""

    def watch(llm):
        lengths, execute = [], llm.engine.runner.execute

        def record(plan):
            lengths.extend(chunk.end - chunk.start for chunk in plan.scheduled)
            execute(plan)

        monkeypatch.setattr(llm.engine.runner, "execute", record)
        return lengths

    return watch


@pytest.mark.parametrize(("length", "n"), [(100, 4), (96, 6), (97, 3), (1000, 16)])
@pytest.mark.slow_if(length=[96, 97])
@pytest.mark.exhaustive_if(length=1000)
def test_samples_of_one_prompt(engine, featured, computed, length, n):
    size = {"max_model_len": 1024, "num_pages": 256} if length > 200 else {}
    server, prompt = featured(**size), random_tokens(0, length)
    params = SamplingParams(n=n, seed=1, max_tokens=4, logprobs=-1, ignore_eos=True)
    poison(server)
    lengths, completions = computed(server), server.generate([prompt], params)
    assert sum(lengths) == length + (n - 1) * (1 + (length - 1) % 8)
    for index in 0, n - 1:
        alone = dataclasses.replace(params, n=1, seed=1 + index)
        assert_same_reply(completions[index], engine(**size).generate([prompt], alone)[0])
    assert_idle(server)


@pytest.mark.parametrize("shared", [[96, 96, 96], [96, 40, 72], [17, 96, 5]], ids=str)
@pytest.mark.parametrize("replay", ["exact", "off"])
@pytest.mark.slow_if(replay="off")
def test_prompts_with_a_common_start(llm, featured, computed, shared, replay):
    server, first = featured(decoder_replay=replay), random_tokens(0, 120)
    prompts = [first, *(first[:n] + random_tokens(seed, 12) for seed, n in enumerate(shared, 1))]
    poison(server)
    lengths, completions = computed(server), server.generate(prompts, PARAMS)
    if shared[0] != 17:  # To share those 16, the first's decoder would run more than it saves.
        assert sum(lengths) == sum(map(len, prompts)) - sum(n // 8 * 8 for n in shared)
    for pair in zip(completions, llm.generate(prompts, PARAMS), strict=True):
        assert_same_reply(*pair)


def test_those_that_wait_go_on_if_the_first_is_aborted(llm, featured):
    engine, prompt = featured().engine, random_tokens(0, 150)
    first, *others = engine.add_requests(
        engine.input_processor.process(prompt, dataclasses.replace(PARAMS, n=3))
    )
    engine.step()
    assert engine.stats().total.num_waiting == 2
    engine.abort([first.id])
    while not all(state.finish_reason for state in others):
        engine.step()
    for state in others:
        assert_same_reply(state.completion(), llm.generate([prompt], PARAMS)[0])


def release_scheduler(slots=256, ranks=1, mode="exact"):
    limits = SchedulerConfig(2**20, slots, 4096, 0, 64, 20_000, 2 * slots, ranks=ranks)
    return scheduler_for(limits, RELEASE.sliding_window, mode)


def requests_for(prompt, n):
    requests = [Request(prompt, SamplingParams(n=n), len(prompt) + 2) for _ in range(n)]
    for request in requests:
        request.prompt_page_hashes = extend_page_hashes([], request, len(prompt) // 64, 64)
    return requests


@pytest.mark.parametrize("ranks", [1, 4])
def test_rollouts_of_many_prompts_at_a_gpus_sizes(ranks):
    """A request that shares nothing is not held up by those that wait."""
    scheduler = release_scheduler(ranks=ranks)
    groups = [requests_for([token] * 1000, 16) for token in range(4)]
    for request in [*(each for group in groups for each in group), *requests_for([9] * 50, 1)]:
        scheduler.add(request)
    step_without_a_model(scheduler)
    assert request.num_output_tokens == 1
    while scheduler.requests:
        step_without_a_model(scheduler)
    for group in groups:
        assert [each.num_cached_tokens for each in group] == [0] + [960] * 15


@pytest.mark.parametrize("n", [16, 1], ids=["samples", "copies"])
def test_a_queue_deeper_than_the_slots_keeps_each_prompt_on_one_rank(n):
    scheduler = release_scheduler(slots=32, ranks=4)
    requests = [
        r for token in range(24) for _ in range(16 // n) for r in requests_for([token] * 1000, n)
    ]
    for request in requests:
        scheduler.add(request)
    assert {len(rank.waiting) for rank in scheduler.ranks} == {96}
    while scheduler.requests:
        step_without_a_model(scheduler)
    assert sum(1000 - each.num_cached_tokens for each in requests) == 24 * (1000 + 15 * 40)


def test_a_short_request_does_not_wait_for_a_long_one_that_has_no_budget():
    scheduler, system = release_scheduler(), [1] * 8000
    for prompt in [2] * 400_000, system + [3] * 500_000, system + [4] * 20:
        (request,) = requests_for(prompt, 1)
        scheduler.add(request)
    for _ in range(5):
        step_without_a_model(scheduler)
    assert request.num_output_tokens


def test_bounded_replay_still_runs_a_whole_window():
    scheduler, system = release_scheduler(mode="bounded"), [1] * 1024
    for prompt in system + [2] * 500, system + [3] * 500, system + [4] * 5:
        (request,) = requests_for(prompt, 1)
        scheduler.add(request)
    scheduler.schedule()
    assert (
        scheduler.ranks[0].kv_cache.allocations[request.id].replay_plan.decoder_from == 1029 - 128
    )
