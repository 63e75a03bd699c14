"""Steps that are launched ahead, and what a step costs the host, counted and not timed."""

import dataclasses
import sys
import threading
from collections import Counter
from concurrent.futures import Future

import jax
import numpy as np
import pytest
from conformance import (
    FEW_SIZES,
    assert_idle,
    assert_same_reply,
    greedy,
    prompt_of,
    random_tokens,
)

from flashjax import SamplingParams
from flashjax.engine.runner.engram_prefetch import EngramPrefetcher
from flashjax.engine.runner.executables import Fused
from flashjax.runtime import dispatch

AS_ON_A_GPU = FEW_SIZES | {"fuse_layers": True, "engram": "device"}
# The drafter shares the sampler's noise, so at this temperature some drafts are accepted.
HOT = {"temperature": 6, "seed": 3, "ignore_eos": True}
STOPS = ["e e e e e", " the end "]


def log_calls(monkeypatch, log, owner, name, entry=None):
    plain = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: log.append(entry or name) or plain(*a, **k))


@pytest.mark.parametrize("runs_ahead", [True, False])
@pytest.mark.parametrize("settings", [{}, {"regex": "[a-z]+"}], ids=["plain", "grammar"])
def test_the_next_step_is_launched_before_the_tokens_are_read(
    featured, runs_ahead, settings, monkeypatch
):
    llm, log = featured(async_scheduling=runs_ahead), []
    for name in "execute", "_read_back":
        log_calls(monkeypatch, log, llm.engine.runner, name)
    llm.generate([prompt_of("short")], greedy(9, min_tokens=9, **settings))
    assert log[: 1 + runs_ahead + 4] == ["execute"] * runs_ahead + ["execute", "_read_back"] * 2 + [
        "execute"
    ]


@pytest.mark.parametrize("ending", ["stop token", "stop string", "length"])
@pytest.mark.parametrize("at", [3, 8, 13])
@pytest.mark.slow_if(ending=["stop string", "length"])
@pytest.mark.exhaustive_if(at=[3, 13])
def test_the_step_after_an_end_leaves_no_trace(llm, featured, ending, at):
    """Another request keeps the engine going, so that the wasted step does run."""
    prompt, mate = random_tokens(0, 21), SamplingParams(max_tokens=60, **HOT)
    (whole,) = llm.generate([prompt], SamplingParams(max_tokens=30, **HOT))
    text = llm.engine.input_processor.tokenizer.decode(whole.token_ids[: at + 1])
    settings = {
        "stop token": {"stop_token_ids": [whole.token_ids[at]]},
        "stop string": {"stop": text.rstrip("\ufffd")},
        "length": {"max_tokens": at + 1},
    }[ending]
    params, seen = SamplingParams(**HOT | {"max_tokens": 30, "logprobs": -1} | settings), []
    for runs_ahead in True, False:
        server = featured(async_scheduling=runs_ahead)
        reply, _ = server.generate([prompt, [5]], [params, mate])
        assert_same_reply(reply, llm.generate([prompt], params)[0])
        assert_idle(server)
        assert len(reply.token_ids) <= at + 1
        kv_cache = server.engine.scheduler.ranks[0].kv_cache
        cached = set(kv_cache.pages._page_of), set(kv_cache._snapshots._by_hash)
        follow_up = [prompt + whole.token_ids], greedy(4, logprobs=-1)
        (later,) = server.generate(*follow_up)
        assert_same_reply(later, llm.generate(*follow_up)[0])
        seen.append((reply.drafted_tokens, reply.accepted_tokens, later.cached_tokens, cached))
    assert seen[0] == seen[1]


def test_a_reply_of_known_length_wastes_no_step(llm, monkeypatch):
    log = []
    log_calls(monkeypatch, log, llm.engine.runner, "start")
    llm.generate([prompt_of("short")], greedy(7))
    assert len(log) == 7


@pytest.mark.slow
def test_an_abort_in_a_launched_prefill_leaves_its_cached_pages_right(llm, featured):
    server, request = featured(), ([prompt_of("long")], greedy(4, logprobs=-1))
    (state,) = server.engine.add_requests(
        server.engine.input_processor.process(request[0][0], request[1])
    )
    for _ in range(5):
        server.engine.step()
    server.engine.abort([state.id])
    (completion,) = server.generate(*request)
    assert completion.cached_tokens
    assert_same_reply(completion, llm.generate(*request)[0])


def test_resetting_the_prefix_cache_loses_no_kv_export(featured):
    engine = featured().engine
    (request,) = engine.input_processor.process(random_tokens(0, 50), greedy(1))
    (state,) = engine.add_requests([dataclasses.replace(request, kv_export=(export := Future()))])
    engine.step()
    engine.reset_prefix_cache()
    while not state.finish_reason:
        engine.step()
    assert export.result(60).window.end == 49


