"""`logprobs`, and gradients through packed weights."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conformance import CASES, TEXT_CASES, TINY, assert_close, expected, log_softmax, random_tokens
from flax import nnx
from training import EXACT, adapted, adapter_gradients, assert_same_gradients, dense_logprobs

import flashjax
from flashjax import FlashjaxError
from flashjax.model.sequence_pass import SCORED_AT_ONCE
from pallas_kernels.formats import MXFP4
from pallas_kernels.moe import routed_experts
from pallas_kernels.moe.reference import float_experts
from pallas_kernels.moe.types import ExpertWeights

IDS = np.array([random_tokens(seed, 40) for seed in range(2)])  # Past the window and the top-k.
SHORT = 23


@pytest.fixture(scope="module")
def module():
    return flashjax.load("demo", **EXACT)


@pytest.mark.slow
def test_logprobs_of_sequences_of_several_lengths_are_the_references():
    found = flashjax.load(TINY, **EXACT).logprobs([CASES[c]["input_ids"] for c in TEXT_CASES])
    for case, own in zip(TEXT_CASES, found, strict=True):
        ids = CASES[case]["input_ids"]
        wanted = log_softmax(expected(f"exact/{case}")["logits"])[np.arange(len(ids) - 1), ids[1:]]
        assert_close(own, np.pad(wanted, (0, len(own) - len(wanted))))


def test_padding_on_either_side_may_hold_anything(module):
    wanted = module.logprobs(IDS)
    ids, mask = np.full_like(IDS, -100), np.zeros(IDS.shape, int)
    ids[0, :SHORT], ids[1, -SHORT:] = IDS[:, :SHORT]
    mask[0, :SHORT] = mask[1, -SHORT:] = 1
    right, left = module.logprobs(ids, mask)
    padding = IDS.shape[1] - SHORT
    assert_close(right, np.pad(wanted[0, : SHORT - 1], (0, padding)))
    assert_close(left, np.pad(wanted[1, : SHORT - 1], (padding, 0)))


def test_a_temperature_divides_the_logits(module):
    wanted = np.take_along_axis(log_softmax(module(IDS) / 2)[:, :-1], IDS[:, 1:, None], 2)
    assert_close(module.logprobs(IDS, temperature=2), wanted[..., 0])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([],), "non-empty"),
        (([[1, 2], []],), "non-empty"),
        (([1.5, 2.0],), "integer"),
        (([5],), "at least 2"),
        (([5, 10**6],), "1000000"),
        ((IDS[None],), "shape of token_ids"),
        ((IDS, np.ones(3)), "shape of mask"),
        ((IDS, None, [None, None]), "return_routed_experts"),
        ((IDS, None, np.zeros((2, 39, 4, 3), int)), r"\[tokens - 1, 4, 2\]"),
        ((IDS, None, np.zeros((2, 30, 4, 2), int)), "39, for 40 tokens"),
        ((IDS, None, [np.zeros((39, 4, 2), int)]), "one a sequence"),
        ((IDS, None, np.full((2, 39, 4, 2), 8)), "expert 8, but the model has 8"),
        ((IDS, None, None, 0), "temperature"),
        ((IDS, None, None, np.ones((1, 3))), "temperature"),
        (([[[1], [1, 2]]],), "differ in length"),
        (([[5, 6], [5, *[1919] * 4, 6]],), "sequence 1 has an image"),
    ],
)
def test_bad_input_is_refused(module, arguments, cause):
    with pytest.raises(FlashjaxError, match=cause):
        module.logprobs(*arguments)


@pytest.mark.slow
def test_what_cannot_be_refused_under_jit_gives_nan(module):
    ids, routes = np.tile(IDS[0, :12], (4, 1)), [np.full((n, 4, 2), -1) for n in (11, 3, 11, 11)]
    ids[0, 3:6] = ids[2, 3:7] = module.config.image_token_id
    ids[3, 0] = -1
    found = jax.jit(type(module).logprobs)(module, ids, np.ones_like(ids), routes)
    assert np.isfinite(found[0]).all()
    assert np.isnan(found[1:]).all()


@pytest.mark.exhaustive
def test_flaxs_own_optimiser_need_not_copy_the_base_weights():
    def step(module, optimizer):
        loss = nnx.value_and_grad(
            lambda m: -m.logprobs(IDS).mean(), argnums=nnx.DiffState(0, nnx.LoRAParam)
        )
        value, gradient = loss(module)
        optimizer.update(module, gradient)
        return value

    import optax

    module, step = adapted("demo"), nnx.jit(step, graph_updates=False)
    optimizer = nnx.Optimizer(module, optax.adam(1e-3), wrt=nnx.LoRAParam)
    before = module.head.weight.get_value()
    assert step(module, optimizer) > step(module, optimizer)
    assert module.head.weight.get_value() is before


@pytest.mark.slow
def test_a_fresh_adapter_changes_no_logit(platform):
    module = flashjax.load("demo")
    before = module(IDS)
    flashjax.add_lora(module)
    assert len(jax.tree.leaves(nnx.state(module, nnx.LoRAParam))) == 4 * 8 * 2
    np.testing.assert_array_equal(module(IDS), before)


@functools.cache
def plain_gradients(model, cache):
    module = adapted(model, dequantize=True, kv_cache_dtype=cache)
    rows = IDS[0], IDS[1, :SHORT]
    return adapter_gradients(module, lambda m: sum(dense_logprobs(m, r).sum() for r in rows) / 64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "cache"), [("demo", "float32"), ("demo", "packed"), (TINY, "float32")], ids=str
)
@pytest.mark.exhaustive_if(backend=["pallas", "triton", "xla"])
@pytest.mark.exhaustive_if(model=TINY)
@pytest.mark.exhaustive_if(cache="packed")
def test_gradients_through_packed_weights_are_the_plain_ones(kernels, model, cache):
    module = adapted(model, kernels=kernels, kv_cache_dtype=cache)
    mask = np.arange(IDS.shape[1]) < np.array([[IDS.shape[1]], [SHORT]])
    actual = adapter_gradients(module, lambda m: m.logprobs(IDS, mask).sum() / 64)
    assert_same_gradients(actual, plain_gradients(model, cache))


@pytest.mark.parametrize(("tokens", "experts"), [(3, 16), (70, 5)])
@pytest.mark.slow_if(backend=["pallas", "triton", "xla"])
@pytest.mark.exhaustive_if(backend=["pallas", "triton"])
def test_the_experts_derivative_in_both_directions(backend, tokens, experts):
    rng = np.random.default_rng(0)
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    shapes = (experts, 32, 64), (experts, 32, 64), (experts, 64, 32)
    packed = ExpertWeights(*(MXFP4.quantize(normal(shape) / 8) for shape in shapes))
    floats = ExpertWeights(*(MXFP4.dequantize(stack, jnp.float32) for stack in packed))
    ids = rng.integers(-1, experts, (tokens, 3), np.int32)
    ids[:, 0] = 2  # One expert fills more than a tile.
    inputs, towards = ((normal((tokens, 64)), normal((tokens, 3))) for _ in range(2))

    @functools.partial(jax.jit, static_argnums=0)
    def slopes(is_packed):
        def run(x, weights):
            if is_packed:
                return routed_experts(x, ids, weights, packed, 1.0, backend.for_gradients)
            return float_experts(x, (ids, weights), floats, 1.0)

        return jax.jvp(run, inputs, towards), jax.vjp(run, *inputs)[1](towards[0])

    jax.tree.map(assert_close, slopes(True), slopes(False))


def float_shapes(jaxpr):
    for equation in jaxpr.eqns:
        floats = (v.aval for v in equation.outvars if jnp.issubdtype(v.aval.dtype, jnp.floating))
        yield from (each.shape for each in floats)
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from float_shapes(inner)


@pytest.mark.slow
def test_a_long_backward_pass_holds_nothing_whole():
    """Not the logits, a stack of experts, a table, or a score for each pair of tokens."""
    graph, adapter, frozen = nnx.split(module := adapted("demo"), nnx.LoRAParam, ...)
    config, tokens = module.config, 8192

    def loss(adapter, frozen, ids):
        return nnx.merge(graph, adapter, frozen).logprobs(ids).sum()

    traced = jax.jit(jax.grad(loss)).trace(adapter, frozen, jnp.zeros((1, tokens), jnp.int32))
    shapes, vocab = set(float_shapes(traced.jaxpr.jaxpr)), config.vocab_size
    assert max(math.prod(own) for own in shapes if vocab in own) <= SCORED_AT_ONCE * vocab
    assert max(map(math.prod, shapes)) < tokens**2 // 16
    stack = sorted([config.n_routed_experts, config.moe_intermediate_size, config.hidden_size])
    assert not any(sorted(own) == stack or config.engram_num_embeddings[0] in own for own in shapes)
