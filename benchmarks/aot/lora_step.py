"""Compile a LoRA step of the full model for absent GPUs, and print its memory as JSON.

    uv run --isolated --no-project --with . --with-requirements benchmarks/aot/full_size.txt \\
        python benchmarks/aot/lora_step.py [--gpu h200 -tp 8 --micro-batch 2]

A step takes 8 sequences of 4,096 tokens, accumulates their gradients, and applies Adam.
"""

import argparse
import dataclasses
import json
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absent_gpus import AbstractFullModel
from flax import nnx

from checkpoints_convert.plan_memory import pool_bytes
from flashjax.checkpoint.weights import spread_abstract_weights
from flashjax.config import RELEASE
from flashjax.inputs.engram import NgramHasher, bucket_primes
from flashjax.model import adapters
from flashjax.model.lora import LoRA
from flashjax.planning.machines import GPUS
from flashjax.planning.training import TrainingMemory
from sharding.mesh import WHOLE
from sharding.parallel_config import ParallelConfig

SEQUENCES, RANK = 8, 16


def with_adapters(model: Any) -> None:
    for linear in adapters.matching(model, adapters.DEFAULT_TARGETS).values():
        a, b, alpha = adapters.zero_adapter(linear, RANK)
        linear.lora = LoRA(a, b, alpha, linear.weight.weight_spec.axes)
    spread_abstract_weights(model)
    # Only the shapes of the hash's constants matter, and the size of its primes.
    primes, zeros = bucket_primes(RELEASE), np.zeros(RELEASE.vocab_size, np.int64)
    multipliers = np.ones((len(primes), RELEASE.engram_max_ngram_size), np.int64)
    hasher = NgramHasher(zeros, 0, multipliers, primes, 0 * primes)
    model.engram_host = dataclasses.replace(model.engram_host, hasher=hasher)


def compile_step(gpu: str, layout: ParallelConfig, micro_batch: int, tokens: int) -> dict[str, Any]:
    start, full = time.perf_counter(), AbstractFullModel(gpu, layout)
    with_adapters(model := full.model)
    parts: Any = nnx.split(model, nnx.LoRAParam, ...)
    (graph, adapter, frozen), optimizer = parts, optax.adam(1e-4)

    def loss(adapter: Any, frozen: Any, ids: Any, mask: Any) -> Any:
        return -nnx.merge(graph, adapter, frozen).logprobs(ids, mask).mean()

    def step(adapter: Any, state: Any, frozen: Any, batches: Any) -> Any:
        def accumulate(total: Any, batch: Any) -> Any:
            return jax.tree.map(jnp.add, total, jax.grad(loss)(adapter, frozen, *batch)), None

        total, _ = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, adapter), batches)
        updates, state = optimizer.update(total, state)
        return optax.apply_updates(adapter, updates), state

    shape = max(SEQUENCES // micro_batch, 1), micro_batch, tokens
    batches = full.mesh.abstract([jax.ShapeDtypeStruct(shape, t) for t in ("int32", bool)], WHOLE)
    adam, rest = jax.eval_shape(optimizer.init, adapter)
    state = adam._replace(count=full.mesh.abstract(adam.count, WHOLE), mu=adapter, nu=adapter), rest
    with full.on_its_gpus():
        jitted = jax.jit(step, donate_argnums=(0, 1), keep_unused=True)
        memory: Any = jitted.lower(adapter, state, frozen, batches).compile().memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    plan = TrainingMemory.of(model, layout, RANK, tables=bool(full.plan.tables))
    return {
        "gpu": gpu,
        "layout": layout.flags,
        "micro_batches": list(shape),
        "xla_bytes": memory.argument_size_in_bytes + memory.temp_size_in_bytes + results,
        "scratch_bytes": memory.temp_size_in_bytes,
        "plan_bytes": plan.total(micro_batch * tokens),
        "pool_bytes": pool_bytes(GPUS[gpu]),
        "seconds": round(time.perf_counter() - start),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", default="h200", choices=GPUS)
    parser.add_argument("-tp", type=int, default=8)
    parser.add_argument("-dp", type=int, default=1)
    parser.add_argument("--enable-expert-parallel", action="store_true")
    parser.add_argument("--micro-batch", type=int, default=2, help="sequences, over all the ranks")
    parser.add_argument("--tokens", type=int, default=4096, help="in a sequence")
    flags = parser.parse_args()
    parallel = ParallelConfig(flags.dp, flags.tp, flags.enable_expert_parallel)
    print(json.dumps(compile_step(flags.gpu, parallel, flags.micro_batch, flags.tokens)))
