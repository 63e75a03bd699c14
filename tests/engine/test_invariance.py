"""A request's answer does not depend on how it was served."""

import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conformance import (
    CASES,
    FEATURES,
    FEW_SIZES,
    SMALL_ENGINE,
    TEXT_CASES,
    TINY,
    as_array,
    assert_case,
    assert_close,
    assert_idle,
    assert_same_reply,
    expected,
    greedy,
    prompt_of,
    whole_case,
)

import flashjax
from flashjax import SamplingParams
from flashjax.engine.runner.engram_prefetch import EngramPrefetcher
from flashjax.model.paged_context import TokenMetadata


@pytest.fixture(params=[True, pytest.param(False, marks=pytest.mark.slow)], ids=["async", "sync"])
def engine(engine, request):
    """Each test that takes it runs with `async_scheduling` on and off."""
    return engine if request.param else functools.partial(engine, async_scheduling=False)


@pytest.fixture
def llm(engine):
    return engine()


@pytest.mark.parametrize("chunk", [1, 2, 3, 7, 15, 16, 17, 31])
@pytest.mark.slow_if(chunk=[1, 2, 3, 7, 15, 16])
@pytest.mark.exhaustive_if(chunk=2)
@pytest.mark.exhaustive_if(engine=False, chunk=[1, 3, 15, 16])
def test_any_chunk_size(engine, chunk):
    logits = engine(max_num_batched_tokens=chunk).logits(CASES["long"]["input_ids"])
    assert_close(logits, expected("exact/long")["logits"])


@pytest.mark.parametrize(
    ("case", "length"), [("short", 5), ("short", 6), ("odd", 33), ("long", 201)]
)
def test_decoding_from_odd_and_even_lengths_equals_one_prefill(llm, case, length):
    assert_case(llm.generate(*whole_case(case, length))[0], case)


@pytest.mark.slow
@pytest.mark.exhaustive_if(engine=False)
def test_decoding_past_the_window_the_top_k_and_the_pool(llm):
    """From one token on, so that each of them fills up while decoding."""
    (completion,) = llm.generate(
        [[0]], SamplingParams(max_tokens=80, seed=0, logprobs=-1, ignore_eos=True)
    )
    ids = [0, *completion.token_ids]
    plain = flashjax.load(TINY, dtype="float32")(ids + [0] * (216 - len(ids)))
    assert_close(as_array(completion.logprobs), jax.nn.log_softmax(plain)[:80])


@pytest.mark.parametrize(
    "options", [{}, {"max_num_batched_tokens": 7}, {"long_prefill_token_threshold": 5}]
)
@pytest.mark.slow_if(options=[{"max_num_batched_tokens": 7}, {"long_prefill_token_threshold": 5}])
def test_any_batch(engine, options):
    """More requests than slots, so that slots and pages pass from one to another."""
    cases = ["odd", "long", "short", "short", "odd", "long", "short"]
    llm = engine(**options)
    completions = llm.generate(*zip(*map(whole_case, cases), strict=True))
    for completion, case in zip(completions, cases, strict=True):
        assert_case(completion, case)
    assert_idle(llm)


@pytest.mark.parametrize("threshold", [0, 3], ids=["while decoding", "in the prompt"])
@pytest.mark.slow_if(threshold=3)
def test_preemption(engine, threshold):
    """An older request grows until it needs the pages of `long`."""
    llm = engine(long_prefill_token_threshold=threshold)
    before, (prompt, params) = llm.engine.stats().total.num_preemptions, whole_case("long")
    _, completion = llm.generate([prompt[:100], prompt], [greedy(30, ignore_eos=True), params])
    assert llm.engine.stats().total.num_preemptions > before
    assert_case(completion, "long")
    assert_idle(llm)


@pytest.mark.slow
def test_a_seeded_sample_ignores_batch_mates_chunks_and_preemption(engine, llm):
    params = SamplingParams(
        max_tokens=60,
        seed=7,
        top_p=0.9,
        top_k=50,
        frequency_penalty=1,
        repetition_penalty=1.3,
        logit_bias={5: 3},
        ignore_eos=True,
    )
    (alone,) = llm.generate([prompt_of("odd")], params)
    assert alone.token_ids[:8] != CASES["odd"]["greedy_ids"]

    mates = [greedy(50, presence_penalty=2), SamplingParams(max_tokens=70, ignore_eos=True)]
    for server in llm, engine(max_num_batched_tokens=7):
        before = server.engine.stats().total.num_preemptions
        prompts = [prompt_of("long"), prompt_of("short"), prompt_of("odd")]
        assert server.generate(prompts, [*mates, params])[2] == alone
        assert server.engine.stats().total.num_preemptions > before


