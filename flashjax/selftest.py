"""Checks for someone who has the hardware and the weights."""

import functools
import platform
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from flashjax.api import LLM
from flashjax.config import ModelConfig
from flashjax.errors import first_line
from flashjax.model.transformer import Numerics
from flashjax.sampling_params import SamplingParams
from pallas_kernels import dense, experts
from pallas_kernels.dense import reference as plain_dense
from pallas_kernels.experts import reference as plain_experts
from pallas_kernels.experts.common import ExpertWeights
from pallas_kernels.formats import MXFP4, quantize_tiles
from pallas_kernels.indexer import gpu as fast_indexer
from pallas_kernels.indexer import reference as plain_indexer
from pallas_kernels.indexer.common import PagedKeys, Queries

type Check = Callable[[], tuple[bool, str]]

# Of the largest error, as a share of the largest value.
_TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}
_EXPERTS, _PAGES, _PAGE_ROWS = 8, 64, 64


def environment() -> list[str]:
    names = sorted(
        {d.name for d in metadata.distributions() if d.name.startswith(("jax", "flashjax", "flax"))}
    )
    devices = jax.devices()
    driver = " ".join(devices[0].client.platform_version.split())
    return [
        ", ".join(f"{name} {metadata.version(name)}" for name in names),
        f"Python {platform.python_version()} on {platform.platform()}",
        f"{len(devices)} x {devices[0].device_kind}; {driver}",
    ]


def run(name: str, check: Check) -> tuple[bool, str]:
    """A check that crashes is a line of the report too."""
    start = time.perf_counter()
    try:
        passed, detail = check()
    except Exception as error:
        passed, detail = False, f"{type(error).__name__}: {first_line(error)[:300]}"
    seconds = time.perf_counter() - start
    return passed, f"{'ok  ' if passed else 'FAIL'} {name}: {detail} ({seconds:.0f} s)"


def kernel_checks(config: ModelConfig, numerics: Numerics) -> Iterator[tuple[str, Check]]:
    """At the model's widths, with random values."""
    cases: dict[str, Any] = {"routed experts": _experts, "dense product": _dense}
    if numerics.backend.kernels == "pallas" and config.kv_source_layer_ids:
        cases["indexer scan"] = functools.partial(_indexer, candidates=False)
        cases["indexer candidates"] = functools.partial(_indexer, candidates=True)
    for name, case in cases.items():
        for tokens in 1, 256:
            yield (
                f"{name}, batch {tokens}",
                functools.partial(_compare, case, config, numerics, tokens),
            )


def answer_checks(llm: LLM, sees: bool) -> Iterator[tuple[str, Check]]:
    def ask(content: Any, wanted: str) -> tuple[bool, str]:
        params = SamplingParams(temperature=0, max_tokens=32)
        text = llm.chat([{"role": "user", "content": content}], params, thinking=False).text
        return wanted in text.lower(), ascii(text)

    yield "17*19", functools.partial(ask, "What is 17*19? Return only the integer.", "323")
    if sees:
        content = [Image.new("RGB", (448, 448), "red"), "What colour is this? Answer in one word."]
        yield "a red picture", functools.partial(ask, content, "red")


def _compare(case: Any, config: ModelConfig, numerics: Numerics, tokens: int) -> tuple[bool, str]:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal(shape, np.float32) / shape[-1] ** 0.25)

    fast, plain, *inputs = case(config, numerics, tokens, normal)
    actual, wanted = (np.asarray(jax.jit(f)(*inputs), np.float32) for f in (fast, plain))
    seen = np.isfinite(wanted)  # A score that is not visible is -inf.
    error = np.abs(actual[seen] - wanted[seen]).max() / np.abs(wanted[seen]).max()
    passed = error <= _TOLERANCES[numerics.dtype] and np.array_equal(actual[~seen], wanted[~seen])
    return bool(passed), f"relative error {error:.1e}"


def _experts(config: ModelConfig, numerics: Numerics, tokens: int, normal: Any) -> Any:
    hidden, width, limit = config.hidden_size, config.moe_intermediate_size, config.swiglu_limit
    shapes = (width, hidden), (width, hidden), (hidden, width)
    weights = ExpertWeights(
        *(jax.jit(MXFP4.quantize)(normal(_EXPERTS, *shape)) for shape in shapes)
    )
    gates, chosen = jax.lax.top_k(
        normal(tokens, _EXPERTS), min(config.num_experts_per_tok, _EXPERTS)
    )

    def plain(x: jax.Array, weights: ExpertWeights) -> jax.Array:
        floats = ExpertWeights(*(MXFP4.dequantize(stack, jnp.float32) for stack in weights))
        return plain_experts.float_experts(x.astype(jnp.float32), chosen, gates, floats, limit)

    def fast(x: jax.Array, weights: ExpertWeights) -> jax.Array:
        return experts.routed_experts(x, chosen, gates, weights, limit, numerics.backend)

    return fast, plain, normal(tokens, hidden).astype(numerics.dtype), weights


def _dense(config: ModelConfig, numerics: Numerics, tokens: int, normal: Any) -> Any:
    inner = config.num_attention_heads * config.head_dim // config.o_groups
    weight = jax.jit(quantize_tiles)(normal(config.o_groups * config.o_lora_rank, inner))
    x = normal(tokens, config.o_groups, inner).astype(numerics.dtype)
    return (
        functools.partial(dense.dense_product, backend=numerics.backend),
        plain_dense.product,
        x,
        weight,
    )


def _indexer(
    config: ModelConfig, numerics: Numerics, tokens: int, normal: Any, candidates: bool
) -> Any:
    heads, width, block = (
        config.index_n_heads,
        config.index_head_dim,
        config.candidate_block_size or 8,
    )
    pool = jax.jit(MXFP4.quantize)(normal(_PAGES, _PAGE_ROWS, width))
    keys = PagedKeys(pool, jnp.argsort(normal(1, _PAGES)))
    span = 128 * block
    blocks = jnp.sort(jnp.argsort(normal(tokens, _PAGES * _PAGE_ROWS // block))[:, :128])
    queries = Queries(
        MXFP4.round(normal(tokens, heads, width)).astype(numerics.dtype),
        normal(tokens, heads),
        jnp.zeros(tokens, jnp.int32),
        span * 3 // 4 + jnp.arange(tokens),
        blocks if candidates else None,
    )

    def scores(score: Any, **options: Any) -> Any:
        return lambda queries, keys: score(queries, keys, jnp.int32(0), span, block, **options)

    fast = scores(fast_indexer.score, backend=numerics.backend)
    return fast, scores(plain_indexer.score), queries, keys
