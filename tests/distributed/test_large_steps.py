"""Context parallelism and the all-to-all: JAX_NUM_CPU_DEVICES=8 pytest -m mesh"""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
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
    as_array,
    assert_case,
    assert_close,
    assert_reply,
    expected,
    greedy,
    log_softmax,
    prompt_of,
    random_tokens,
    replying,
    whole_case,
)
from fuzz import assert_any_mix

import flashjax
from flashjax import LLM
from flashjax.engine.loader import Loader
from flashjax.engine.runner.forward import ForwardPass
from flashjax.model.repack import Repacked
from flashjax.options import Options
from flashjax.planning.memory import copy_bytes
from pallas_kernels.cpp import library
from pallas_kernels.cpp.build import library_path
from sharding.collectives import all_reduce
from sharding.context_parallel import all_tokens, own_tokens
from sharding.expert_parallel import capacities, dispatch
from sharding.mesh import BY_RANK, BY_TOKEN, DeviceMesh
from sharding.parallel_config import EVERY, ParallelConfig

pytestmark = pytest.mark.mesh
LAYOUTS = {
    "tp2": (2, 1, False),
    "tp4": (4, 1, False),
    "tp8": (8, 1, False),
    "tp8-ep": (8, 1, True),
    "dp8-ep": (1, 8, True),
    "dp2-tp2": (2, 2, False),
    "dp2-tp2-ep": (2, 2, True),
    "dp2-tp4-ep": (4, 2, True),
}
# Steps of 9 to 29 tokens are split, in a bucket of 32. An odd chunk ends inside a pair.
ENGINE = SMALL_ENGINE | FEATURES | {"max_num_batched_tokens": 29, "context_parallel_from": 9}


def layout(name):
    keys = "tensor_parallel_size", "data_parallel_size", "enable_expert_parallel"
    return dict(zip(keys, LAYOUTS[name], strict=True))


