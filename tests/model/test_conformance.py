"""The model against DeepSeek's reference implementation. `data/README.md` gives the tolerances."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conformance import (
    CASES,
    FEW_SIZES,
    TEXT_CASES,
    TINY,
    assert_close,
    expected,
    greedy,
    prompt_of,
)
from flax import nnx

import flashjax
from flashjax.cache.layout import CacheLayout
from flashjax.model import stages
from flashjax.model.paged_context import LayerCache, PagedContext, TokenMetadata


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


def assert_kvq(logits, case):
    wanted = expected(f"kvq/{case}")["logits"]
    if case == "long":
        assert rms(logits - wanted) < 0.5
    else:
        assert_close(logits, wanted, 1e-3)


def together(module):
    """Each case's logits from one compile. Padding comes later, so it cannot change them."""
    ids = [CASES[case]["input_ids"] for case in TEXT_CASES]
    longest = max(map(len, ids))
    return [np.asarray(module(row + [0] * (longest - len(row))))[: len(row)] for row in ids]


@pytest.mark.parametrize("case", TEXT_CASES)
@pytest.mark.slow_if(backend=["pallas", "triton", "xla"])
@pytest.mark.exhaustive_if(backend=["pallas", "triton"])
@pytest.mark.exhaustive_if(backend="xla", case="odd")
def test_exact_logits(engine, kernels, case):
    logits = engine(**FEW_SIZES, kernels=kernels).logits(CASES[case]["input_ids"])
    assert logits.dtype == np.float32
    assert_close(logits, expected(f"exact/{case}")["logits"])


@pytest.mark.parametrize("case", TEXT_CASES)
@pytest.mark.slow_if(backend=["pallas", "triton", "xla"])
@pytest.mark.exhaustive_if(backend="pallas", case=["short", "long"])
@pytest.mark.exhaustive_if(backend="triton")
def test_greedy_text(engine, kernels, case):
    wanted = CASES[case]
    llm = engine(**FEW_SIZES, kernels=kernels)
    (completion,) = llm.generate([wanted["prompt"]], greedy(len(wanted["greedy_ids"])))
    assert completion.prompt_tokens == len(prompt_of(case))
    assert completion.token_ids == wanted["greedy_ids"]
    assert completion.text == wanted["greedy_text"]


@pytest.mark.parametrize("case", TEXT_CASES)
@pytest.mark.slow_if(backend=["pallas", "triton", "xla"])
@pytest.mark.slow_if(case="odd")
@pytest.mark.exhaustive_if(backend=["pallas", "triton", "xla"])
def test_packed_kv_cache(engine, kernels, case):
    llm = engine(**FEW_SIZES, kernels=kernels, kv_cache_dtype="packed")
    assert_kvq(llm.logits(CASES[case]["input_ids"]), case)


@pytest.mark.slow
def test_plain_module_exact(platform):
    for case, logits in zip(
        TEXT_CASES, together(flashjax.load(TINY, dtype="float32")), strict=True
    ):
        assert_close(logits, expected(f"exact/{case}")["logits"])


@pytest.mark.exhaustive
def test_plain_module_rounds_like_the_packed_kv_cache():
    module = flashjax.load(TINY, dtype="float32", kv_cache_dtype="packed")
    for case, logits in zip(TEXT_CASES, together(module), strict=True):
        assert_kvq(logits, case)


@pytest.mark.slow
def test_plain_module_under_jit_and_vmap_with_its_tables_on_disk():
    module, wanted = flashjax.load(TINY, dtype="float32", engram="disk"), expected("exact/short")
    ids = np.stack([wanted["input_ids"]] * 2)
    ids[1, 3] = module.config.vocab_size
    logits = jax.jit(lambda module, ids: jax.vmap(module)(ids))(module, ids)
    assert_close(logits[0], wanted["logits"])
    assert np.isnan(logits[1]).all()


