"""The life of an engine and of its requests."""

import functools
import gc
import os
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import psutil
import pytest
from compiling import recording_compiles
from conformance import (
    CASES,
    FEATURES,
    PICTURES,
    SMALL_ENGINE,
    TINY,
    assert_case,
    assert_idle,
    greedy,
    prompt_of,
    random_tokens,
    whole_case,
)
from PIL import Image

from flashjax import LLM, FlashjaxError, SamplingParams
from flashjax.engine.runner import executables, input_batch
from flashjax.engine.runner.padding import bucket_for, buckets, token_buckets
from flashjax.engine.scheduler.data_parallel import DataParallelScheduler
from flashjax.engine.scheduler.decode_slots import DecodeSlots
from flashjax.engine.scheduler.scheduler import Scheduler

SHORT = CASES["short"]


def run_python(code, **environment):
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("JAX_COMP", "XLA_PYTHON"))
    }
    done = subprocess.run(
        [sys.executable, "-c", code], env=inherited | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_a_short_request_during_a_long_prefill_starts_within_three_steps(llm):
    (request,) = llm.engine.input_processor.process(prompt_of("long"), greedy(16))
    (long,) = llm.engine.add_requests([request])
    llm.engine.step()
    stream = llm.stream(prompt_of("short"), greedy(24))
    first = next(stream)
    # A step that has been launched counts as computed.
    assert request.num_computed_tokens < (3 + 1) * SMALL_ENGINE["max_num_batched_tokens"]
    assert first + "".join(stream) == SHORT["greedy_text"]
    assert long.token_ids == CASES["long"]["greedy_ids"]


def test_closing_or_dropping_a_stream_frees_its_pages(llm):
    closed, dropped = (llm.stream(prompt_of("short")) for _ in range(2))
    next(closed), next(dropped)
    assert llm.engine.stats().total.num_used_pages
    closed.close()
    del dropped
    assert_idle(llm)


def test_steps_report_what_they_add_and_an_abort_once(llm):
    engine = llm.engine
    requests = [engine.input_processor.process(prompt_of("short"), greedy(n))[0] for n in (3, 99)]
    engine.step()  # Whatever earlier callers left unreported.
    short, endless = engine.add_requests(requests)
    steps = [step for _ in range(3) for step in engine.step()]
    engine.abort([short.id, endless.id, endless.id])
    steps += engine.step()
    for state, reason in (short, "length"), (endless, "abort"):
        tokens, reasons = [], []
        for step in steps:
            tokens += dict(zip(step.decoded.ids, step.decoded.token_ids, strict=True)).get(
                state.id, []
            )
            for output in (each for each in step.others if each.id == state.id):
                tokens, reasons = [*tokens, *output.token_ids], [*reasons, output.finish_reason]
        assert (tokens, list(filter(None, reasons))) == (SHORT["greedy_ids"][:3], [reason])
        assert (state.token_ids, state.finish_reason) == (SHORT["greedy_ids"][:3], reason)
    assert engine.step() == []
    assert_idle(llm)


@pytest.mark.slow
def test_a_stream_outlives_its_llm():
    stream = LLM(TINY, **SMALL_ENGINE).stream(prompt_of("short"), greedy(24))
    assert "".join(stream) == SHORT["greedy_text"]


def test_threads_share_an_engine(llm):
    cases = ["short", "odd", "long", "odd", "short"]
    with ThreadPoolExecutor(5) as pool:
        results = list(pool.map(lambda case: llm.generate(*whole_case(case)), cases))
    for (completion,), case in zip(results, cases, strict=True):
        assert_case(completion, case)
    assert_idle(llm)


def test_a_request_from_another_thread_joins_the_very_next_step(llm, monkeypatch):
    (short,) = llm.engine.input_processor.process(prompt_of("short"), greedy(1))
    execute, steps = llm.engine.runner.execute, []

    def run_while_another_thread_adds(plan):
        if not steps:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(llm.engine.add_requests, [short]).result(timeout=60)
        steps.append([each.id for each in plan.scheduled])
        execute(plan)

    monkeypatch.setattr(llm.engine.runner, "execute", run_while_another_thread_adds)
    llm.generate([prompt_of("long")], greedy(1))
    assert short.id in steps[1]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (input_batch.BatchBuilder, "build"),  # Before the step.
        (executables, "run_calls"),  # With the old cache used up and the new one not yet kept.
        (Scheduler, "update"),  # With one request updated and another not.
    ],
)
@pytest.mark.slow_if(name=["build", "run_calls"])
def test_ctrl_c_leaves_the_llm_usable_and_other_streams_whole(featured, owner, name, monkeypatch):
    llm = featured()
    bystander = llm.stream(prompt_of("short"), greedy(24))
    text = next(bystander)
    original, calls = getattr(owner, name), []

    def interrupted(*arguments, **named):
        result = original(*arguments, **named)
        calls.append(name)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(owner, name, interrupted)
    gc.collect()
    arrays = len(jax.live_arrays())
    with pytest.raises(KeyboardInterrupt) as kept:  # As a notebook keeps it.
        llm.generate([prompt_of("long")] * 3, greedy(50))
    assert text + "".join(bystander) == SHORT["greedy_text"]
    assert_idle(llm)
    assert llm.generate([prompt_of("long")], greedy(16))[0].text == CASES["long"]["greedy_text"]
    assert kept.tb
    assert len(jax.live_arrays()) <= arrays
    assert_case(llm.generate(*whole_case("odd"))[0], "odd")


