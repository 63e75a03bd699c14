"""The process in which an engine runs on the stub device. It prints a line of JSON for each case.

`stub_runs.py` starts it, with the checkout to measure on PYTHONPATH.
"""

import contextlib
import itertools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from stub_device import GPU_OPTIONS, StubDevice
from stub_runs import RESULT, SAMPLING, Job, Result, prompts

import flashjax
from flashjax.cli.main import run
from flashjax.engine.core import Engine

_SETTLING_STEPS = 48  # Adaptive verification first tries other buckets after 32.


class Measured(Exception):
    """It ends `LLM.generate`, whose replies would go on for much longer."""


class Meter:
    """Measures a run of steps that have every sequence, and in which nothing is compiled.

    It counts the device's steps, and not the calls of `Engine.step`, which only wake it.
    """

    def __init__(self, device: StubDevice, steps: int, then: Callable[[], None]) -> None:
        self._device, self._steps, self._then = device, steps, then
        self.expect(0)
        jax.monitoring.register_event_duration_secs_listener(self._on_event)
        plain = Engine.step

        def step(engine: Engine) -> Any:
            outputs = plain(engine)
            if self._sequences:
                self._after_step()
            return outputs

        Engine.step = step  # type: ignore[method-assign, assignment]

    def expect(self, sequences: int) -> None:
        self._sequences = sequences
        self._start_again()

    def _start_again(self) -> None:
        self._settled = self._device.started + _SETTLING_STEPS
        self._first: tuple[int, float] | None = None

    def _on_event(self, event: str, duration_secs: float, **_: str | int) -> None:
        if event.startswith("/jax/core/compile/"):
            self._start_again()

    def _after_step(self) -> None:
        started = self._device.started
        if self._first is None:
            if self._device.step(started - 1).sequences != self._sequences:
                self._start_again()
            elif started >= self._settled:
                self._first = started, time.thread_time()
        elif started >= self._first[0] + self._steps:
            seconds = time.thread_time() - self._first[1]
            print(RESULT + json.dumps(self._result(self._first[0], started, seconds)), flush=True)
            self.expect(0)
            self._then()

    def _result(self, first: int, end: int, cpu_seconds: float) -> Result:
        # The last one may still be running, so only its start is used.
        steps = [self._device.step(index) for index in range(first - 1, end)]
        if any(step.sequences != self._sequences for step in steps):
            raise RuntimeError("a measured step did not have every sequence")
        if self._device.inline_calls:
            raise RuntimeError("XLA ran some of the device's work on a Python thread")
        if any(not one.start < one.end <= two.start for one, two in itertools.pairwise(steps)):
            raise RuntimeError("the device's steps overlapped, or one did not reach its end")
        count, wall = end - first, steps[-1].start - steps[0].start
        return Result(
            cpu_ms=1000 * cpu_seconds / count,
            wall_ms=wall / 1e6 / count,
            busy=sum(min(step.end - step.start, self._device.step_ns) for step in steps[:-1])
            / wall,
            inside=sum(step.end - step.start for step in steps[:-1]) / wall,
            rows=sum(step.rows for step in steps[:-1]) / count / self._sequences,
            tokens=(steps[-1].context - steps[0].context) / count / self._sequences,
        )


def generate(job: Job, device: StubDevice, model: Path) -> None:
    def stop() -> None:
        raise Measured

    meter = Meter(device, job.steps, stop)
    with flashjax.LLM(model, **GPU_OPTIONS | job.options) as llm:
        for sequences in job.sequences:
            meter.expect(sequences)
            with contextlib.suppress(Measured):
                llm.generate(prompts(sequences), flashjax.SamplingParams(**SAMPLING))
                raise RuntimeError("the replies ended before the steps were steady")


def serve(job: Job, device: StubDevice, model: Path) -> None:
    Meter(device, job.steps, lambda: None).expect(*job.sequences)
    options = GPU_OPTIONS | job.options
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    sys.argv = ["flashjax", "serve", str(model), "--host=127.0.0.1", "--port=0", *flags]
    sys.exit(run())


def main(job: Job) -> None:
    if not Path(flashjax.__file__).is_relative_to(job.checkout):
        sys.exit(f"flashjax was imported from {flashjax.__file__}, and not from {job.checkout}")
    device = StubDevice(Path(job.folder, "library.so"), job.step_ms, job.weights)
    (serve if job.serves else generate)(job, device, Path(job.folder, "model"))


if __name__ == "__main__":
    main(Job(*json.loads(sys.argv[1])))