@pytest.mark.exhaustive
def test_float_weights_give_the_same_logits_and_a_true_gradient():
    module, wanted = flashjax.load(TINY, dequantize=True, dtype="float32"), expected("exact/short")
    ids = wanted["input_ids"]
    assert_close(module(ids), wanted["logits"])
    graph, weights = nnx.split(module)

    def loss(weights):
        logprobs = jax.nn.log_softmax(nnx.merge(graph, weights)(ids))
        return -logprobs[np.arange(len(ids) - 1), ids[1:]].mean()

    gradient = jax.grad(loss)(weights)
    assert gradient["layers"][2]["ffn"]["experts"]["w1"]["weight"][...].any()
    assert gradient["layers"][1]["engram"]["embed"]["weight"][...].any()
    length = np.sqrt(sum(np.square(leaf).sum() for leaf in jax.tree.leaves(gradient)))
    step = 1e-4
    moved = [
        loss(jax.tree.map(lambda w, g, by=by: w + g * by / length, weights, gradient))
        for by in (step, -step)
    ]
    assert (moved[0] - moved[1]) / (2 * step) == pytest.approx(length, rel=0.02)


@pytest.mark.slow
@pytest.mark.exhaustive_if(backend=["pallas", "xla"])
def test_bfloat16_sublayer_by_sublayer(backend):
    """Each is fed the reference's own input, through the engine's KV cache format and kernels."""
    trace = expected("native/odd")
    module = flashjax.load(TINY, dtype="bfloat16")
    config, length = module.config, len(trace["input_ids"])
    position, zeros = np.arange(length, dtype=np.int32), np.zeros(length, np.int32)
    tokens = TokenMetadata(
        trace["input_ids"], position, zeros, zeros, zeros, zeros + length, zeros, zeros
    )
    layout = CacheLayout(config, True, block_size=64, num_pages=1, num_slots=1, max_model_len=64)
    cache = jax.tree.map(lambda a: jnp.zeros(a.shape[1:], a.dtype), layout.abstract())

    @jax.jit
    def choose(compressor, indexer, attention, x, carry, tokens, owned):
        context = PagedContext(backend, tokens, owned)
        if compressor:
            indexer.write_groups(compressor(x, context), context)
        return indexer(x, attention.project(x, context)[0], carry, context), context.cache.pages

    @jax.jit
    def run(sublayer, inputs, tokens, owned):
        return sublayer(*inputs, PagedContext(backend, tokens, owned))

    @jax.jit
    def run_moe(modules, carry, tokens):
        return moe.run(modules, carry, PagedContext(backend, tokens, LayerCache()), None).output

    def error(actual, name):
        actual, wanted = np.asarray(actual, np.float32), trace[name].astype(np.float32)
        return np.median(np.linalg.norm(actual - wanted, axis=1) / np.linalg.norm(wanted, axis=1))

    merged = stages.by_executable(module.stages())
    carry, pages = stages.embed(module.embed.stored, tokens.id, config, jnp.bfloat16), None
    for layer, block in enumerate(module.layers):
        x, pages = trace[f"layers.{layer}.attn_in"], cache.pages.get(layer, pages)
        if block.role.selects:
            owned = LayerCache(cache.page_table, pages, open_groups=cache.open_groups.get(layer))
            compressor = getattr(block, "compressor", None)
            carry, pages = choose(compressor, block.indexer, block.attn, x, carry, tokens, owned)
        owned = LayerCache(cache.page_table, pages, cache.windows[layer])
        output = run(block.attn, (x, carry.topk_indices), tokens, owned)
        assert error(output, f"layers.{layer}.attn_out") < 0.10
        moe, modules, *_ = next(s for s in merged if (s.kind.name, s.layer) == ("moe", layer))
        output = run_moe(modules, carry._replace(input=trace[f"layers.{layer}.ffn_in"]), tokens)
        assert error(output, f"layers.{layer}.ffn_out") < 0.07


@pytest.mark.slow
def test_bfloat16_logits(engine, platform):
    llm = engine(dtype="bfloat16", kv_cache_dtype="packed", kernels="auto")
    wanted = expected("native/odd")
    assert rms(llm.logits(wanted["input_ids"][:32]) - wanted["logits"][:32]) < 1.0
