"""Checks for someone who has the hardware and the weights."""

import dataclasses
import functools
import platform
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import jax
from PIL import Image

from flashjax.api import LLM
from flashjax.bench.kernels import tolerance
from flashjax.bench.timing import jit_case
from flashjax.config import ModelConfig
from flashjax.errors import first_line
from flashjax.kernel_check.operands import Case, Operands
from flashjax.kernel_check.operations import OPERATIONS
from flashjax.model.transformer import Numerics
from flashjax.sampling_params import SamplingParams
from pallas_kernels.backend import Backend

type Check = Callable[[], tuple[bool, str]]

_TOKEN_COUNTS = 1, 256
_EXPERTS, _KEYS = 8, 4096  # Few, so that the checks need little memory.
# With each choice of kernels, these operations are their own reference.
_NOTHING_TO_COMPARE = {
    "pallas": ("bf16",),
    "cpp": ("rows", "router"),
    "xla": ("bf16", "attention", "seam", "rows", "router", "indexer"),
}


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
    """The benchmark's cases, at the model's widths."""
    experts = min(config.n_routed_experts, max(_EXPERTS, config.num_experts_per_tok))
    few = dataclasses.replace(config, n_routed_experts=experts)
    for name, operation in OPERATIONS.items():
        if name.startswith(_NOTHING_TO_COMPARE[numerics.backend.kernels]):
            continue
        operands = Operands(few if name == "experts" else config, numerics, _KEYS, 1, 2**32)
        for tokens in _TOKEN_COUNTS:
            if case := operation(operands, tokens):
                yield f"{name}, batch {tokens}", functools.partial(_compare, case, numerics)


def answer_checks(llm: LLM, sees: bool) -> Iterator[tuple[str, Check]]:
    def ask(content: Any, wanted: str) -> tuple[bool, str]:
        params = SamplingParams(temperature=0, max_tokens=32)
        text = llm.chat([{"role": "user", "content": content}], params, thinking=False).text
        return wanted in text.lower(), ascii(text)

    yield "17*19", functools.partial(ask, "What is 17*19? Return only the integer.", "323")
    if sees:
        content = [Image.new("RGB", (448, 448), "red"), "What colour is this? Answer in one word."]
        yield "a red picture", functools.partial(ask, content, "red")


def _compare(case: Case, numerics: Numerics) -> tuple[bool, str]:
    backend, operands = numerics.backend, case.turns[0]
    xla = Backend("xla", backend.platform)
    standard = jax.jit(case.plain) if case.plain else jit_case(case, xla)
    error = case.error(jit_case(case, backend)(*operands), standard(*operands))
    return error <= tolerance(case, numerics), f"relative error {error:.1e}"