@pytest.mark.slow
def test_the_youngest_request_keeps_its_unread_token_when_pages_run_out(llm):
    """Preempted without it, it would fit again at once, and run its prompt over and over."""
    before = llm.engine.stats().total.num_preemptions
    prompts = [random_tokens(0, 153), random_tokens(1, 160)]
    llm.generate(prompts, greedy(30, ignore_eos=True))
    assert llm.engine.stats().total.num_preemptions == before + 1


@pytest.mark.slow
def test_ngram_drafts_are_accepted_while_a_step_is_unread(llm, featured):
    request = [[7, 8, 9] * 4], greedy(60, logprobs=-1, logit_bias={7: 100})
    (completion,) = featured(speculative_method="ngram").generate(*request)
    assert_same_reply(completion, llm.generate(*request)[0])
    assert completion.accepted_tokens > 40


@pytest.mark.slow
def test_a_decode_step_is_four_executables_one_upload_and_one_download(
    featured, tmp_path, monkeypatch
):
    engine = featured(**AS_ON_A_GPU).engine
    requests = engine.input_processor.process([5, 6], SamplingParams(max_tokens=200, n=2, **HOT))
    engine.add_requests(requests)
    for _ in range(4):
        engine.step()
    log = []
    log_calls(monkeypatch, log, dispatch, "batched_device_put", "upload")
    log_calls(monkeypatch, log, type(engine.runner.state), "copy_to_host_async", "download")

    # JAX's profile has an event for each launch, and its guard refuses an upload by other means.
    def allowed_upload(*arguments):
        with jax.transfer_guard_host_to_device("allow"):
            return upload(*arguments)

    upload = dispatch.batched_device_put
    monkeypatch.setattr(dispatch, "batched_device_put", allowed_upload)
    with jax.transfer_guard_host_to_device("disallow_explicit"), jax.profiler.trace(tmp_path):
        for _ in range(10):
            engine.step()
        engine.runner.state.block_until_ready()
    engine.abort(request.id for request in requests)
    (path,) = tmp_path.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    events = Counter(e.name for plane in planes for line in plane.lines for e in line.events)
    assert Counter(log) == {"upload": 10, "download": 10}
    assert events["CommonPjRtLoadedExecutable::ExecutePrepare"] == 40


@pytest.mark.exhaustive
def test_the_layers_before_a_host_table_are_launched_before_its_rows_are_read(
    featured, monkeypatch
):
    llm, log, reader = featured(**AS_ON_A_GPU | {"engram": "host"}), [], EngramPrefetcher.reader

    def logging_reader(*arguments):
        read = reader(*arguments)
        return lambda layer: log.append(layer) or read(layer)

    monkeypatch.setattr(EngramPrefetcher, "reader", logging_reader)
    log_calls(monkeypatch, log, Fused, "__call__", "layers")
    llm.generate([[5]], greedy(2))
    assert log == ["layers", 1, "layers", 4, "layers", "layers", "layers"] * 2


@pytest.mark.exhaustive
def test_large_steps_run_by_stage_beside_fused_ones(llm, featured, monkeypatch):
    monkeypatch.setattr("flashjax.engine.runner.forward._MOST_FUSED_ROWS", 8)
    server = featured(fuse_layers=True, engram="device", num_speculative_tokens=1)
    request = (
        [prompt_of("short"), prompt_of("long")],
        SamplingParams(max_tokens=20, logprobs=-1, **HOT),
    )
    assert server.engine.runner.forward.most_fused_rows == 8
    for pair in zip(server.generate(*request), llm.generate(*request), strict=True):
        assert_same_reply(*pair)


def calls_and_tokens(llm, sequences, **settings):
    """Python's calls and those into C, on every thread."""
    calls = [0]

    def count(_, event, __):
        calls[0] += event in ("call", "c_call")

    prompts = [[3 + index] for index in range(sequences)]
    params = SamplingParams(max_tokens=250, **HOT | settings)
    llm.generate(prompts, params)  # This compiles.
    llm.engine.reset_prefix_cache()
    threading.setprofile_all_threads(count)
    try:
        completions = llm.generate(prompts, params)
    finally:
        threading.setprofile_all_threads(None)
    assert sys.getprofile() is None
    return np.array([calls[0], sum(len(each.token_ids) for each in completions)])


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [0, 5])
@pytest.mark.parametrize("settings", [{}, {"stop": STOPS}, {"logprobs": 0}], ids=str)
@pytest.mark.exhaustive_if(drafts=5)
@pytest.mark.exhaustive_if(settings=[{}, {"stop": STOPS}])
def test_one_more_sequence_adds_few_calls_for_each_token(featured, drafts, settings):
    llm = featured(block_size=64, num_pages=16, num_speculative_tokens=drafts, engram="device")
    settings = settings | {"temperature": 1e6}  # Every sequence then takes as many steps.
    calls, tokens = calls_and_tokens(llm, 4, **settings) - calls_and_tokens(llm, 2, **settings)
    print(calls / tokens)  # `pytest -rP` shows it.
    assert tokens == 500
    assert calls / tokens <= 10