def divisible_by_eight():
    """The tiny model's function, with twice the output groups and the experts padded with zeros."""
    module = flashjax.load(TINY)

    def change(matrix, function):
        for variable in matrix.weight, matrix.scale:
            variable.set_value(function(variable.get_value()))

    def halved(a):
        return a.reshape(4, len(a) // 4, 2, -1).swapaxes(1, 2).reshape(2 * len(a), -1)

    def doubled(a):
        return a.reshape(len(a), 4, -1).repeat(2, 1).reshape(len(a), -1)

    for block in *module.layers, *module.drafter.blocks:
        change(block.attn.wo_a, halved)
        change(block.attn.wo_b, doubled)
        for experts in block.ffn.experts, block.ffn.shared_experts:
            for matrix, axis in (experts.w1, -2), (experts.w3, -2), (experts.w2, -1):
                change(matrix, lambda a, axis=axis: jnp.concatenate([a, 0 * a], axis))
    module.config = dataclasses.replace(module.config, o_groups=8, moe_intermediate_size=256)
    return module


def module_for(name):
    return divisible_by_eight() if name.startswith("tp8") else flashjax.load(TINY)


def _marks(name):
    return [] if name in ("tp8", "dp2-tp2-ep") else [pytest.mark.exhaustive]


@pytest.fixture(scope="module", params=[pytest.param(each, marks=_marks(each)) for each in LAYOUTS])
def name(request):
    assert jax.device_count() >= 8, "set JAX_NUM_CPU_DEVICES=8"
    return request.param


@pytest.fixture(scope="module")
def split(name):
    with LLM(module_for(name), **ENGINE, **layout(name)) as llm:
        yield llm


@pytest.fixture
def steps(monkeypatch):
    """What each forward pass was like, to show that a test has met the cases that it is for."""
    seen, run = [], ForwardPass.run

    def noting(forward, weights, cache, state, batch, images):
        sizes = batch.encoder.size, batch.decoder.size
        layouts = [(forward.programs(size).mesh.parallel, size) for size in sizes]
        large = [each.large_step or each.uses_all_to_all(size) for each, size in layouts]
        skips = batch.decoder_sources is not None
        seen.append(Step(*large, skips, batch.decoder.size > 0, any(batch.decode_rows)))
        return run(forward, weights, cache, state, batch, images)

    monkeypatch.setattr(ForwardPass, "run", noting)
    return seen


@dataclasses.dataclass
class Step:
    large_encoder: bool
    large_decoder: bool
    decoder_skips: bool
    decoder_runs: bool
    decodes: bool


def test_every_logit_of_a_batch(split, steps):
    prompts, params = zip(*map(whole_case, TEXT_CASES), strict=True)
    for completion, case in zip(split.generate(prompts, params), TEXT_CASES, strict=True):
        assert_case(completion, case)
    assert any(step.large_encoder and step.large_decoder and step.decodes for step in steps)


def test_half_model_prefill_beside_decoding_and_then_prefix_hits(split, steps):
    split.engine.reset_prefix_cache()
    for cases in ["short", "long"], ["odd"], TEXT_CASES:
        completions = split.generate(list(map(prompt_of, cases)), list(map(replying, cases)))
        for completion, case in zip(completions, cases, strict=True):
            assert_reply(completion, case)
    assert [completion.cached_tokens for completion in completions][1:] == [32, 192]
    skipping = [step for step in steps if step.large_encoder and step.decoder_skips]
    assert {step.large_decoder for step in skipping if step.decoder_runs} == {False, True}


def test_images(split, steps):
    case = CASES["images"]
    logits = split.logits(case["prompt_ids_unexpanded"] + case["greedy_ids"], PICTURES)
    assert_close(logits, expected("exact/images")["logits"])
    assert steps[0].large_encoder


def test_the_drafter_reads_what_a_split_step_wrote(split, steps, drafts_seen):
    split.engine.reset_prefix_cache()
    prompt = CASES["short"]["input_ids"][:6]
    # The other fills the step, and is still in its prompt when the first drafts.
    split.generate([prompt, prompt_of("long")], [greedy(1), greedy(1, prompt_logprobs=0)])
    assert steps[0].large_decoder
    assert_close(drafts_seen[0][2].logits, expected("exact/short")["dspark.logits"][0])


def test_a_trace_has_the_tokens_in_order(split, name, engine):
    if name != "dp2-tp2-ep":
        pytest.skip("one layout with both axes covers the probes")
    ids = prompt_of("odd")[:27]
    pairs = zip(split.trace(ids).layers, engine(**FEW_SIZES).trace(ids).layers, strict=True)
    for actual, wanted in pairs:
        np.testing.assert_array_equal(actual.experts, wanted.experts)
        assert_close(actual.expert_weights, wanted.expert_weights)


def test_every_token_routed_to_the_same_experts(name):
    """With expert parallelism on four devices, the four are all the last one's."""
    module, ids = module_for(name), random_tokens(0, 128)
    for block in module.layers:
        block.ffn.gate.bias[12:] += 100
    wanted, options = module(ids), ENGINE | layout(name) | {"max_num_batched_tokens": 128}
    assert capacities(128, 4, 4, 16)[0] < 128  # In a smaller step, the least would hold them all.
    with LLM(module, **options) as llm, ThreadPoolExecutor(8) as pool:
        for logits in pool.map(llm.logits, [ids] * 2):
            assert_close(logits, wanted)


def test_a_split_step_reads_its_weights_from_the_runners_tree(split, name, monkeypatch):
    runner, ids = split.engine.runner, prompt_of("odd")[:20]
    before = split.logits(ids)
    doubled = jax.tree.map(lambda a: a * 2 if a.dtype == "bfloat16" else a, runner.weights.large)
    monkeypatch.setattr(runner, "weights", runner.weights._replace(large=doubled))
    assert np.array_equal(split.logits(ids), before) == (LAYOUTS[name][0] == 1)
    split.engine.reset_prefix_cache()


def test_only_attention_is_held_twice_and_the_plan_counts_it(split, name):
    runner = split.engine.runner
    weights, parallel = runner.weights, runner.mesh.parallel
    shared = {id(array) for array in jax.tree.leaves((weights.encoder, weights.decoder))}
    copies = {id(a): a for a in jax.tree.leaves(weights.large) if id(a) not in shared}.values()
    assert len(copies) == 10 * 7 * (
        parallel.tensor > 1
    )  # Three matrices with scales, and the sink.
    held = sum(array.addressable_shards[0].data.nbytes for array in copies)
    assert held == copy_bytes(module_for(name), runner.limits, parallel)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.exhaustive
def test_any_mix_gives_the_plain_logits(engine, seed, monkeypatch):
    """Every step is split, in buckets that are rounded up to 4, 8 and 16."""
    options = ENGINE | layout("dp2-tp4-ep") | {"context_parallel_from": 1}
    with LLM(TINY, **options | {"max_num_batched_tokens": 11}) as server:
        assert_any_mix(engine(**FEW_SIZES, async_scheduling=False), server, seed, monkeypatch)


@pytest.mark.parametrize(("chosen", "fused"), [("xla", True), ("pallas", False), ("triton", False)])
@pytest.mark.exhaustive
def test_other_kernels_with_host_tables_and_warm_up(caplog, checked_accesses, chosen, fused):
    options = ENGINE | layout("dp2-tp2-ep") | {"kernels": chosen, "engram": "host"}
    options |= {"max_num_batched_tokens": 8, "context_parallel_from": 8, "fuse_layers": fused}
    cases = ["short", "long"] if fused else ["short", "odd"]
    with LLM(TINY, warmup=True, language_model_only=True, **options) as llm, jax.log_compiles():
        params = [greedy(3, logprobs=-1)] * 2
        for reply, case in zip(llm.generate([*map(prompt_of, cases)], params), cases, strict=True):
            wanted = expected(f"exact/{case}")["logits"][reply.prompt_tokens - 1 :][:3]
            assert_close(as_array(reply.logprobs), log_softmax(wanted))
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_packed_cache_gets_the_same_rows(fused):
    """Rows are quantised before they are exchanged. The first layer's see no rounded sum."""
    rings = []
    for least in 0, 8:
        options = ENGINE | FEW_SIZES | layout("tp2") | {"context_parallel_from": least}
        options |= {"kv_cache_dtype": "packed", "num_speculative_tokens": 0, "fuse_layers": fused}
        with LLM(TINY, **options) as llm:
            logits = llm.logits(prompt_of("odd")[:24])
            cache = llm.engine.runner.cache
            for array in jax.tree.leaves(cache):
                first, second = (shard.data for shard in array.addressable_shards)
                np.testing.assert_array_equal(first, second)
            rings.append((jax.device_get(cache.windows[0]), logits[0]))
    jax.tree.map(np.testing.assert_array_equal, rings[0][0], rings[1][0])
    assert_close(rings[0][1], rings[1][1])


@pytest.mark.exhaustive
def test_weights_that_were_repacked_by_shard_serve_whole(monkeypatch):
    if not library_path().exists():
        pytest.skip("needs the C++ kernels")
    rounding = dataclasses.replace(library.fastest(full_precision=False), rounds_from=0)
    monkeypatch.setattr(library, "fastest", lambda *_, **__: rounding)
    options = ENGINE | layout("tp2") | {"dtype": "auto", "kv_cache_dtype": "packed"}
    loader = Loader.from_checkpoint(TINY, Options(**options))
    attention, logits = loader.read().layers[0].attn, []
    assert all(isinstance(each.weight, Repacked) for each in (attention.wq_b, attention.wo_b))
    for least in 0, 1:
        with LLM(loader, **options | {"context_parallel_from": least}) as llm:
            logits.append(llm.logits(prompt_of("odd")[:4]))
    assert_close(*logits)


@pytest.mark.parametrize("tokens", [8, 24, 672, 4096])
def test_the_devices_have_like_shares_of_the_causal_work(tokens):
    mesh = DeviceMesh.of(ParallelConfig(tensor=8), jax.devices()).for_large_steps

    def there_and_back(rows):
        own = own_tokens(mesh.parallel, rows)
        return own, all_tokens(mesh.parallel, own)

    rows = np.arange(tokens)
    own, back = jax.jit(lambda a: mesh.map(there_and_back, a, out=(BY_TOKEN, BY_RANK)))(rows)
    np.testing.assert_array_equal(back, rows)
    np.testing.assert_array_equal(np.sort(own), rows)
    keys = np.asarray(own).reshape(8, -1).sum(1)
    assert tokens < 512 or keys.max() < 1.15 * keys.mean()


@pytest.mark.parametrize(
    "parallel", [ParallelConfig(8, 1, True), ParallelConfig(2, 4, True)], ids=str
)
def test_the_all_to_all_drops_no_token_at_any_capacity(parallel):
    mesh, (tokens, top_k, local) = (
        DeviceMesh.of(dataclasses.replace(parallel, all_to_all_from=1), jax.devices()),
        (64, 2, 4),
    )
    rng, rows = np.random.default_rng(0), parallel.data * tokens

    def experts(x, ids, weights):
        """Expert e multiplies by e + 1."""
        factors = jnp.where(ids >= 0, ids + jax.lax.axis_index(EVERY) * local + 1, 0)
        return x * (factors * weights).sum(1, keepdims=True)

    def layer(*arrays):
        return all_reduce(mesh.parallel, dispatch(mesh.parallel, experts, local, *arrays))

    run, sizes = (
        jax.jit(lambda *a: mesh.map(layer, *a)),
        capacities(tokens, top_k, local, 8 * local),
    )
    assert len(sizes) == 4
    assert sizes[-1] == tokens
    for crowd in {0, *sizes, *(size + 1 for size in sizes[:-1])}:
        x, weights = rng.normal(size=(rows, 5)).astype("f4"), rng.random((rows, top_k), "f4")
        ids = rng.random((rows, 7 * local)).argsort(1)[:, :top_k]
        ids[:3] = -1  # Padding.
        ids[rows - crowd :] = 7 * local + np.arange(top_k)  # Just so many for the last device.
        assert_close(run(x, ids, weights), x * ((ids + 1) * weights).sum(1, keepdims=True))