def after_each_call(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def wrapped(*arguments):
        result = original(*arguments)
        action(*arguments)
        return result

    monkeypatch.setattr(owner, name, wrapped)


@pytest.mark.parametrize("number", [signal.SIGALRM, signal.SIGTERM])
def test_a_handler_that_raises_waits_for_the_update(featured, number, monkeypatch):
    def time_out(*_):
        monkeypatch.undo()
        raise TimeoutError

    llm = featured()
    bystander = llm.stream(prompt_of("short"), greedy(24))
    text = next(bystander)
    after_each_call(monkeypatch, Scheduler, "update", lambda *_: signal.raise_signal(number))
    replaced = signal.signal(number, time_out)
    try:
        with pytest.raises(TimeoutError):
            llm.generate([prompt_of("long")], greedy(50))
        assert signal.getsignal(number) is time_out
    finally:
        signal.signal(number, replaced)
    assert text + "".join(bystander) == SHORT["greedy_text"]
    assert_idle(llm)


@pytest.mark.parametrize("tokens", [3, 24], ids=["midway", "at the end"])
@pytest.mark.parametrize("owner", [DecodeSlots, DataParallelScheduler])
@pytest.mark.slow_if(tokens=24)
def test_an_error_that_loses_a_steps_tokens_aborts_its_requests(
    featured, owner, tokens, monkeypatch
):
    def fail(*_):
        if engine.scheduler.decoding.length[slot()] - requests[0].prompt_length >= tokens:
            monkeypatch.undo()
            raise MemoryError

    llm = featured()
    engine = llm.engine
    requests = engine.input_processor.process(prompt_of("short"), greedy(24))
    (state,) = engine.add_requests(requests)
    slot = functools.partial(engine.scheduler.ranks[0].slot_index, requests[0])
    after_each_call(monkeypatch, owner, "advance" if owner is DecodeSlots else "update", fail)
    with pytest.raises(MemoryError):
        [engine.step() for _ in range(50)]
    engine.step()
    assert state.finish_reason == "abort"
    assert state.token_ids == SHORT["greedy_ids"][: len(state.token_ids)]
    assert_idle(llm)
    assert llm.generate([prompt_of("short")], greedy(24))[0].text == SHORT["greedy_text"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"fuse_layers": True, "engram": "device"}, {"fuse_layers": True, "engram": "host"}],
    ids=["by stage", "fused", "fused with host tables"],
)
@pytest.mark.exhaustive_if(options=[{"fuse_layers": True, "engram": e} for e in ("device", "host")])
def test_nothing_compiles_after_warm_up(options, monkeypatch):
    """With the shipped buckets. Here, steps of over 32 rows stand in for a GPU's largest."""
    monkeypatch.setattr("flashjax.engine.runner.forward._MOST_FUSED_ROWS", 32)
    options = options | {"adaptive_verification": True, "batch_bucket_ratio": 2}
    options["max_num_batched_tokens"] = 64
    jax.clear_caches()  # Or another test might have compiled what warm-up misses.
    with monkeypatch.context() as patch:
        patch.setattr(
            "flashjax.engine.runner.vision.span_vectors", lambda *_: pytest.fail("it ran")
        )
        llm = LLM(
            TINY,
            warmup=True,
            **SMALL_ENGINE | FEATURES | options,
        )
    with recording_compiles() as compiles:
        settings = [
            {"logprobs": 3},
            {"logprobs": -1, "prompt_logprobs": 2},
            {"presence_penalty": 1, "logit_bias": {3: 1}, "min_tokens": 2},
            {"top_k": 5, "top_p": 0.5, "min_p": 0.1, "seed": 2**63, "n": 3},
            {"temperature": 0, "prompt_logprobs": -1},
        ]
        for count in range(1, 6):
            prompts = [list(range(3, 3 + length * count)) for length in (1, 2, 7, 19, 37)[:count]]
            llm.generate(
                prompts, [SamplingParams(max_tokens=2 + count, **s) for s in settings[:count]]
            )
        llm.logits(list(range(77)))
        for size in (1, 1), (90, 200), (3000, 9), (500, 500):
            content = [Image.new("RGB", size), "What is it?"]
            params = SamplingParams(max_tokens=12, regex="[a-z]{9}", thinking_budget=2)
            llm.chat([{"role": "user", "content": content}], params)
        for _ in range(2):
            (completion,) = llm.generate([random_tokens(0, 150)], greedy(70, ignore_eos=True))
        assert completion.cached_tokens
        assert not compiles
        jax.jit(lambda x: x + 1)(0)
        assert compiles


