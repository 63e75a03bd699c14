"""The lines of a report, and the checks that need no recording."""

import functools
import platform
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
from PIL import Image

from flashjax.config import ModelConfig
from flashjax.engine.core import Engine
from flashjax.engine.replies import Job
from flashjax.engine.sync_engine import stream_reply
from flashjax.kernel_check.compare import compare, describe
from flashjax.model.transformer import ExecutionConfig
from flashjax.runtime.platforms import driver_version, package_versions, unused_gpu
from flashjax.sampling_params import SamplingParams
from pallas_kernels.table import OPERATIONS

type CheckResult = tuple[bool | None, str]
"""Whether a check passed, or None if it was skipped, and what was seen."""

type Check = tuple[str, Callable[[], CheckResult]]


class Report:
    """Counts the checks' results, and prints a line for each as it comes."""

    def __init__(self) -> None:
        self.passed = self.failed = self.skipped = 0
        self._last_line = time.perf_counter()

    def add(self, name: str, passed: bool | None, detail: str) -> None:
        self.passed += passed is True
        self.failed += passed is False
        self.skipped += passed is None
        mark = "skip" if passed is None else "ok  " if passed else "FAIL"
        line = f"{mark} {name}: {detail} ({time.perf_counter() - self._last_line:.0f} s)"
        print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), flush=True)
        self._last_line = time.perf_counter()

    def run(self, name: str, check: Callable[[], CheckResult]) -> None:
        """Run a check and add its line. A check that raises has failed."""
        self._last_line = time.perf_counter()
        try:
            result = check()
        except Exception as error:
            result = False, describe(error)
        self.add(name, *result)


def check_machine(report: Report, device: str) -> None:
    print(package_versions())
    print(f"Python {platform.python_version()} on {platform.platform()}")
    print(f"{jax.device_count()} x {jax.devices()[0].device_kind}; {driver_version()}")
    if device == "auto" and (reason := unused_gpu()):
        report.add("device", False, f"the GPU is not in use, as {reason}")


def check_kernels(report: Report, config: ModelConfig, execution: ExecutionConfig) -> None:
    for operation in OPERATIONS:
        try:
            for comparison in compare(operation, config, execution):
                report.add(*comparison)
        except Exception as error:
            report.add(operation, False, describe(error))


def answer_checks(engine: Engine, has_vision: bool) -> Iterator[Check]:
    def ask(content: Any, wanted: str) -> tuple[bool, str]:
        params = SamplingParams(temperature=0, max_tokens=32)
        messages = [{"role": "user", "content": content}]
        (request,), chat = engine.input_processor.process_chat(messages, params, thinking=False)
        text = "".join(piece.text for piece in stream_reply(engine, Job(request, chat)))
        return wanted in text.lower(), ascii(text)

    yield "17*19", functools.partial(ask, "What is 17*19? Return only the integer.", "323")
    if has_vision:
        content = [Image.new("RGB", (448, 448), "red"), "What colour is this? Answer in one word."]
        yield "a red picture", functools.partial(ask, content, "red")