@pytest.mark.parametrize("place", ["host", "disk"])
@pytest.mark.slow_if(place="host")
def test_engram_tables_off_the_device(engine, place, monkeypatch):
    """After a prompt's first chunk, its rows are read by another thread."""
    llm, hashed, hash_rows = engine(engram=place), [], EngramPrefetcher._hash

    def record(lookups, request, start, end):
        if threading.current_thread() is threading.main_thread() and start < request.prompt_length:
            hashed.append(start)
        return hash_rows(lookups, request, start, end)

    monkeypatch.setattr(EngramPrefetcher, "_hash", record)
    assert len(llm.engine.runner.forward.engram.tables) == 2
    assert_case(llm.generate(*whole_case("long"))[0], "long")
    assert hashed == [0]


@pytest.mark.slow
@pytest.mark.parametrize("chosen", [SMALL_ENGINE["kernels"], "pallas"])
@pytest.mark.exhaustive_if(chosen="pallas")
@pytest.mark.parametrize("engram", ["device", "host"])
@pytest.mark.exhaustive_if(engram="host")
@pytest.mark.exhaustive_if(engine=False)
def test_the_fused_executables_that_a_gpu_runs(llm, engine, chosen, engram):
    fused = engine(**FEATURES | FEW_SIZES, kernels=chosen, fuse_layers=True, engram=engram)
    prompts = [prompt_of("short"), prompt_of("long")]
    params = SamplingParams(max_tokens=40, temperature=4, seed=0, logprobs=-1, ignore_eos=True)
    for actual, wanted in zip(*(e.generate(prompts, params) for e in (fused, llm)), strict=True):
        assert_same_reply(actual, wanted)
        assert 0 < actual.accepted_tokens < actual.drafted_tokens


@pytest.mark.parametrize("cache", ["float32", "packed"])
@pytest.mark.slow_if(cache="packed")
@pytest.mark.exhaustive_if(backend=["pallas", "triton", "xla"])
@pytest.mark.exhaustive_if(engine=False, cache="packed")
def test_nan_in_every_unused_page_ring_row_and_padding_row(engine, kernels, cache, monkeypatch):
    llm = engine(**FEW_SIZES, kernels=kernels, kv_cache_dtype=cache, fuse_layers=False)
    clean = [llm.logits(CASES[case]["input_ids"]) for case in TEXT_CASES]
    runner = llm.engine.runner
    embed = runner.forward.programs(8).embed

    def embed_with_nan_padding(*arguments):
        table, carry, prepared = embed(*arguments)
        padding = TokenMetadata(*prepared.encoder.tokens[0]).position[:, None, None] < 0
        return table, carry._replace(residual=jnp.where(padding, jnp.nan, carry.residual)), prepared

    def poisoned(array):
        """All ones is NaN as a float32, an E4M3 and an E8M0."""
        ones = np.full(array.nbytes, 255, np.uint8)
        return jnp.array(ones.view(array.dtype).reshape(array.shape))

    monkeypatch.setattr(runner.forward.programs(8), "embed", embed_with_nan_padding)
    for case, wanted in zip(TEXT_CASES, clean, strict=True):
        table = runner.cache.page_table
        runner.cache = jax.tree.map(poisoned, runner.cache)._replace(page_table=table)
        assert_close(llm.logits(CASES[case]["input_ids"]), wanted, tolerance=0)


@pytest.mark.parametrize("cache", ["float32", "packed"])
def test_an_all_zero_row(engine, cache, monkeypatch):
    """With an epsilon of 1e-20, each norm and each quantiser's scale is at its floor."""
    llm = engine(**FEW_SIZES, kv_cache_dtype=cache)
    ids = prompt_of("odd")[:29]
    clean, weights = llm.logits(ids), llm.engine.runner.weights
    zeroed = weights.embedding.replace(weights.embedding[...].at[767].set(0))
    monkeypatch.setattr(llm.engine.runner, "weights", weights._replace(embedding=zeroed))
    assert np.isfinite(llm.logits([767] * 29)).all()
    assert_close(llm.logits([*ids[:20], 767, *ids[21:]])[:20], clean[:20], tolerance=0)
