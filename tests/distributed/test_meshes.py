"""Meshes of CPU devices: JAX_NUM_CPU_DEVICES=8 pytest -m mesh"""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from conformance import (
    CASES,
    FEATURES,
    FEW_SIZES,
    PICTURES,
    SMALL_ENGINE,
    TEXT_CASES,
    TINY,
    assert_case,
    assert_close,
    assert_reply,
    assert_same_reply,
    expected,
    greedy,
    oracle,
    prompt_of,
    replying,
    whole_case,
)
from fuzz import assert_any_mix
from sampling import assert_equals_the_plain_sampler

import flashjax
from flashjax import LLM, FlashjaxError, SamplingParams
from flashjax.checkpoint.manifest import tensor_specs, weights_of
from flashjax.checkpoint.safetensors_format import Tensor
from flashjax.checkpoint.tensors import open_tensors
from flashjax.engine.loader import Loader
from flashjax.engine.runner import executables
from flashjax.engine.sync_engine import run_requests
from flashjax.model.transformer import Transformer
from flashjax.options import Options
from sharding.mesh import DeviceMesh
from sharding.parallel_config import ParallelConfig

pytestmark = pytest.mark.mesh
LAYOUTS = {
    "tp2": (2, 1, False),
    "tp4": (4, 1, False),
    "dp8-ep": (1, 8, True),
    "tp4-ep": (4, 1, True),
    "dp2-tp2-ep": (2, 2, True),
}
# Steps of 8 rows, and of 1 or 2 at the end of a prompt.
ENGINE = SMALL_ENGINE | FEATURES | FEW_SIZES


def _marks(name):
    """The other three have tensor, data and expert parallelism, alone and together."""
    return [pytest.mark.exhaustive] if name in ("tp2", "tp4-ep") else []


def layout(name):
    keys = "tensor_parallel_size", "data_parallel_size", "enable_expert_parallel"
    return dict(zip(keys, LAYOUTS[name], strict=True))


@pytest.fixture(scope="module", params=[pytest.param(each, marks=_marks(each)) for each in LAYOUTS])
def name(request):
    assert jax.device_count() >= 8, "set JAX_NUM_CPU_DEVICES=8"
    return request.param


@pytest.fixture(scope="module")
def meshed(name):
    with LLM(TINY, **ENGINE, **layout(name)) as llm:
        yield llm


def test_every_logit_of_a_batch(meshed):
    prompts, params = zip(*map(whole_case, TEXT_CASES), strict=True)
    for completion, case in zip(meshed.generate(prompts, params), TEXT_CASES, strict=True):
        assert_case(completion, case)


def test_images_on_several_ranks(meshed):
    case = CASES["images"]
    ids = case["prompt_ids_unexpanded"]
    requests = [
        *meshed.engine.input_processor.process(ids, greedy(1), PICTURES[::-1]),
        *meshed.engine.input_processor.process(ids, replying("images"), PICTURES),
    ]
    assert_reply(run_requests(meshed.engine, requests)[1].completion(), "images")
    logits = meshed.logits(ids + case["greedy_ids"], PICTURES)
    assert_close(logits, expected("exact/images")["logits"])


def test_accepted_drafts_and_prefix_hits(meshed, monkeypatch):
    meshed.engine.reset_prefix_cache()
    replies = {CASES[case]["prompt_len"]: CASES[case]["greedy_ids"] for case in TEXT_CASES}
    monkeypatch.setattr(
        meshed.engine.scheduler.draft_planner, "drafter", oracle(replies, lambda _: 3)
    )
    for cases in ["odd", "long"], ["long", "odd"]:  # Load alone would swap their ranks.
        completions = meshed.generate(list(map(prompt_of, cases)), list(map(replying, cases)))
        for completion, case in zip(completions, cases, strict=True):
            assert_reply(completion, case)
            assert completion.accepted_tokens > 0
    assert [completion.cached_tokens for completion in completions] == [192, 32]


@pytest.mark.exhaustive
def test_a_folder_serves_another_mesh_and_another_rank(name, tmp_path):
    if name != "dp2-tp2-ep":
        pytest.skip("one layout with both axes covers the copies")
    runs = ((layout(name), ["odd", "long"]), (layout(name), ["long", "odd"]), ({}, ["long", "odd"]))
    for index, (options, cases) in enumerate(runs):
        with LLM(TINY, kv_offloading_dir=tmp_path, **ENGINE, **options) as llm:
            completions = llm.generate(list(map(prompt_of, cases)), list(map(replying, cases)))
        for completion, case in zip(completions, cases, strict=True):
            assert_reply(completion, case)
        assert [c.cached_tokens for c in completions] == ([192, 32] if index else [0, 0])


def test_cpu_devices_never_have_32_stages_queued(meshed, monkeypatch):
    """With that many, XLA's thread pool can starve a device and hang a collective."""
    queued, drain, launch = [0], DeviceMesh.drain_if_simulated, executables.run_calls

    def draining(mesh, array):
        drain(mesh, array)
        assert array.is_ready()
        queued.append(0)

    def launching(calls, *arguments):
        queued[-1] += len(calls)
        return launch(calls, *arguments)

    monkeypatch.setattr(DeviceMesh, "drain_if_simulated", draining)
    monkeypatch.setattr(executables, "run_calls", launching)
    meshed.generate([prompt_of("short")], greedy(4))
    assert max(queued) < 32 < sum(queued)


def test_the_drafter(meshed, drafts_seen):
    meshed.engine.reset_prefix_cache()
    # The long one takes the first rank, and is still in its prompt when the other drafts.
    meshed.generate([prompt_of("long"), CASES["short"]["input_ids"][:6]], greedy(1))
    assert_close(drafts_seen[0][2].logits, expected("exact/short")["dspark.logits"][0])


