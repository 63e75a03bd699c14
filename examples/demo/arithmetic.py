"""How far each cheaper arithmetic is from the exact one, on the demo's own conversations.

python -m examples.demo.arithmetic

The demo's matmuls are too small to be rounded by default, so here every one is. The yardstick is
DeepSeek's arithmetic: bfloat16 activations, and FP8 inputs to each FP8 and MXFP4 matmul.
"""

import contextlib
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any, NamedTuple
from unittest import mock

import cyclopts
import jax
import numpy as np
from jaxtyping import Array, Float32

from examples.demo import evaluate, tasks
from examples.demo.ring_sums import ring_sums
from flashjax import LLM, SamplingParams
from pallas_kernels.backend import Backend
from pallas_kernels.cpp import library
from pallas_kernels.formats import FP8_ROWS, QuantizedArray
from pallas_kernels.matmul import reference as dense
from pallas_kernels.moe import reference as experts

_ENGINE: dict[str, Any] = {"batch_bucket_ratio": 16, "max_num_batched_tokens": 256}


class Reply(NamedTuple):
    token_ids: list[int]  # With the prompt's.
    images: Sequence[Any]
    length: int

    def logprobs(self, llm: LLM) -> Float32[np.ndarray, "length vocab"]:
        logits = llm.logits(self.token_ids[:-1], self.images)[-self.length :].astype(np.float64)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def exact() -> LLM:
    return LLM("demo", dtype="float32", kv_cache_dtype="float32", **_ENGINE)


@contextlib.contextmanager
def rounded(instruction_set: str, kv_cache_dtype: Any) -> Iterator[LLM]:
    """Ours, which a float32 KV cache would otherwise turn off."""
    backend = Backend("cpp", "cpu", instruction_set, rounds_from=0)
    with (
        mock.patch.object(library, "fastest", return_value=backend),
        LLM("demo", kv_cache_dtype=kv_cache_dtype, **_ENGINE) as llm,
    ):
        yield llm


@contextlib.contextmanager
def deepseeks(kv_cache_dtype: Any) -> Iterator[LLM]:
    """XLA's kernels in bfloat16, with each quantised matmul's input rounded to FP8."""
    matmul, by_code = dense.matmul, experts._by_code

    def rounding_matmul(x: Array, weight: Any) -> Array:
        return matmul(FP8_ROWS.round(x) if isinstance(weight, QuantizedArray) else x, weight)

    jax.clear_caches()  # Traces with and without the rounding must not stand in for each other.
    with (
        mock.patch.object(dense, "matmul", rounding_matmul),
        mock.patch.object(experts, "_by_code", lambda x: by_code(FP8_ROWS.round(x))),
        _in_bfloat16(kv_cache_dtype) as llm,
    ):
        yield llm
    jax.clear_caches()


@contextlib.contextmanager
def on_gpus(devices: int, kv_cache_dtype: Any) -> Iterator[LLM]:
    """XLA's kernels in bfloat16, with sums that are rounded as that many devices would."""
    with ring_sums(devices), _in_bfloat16(kv_cache_dtype) as llm:
        yield llm


def _in_bfloat16(kv_cache_dtype: Any) -> LLM:
    return LLM("demo", kernels="xla", dtype="bfloat16", kv_cache_dtype=kv_cache_dtype, **_ENGINE)


def sample_replies(llm: LLM, seeds: range) -> list[Reply]:
    """The last reply of each conversation, sampled at temperature 1."""
    template, replies = llm.engine.input_processor.chat_template, []
    for seed in seeds:
        chat, params = tasks.lesson(Random(seed)), SamplingParams(max_tokens=100, seed=seed)
        asked = chat.messages[:-1], chat.thinking, chat.effort, chat.tools
        prompt = template.render(*asked)
        reply = llm.chat(asked[0], params, *asked[1:]).token_ids
        replies.append(Reply([*prompt.token_ids, *reply], prompt.images, len(reply)))
    return replies


def divergences(llm: LLM, replies: list[Reply], wanted: list[np.ndarray]) -> np.ndarray:
    """The teacher-forced KL divergence from `wanted` at each token of the replies, in nats."""
    pairs = zip(wanted, (reply.logprobs(llm) for reply in replies), strict=True)
    return np.concatenate([(np.exp(p) * (p - q)).sum(1) for p, q in pairs])


def main(*instruction_sets: str, count: int = 200, seed: int = 0) -> None:
    """Print each arithmetic's KL divergence from the exact one, and its accuracy in each task.

    Args:
        instruction_sets: Those to try. By default, the fastest.
        count: Conversations for each figure.
        seed: The first conversation's seed.
    """
    seeds = range(seed, seed + count)
    with exact() as llm:
        replies = sample_replies(llm, seeds)
        wanted = [reply.logprobs(llm) for reply in replies]
        graded = evaluate.graded_tasks(llm.engine.input_processor.config)
    engines: dict[str, Any] = {"exact": exact}
    engines["packed, full"] = lambda: LLM("demo", activations="full", **_ENGINE)
    for cache in "packed", "float32":
        for name in instruction_sets or library.instruction_sets()[-1:]:
            engines[f"{cache}, {name}"] = lambda name=name, cache=cache: rounded(name, cache)
        for devices in 1, 8:
            engines[f"{cache}, bfloat16 x {devices}"] = lambda n=devices, cache=cache: on_gpus(
                n, cache
            )
        engines[f"{cache}, DeepSeek's"] = lambda cache=cache: deepseeks(cache)
    print(f"{sum(map(len, wanted))} tokens. KV cache, arithmetic; mean KL, its 99th percentile;")
    print(f"accuracy with thinking on in {', '.join(graded)}")
    for name, engine in engines.items():
        with engine() as llm:
            kl = divergences(llm, replies, wanted)
            right = [evaluate.grade(llm, task, True, seeds)[0] for task in graded.values()]
        shares = "".join(f"{share:>8.1%}" for share in right)
        print(f"{name:<24}{kl.mean():>10.2e}{np.quantile(kl, 0.99):>10.2e}{shares}", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