@pytest.mark.parametrize("ending", ["close", "del"])
@pytest.mark.slow
@pytest.mark.exhaustive_if(ending="close")
def test_making_and_ending_an_llm_ten_times_keeps_memory_flat(ending):
    gc.collect()
    arrays, resident = len(jax.live_arrays()), []
    for _ in range(10):
        llm = LLM(TINY, engram="host", **SMALL_ENGINE | FEATURES)
        llm.generate([[0]], greedy(2))
        table = weakref.ref(llm.engine.runner.forward.engram.tables[1])
        if ending == "close":
            llm.close()
        else:
            del llm
        assert table() is None
        assert len(jax.live_arrays()) == arrays
        resident.append(psutil.Process().memory_info().rss)
    assert resident[-1] - resident[1] < 20e6  # Keeping the weights would add 70 MB.


def test_a_closed_llm_says_so_and_ends_its_streams():
    with LLM(TINY, **SMALL_ENGINE) as llm:
        stream = llm.stream([0], greedy(200, ignore_eos=True))
        next(stream)
    assert len(list(stream)) <= 1
    llm.close()
    with pytest.raises(FlashjaxError, match="closed"):
        llm.generate(["a"])


def test_start_up_names_the_kernels_and_a_late_memory_share_gets_a_notice(caplog):
    jax.devices()
    LLM(TINY, gpu_memory_utilization=0.123, **SMALL_ENGINE | {"kernels": "pallas"})
    assert "kernels=pallas" in caplog.text
    assert "gpu_memory_utilization=0.123 has no effect" in caplog.text


@pytest.mark.slow
def test_the_memory_share_is_set_before_jax_starts_and_compiled_code_is_kept(tmp_path):
    code = f"""
import os, sys, flashjax
assert "jax" not in sys.modules
import jax
from jax._src import xla_bridge
before, start = dict(jax.config.values), xla_bridge._init_backend
flashjax.LLM
assert jax.config.values == before
xla_bridge._init_backend = lambda p: print(os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"]) or start(p)
flashjax.LLM({str(TINY)!r}, gpu_memory_utilization=0.5, num_pages=4)
"""
    done = run_python(
        code, XDG_CACHE_HOME=str(tmp_path), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0"
    )
    assert set(done.stdout.split()) == {"0.5"}
    assert "no effect" not in done.stderr
    assert any((tmp_path / "flashjax/xla").iterdir())


@pytest.mark.parametrize(
    ("most", "ratio", "sizes"),
    [(1, 2, [1]), (7, 2, [1, 2, 4, 8]), (300, 2, [128, 256, 320]), (512, 8, [1, 8, 64, 512])],
)
def test_buckets(most, ratio, sizes):
    assert buckets(most, ratio)[-len(sizes) :] == sizes


@pytest.mark.parametrize("most", [100, 512, 1000, 4096, 20_000])
def test_the_shipped_buckets_pad_little(most):
    sizes = token_buckets(most)
    padding = {rows: bucket_for(rows, sizes) / rows - 1 for rows in range(64, most + 1)}
    assert max(padding.values()) <= 0.35
    assert all(padding.get(rows, 0) <= 0.15 for rows in (64, 256, 64 * 6, 256 * 6, 2541))


@pytest.mark.slow
def test_the_runner_holds_every_weight_in_one_tree(featured, monkeypatch):
    """No executable keeps an array of its own, so a change to the tree reaches the logits."""
    llm, ids = featured(), [5, 759, 6]
    runner, before = llm.engine.runner, llm.logits(ids, PICTURES[:1])
    for part in set(runner.weights._fields) - {"hashing", "large"}:  # Only a mesh reads the last.
        doubled = jax.tree.map(
            lambda a: a * 2 if a.dtype == "bfloat16" else a, getattr(runner.weights, part)
        )
        with monkeypatch.context() as patch:
            patch.setattr(runner, "weights", runner.weights._replace(**{part: doubled}))
            changed = not np.array_equal(llm.logits(ids, PICTURES[:1]), before)
        assert changed == ("draft" not in part)