@pytest.mark.parametrize("parallel", [ParallelConfig(1, 8), ParallelConfig(2, 2)], ids=str)
def test_the_sampler_by_shard_equals_the_plain_one(parallel):
    assert_equals_the_plain_sampler(DeviceMesh.of(parallel, jax.devices()), 150)


@pytest.mark.parametrize("runs_ahead", [True, False], ids=["async", "sync"])
@pytest.mark.exhaustive
def test_any_mix_gives_the_plain_logits(engine, name, runs_ahead, monkeypatch):
    if name != "dp2-tp2-ep":
        pytest.skip("one layout with both axes covers the steps")
    with LLM(TINY, **ENGINE, **layout(name), async_scheduling=runs_ahead) as server:
        assert_any_mix(engine(**FEW_SIZES, async_scheduling=False), server, 1, monkeypatch)


def test_sampling_with_penalties_and_a_grammar(meshed, name, engine):
    if name != "dp2-tp2-ep":
        pytest.skip("one layout with both axes covers the sampler")
    params = [
        SamplingParams(seed=1, max_tokens=6, logprobs=-1, n=3, **fields)
        for fields in ({"repetition_penalty": 2, "top_p": 0.8}, {"regex": "[a-z ]+"})
    ]
    prompts = [prompt_of("short")] * 2
    plain = engine(**FEW_SIZES).generate(prompts, params)
    for actual, wanted in zip(meshed.generate(prompts, params), plain, strict=True):
        assert_same_reply(actual, wanted)


def test_every_token_routed_to_the_same_experts(name, engine):
    """The four share one device or two, and the other devices' experts have nothing to do."""
    module = flashjax.load(TINY)
    for block in module.layers:
        block.ffn.gate.bias[12:] += 100
    ids = prompt_of("odd")[:32]
    with LLM(module, **SMALL_ENGINE | FEW_SIZES) as plain:
        wanted = plain.logits(ids)
    with LLM(module, **ENGINE, **layout(name)) as llm, ThreadPoolExecutor(8) as pool:
        for logits in pool.map(llm.logits, [ids] * 8):
            assert_close(logits, wanted)
        if name == "dp2-tp2-ep":
            assert all((layer.experts >= 12).all() for layer in llm.trace(ids).layers)


def test_each_shard_holds_its_own_bytes(name):
    whole, options = flashjax.load(TINY), Options(engram="device", **layout(name))
    split = Loader.from_checkpoint(TINY, options).read()
    for weight, plain in zip(weights_of(split), weights_of(whole), strict=True):
        array, wanted = weight.variable.get_value(), np.asarray(plain.variable.get_value())
        wanted = np.pad(
            wanted, [(0, a - b) for a, b in zip(array.shape, wanted.shape, strict=True)]
        )
        for shard in array.addressable_shards:
            np.testing.assert_array_equal(shard.data, wanted[shard.index])
    experts = split.layers[0].ffn.experts.w2.weight.get_value()
    assert experts.addressable_shards[0].data.size * options.layout.size == experts.size


def test_each_byte_is_read_once(name, monkeypatch):
    counts, read_into = [], Tensor.read_into

    def counting(tensor, buffer, offset=0):
        counts.append(len(buffer))
        read_into(tensor, buffer, offset)

    monkeypatch.setattr(Tensor, "read_into", counting)
    monkeypatch.setattr("flashjax.checkpoint.reading._READ_SIZE", 1000)
    monkeypatch.setattr("flashjax.checkpoint.reading._MOST_IN_FLIGHT", 50_000)
    model = Loader.from_checkpoint(TINY, Options(engram="device", **layout(name))).read()
    assert sum(counts) == sum(
        spec.size for spec in tensor_specs(Transformer(model.config)).values()
    )
    tensors = open_tensors(TINY)
    for weight in weights_of(model):
        wanted = b"".join(tensors[name].mapped().tobytes() for name in weight.names)
        assert np.asarray(weight.variable.get_value()).tobytes()[: len(wanted)] == wanted


@pytest.mark.parametrize("chosen", ["xla", "pallas", "triton"])
@pytest.mark.exhaustive
def test_host_tables_and_warm_up(caplog, checked_accesses, chosen):
    options = ENGINE | layout("dp2-tp2-ep") | {"kernels": chosen, "engram": "host"}
    options["enable_expert_parallel"] = False  # So the experts' width is split over both axes.
    options |= {"max_num_batched_tokens": 2, "max_num_seqs": 2}
    with LLM(TINY, warmup=True, **options) as llm, jax.log_compiles():
        prompt, params = whole_case("short")
        for completion in llm.generate([prompt] * 3, params):
            assert_case(completion, "short")
        params = SamplingParams(max_tokens=3, regex="a+", frequency_penalty=1)
        for _ in range(2):
            reply = llm.chat([{"role": "user", "content": PICTURES[:1]}], params, thinking=False)
        assert reply.cached_tokens
    assert "Compiling" not in caplog.text


def test_wide_results_are_fetched_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr("sharding.mesh._MOST_GATHERED", 0)
    mesh, rows = (
        DeviceMesh.of(ParallelConfig(4, 2), jax.devices()),
        np.arange(4 * 96 * 3).reshape(-1, 3),
    )
    np.testing.assert_array_equal(mesh._from_every_host(mesh.put(rows)), rows)


def test_too_few_devices():
    with pytest.raises(FlashjaxError, match="needs 16 devices"):
        LLM(
            TINY,
            tensor_parallel_size=4,
            data_parallel_size=4,
            enable_expert_parallel=True,
            num_speculative_tokens=0,
        )
