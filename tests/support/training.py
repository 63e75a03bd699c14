"""Modules with adapters, and their gradients."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import flashjax
from flashjax.model import stages
from flashjax.model.dense_context import DenseContext
from flashjax.model.engram import traced_row_ids

EXACT = {"dtype": "float32", "kv_cache_dtype": "float32"}


def adapted(model, seed=0, rank=4, size=0.02, targets=None, **options):
    """With an adapter that changes the logits, as if it had been trained."""
    module = flashjax.load(model, **EXACT | options)
    flashjax.add_lora(module, rank, 2 * rank, targets)
    move(module, seed, size)
    return module


def move(module, seed, size=0.02):
    rng = np.random.default_rng(seed)
    for _, variable in nnx.to_flat_state(nnx.state(module, nnx.LoRAParam)):
        variable[...] += size * rng.standard_normal(variable.shape, np.float32)


def adapter_gradients(module, loss):
    graph, adapter, frozen = nnx.split(module, nnx.LoRAParam, ...)
    gradient = jax.jit(jax.grad(lambda own, frozen: loss(nnx.merge(graph, own, frozen))))
    return {
        path: np.asarray(own[...]) for path, own in nnx.to_flat_state(gradient(adapter, frozen))
    }


def dense_logprobs(module, ids):
    """One sequence through dense masks, with nothing rematerialised and no derivative of ours."""
    ids, execution = jnp.asarray(ids), module.execution
    context = DenseContext(execution.backend, execution.packed_cache, len(ids))
    rows = traced_row_ids(module.engram_host.hasher, ids).swapaxes(0, 1)
    lookups = dict(zip(module.config.engram_layer_ids, rows, strict=True))
    carry = stages.embed(module.embed.stored, ids, module.config, execution.dtype)
    for kind, modules, layer, _ in module.stages():
        carry = kind.run(modules, carry, context, lookups[layer] if kind.takes_lookup else None)
    logprobs = jax.nn.log_softmax(module.head.in_float32(carry.input, execution.backend))
    return logprobs[jnp.arange(len(ids) - 1), ids[1:]]


def assert_same_gradients(actual, wanted):
    assert actual.keys() == wanted.keys()
    largest = max(np.abs(each).max() for each in wanted.values())
    for path, own in wanted.items():
        assert own.any(), path
        np.testing.assert_allclose(actual[path], own, rtol=0, atol=1e-4 * min(largest, 1))


def sampled_logprobs(completion):
    """Of the reply's own tokens."""
    return np.array(
        [row[t] for row, t in zip(completion.logprobs, completion.token_ids, strict=True)]
    )
