"""Running a checkout's engine on the stub device, in a process of its own."""

import argparse
import ast
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

HERE = Path(__file__).resolve().parent
RESULT = "result: "  # What follows this in a line from the worker is a `Result`.
DRAFTS: dict[str, dict[str, Any]] = {"drafts": {}, "no drafts": {"num_speculative_tokens": 0}}
# The drafter shares the sampler's noise, so a higher temperature has more drafts accepted.
SAMPLING: dict[str, Any] = {"temperature": 1.9, "max_tokens": 8000, "ignore_eos": True}


class Job(NamedTuple):
    checkout: str
    folder: str  # From `stub_folder`.
    options: dict[str, Any]
    sequences: Sequence[int]  # One for each case.
    steps: int
    step_ms: float
    weights: bool
    serves: bool = False


class Result(NamedTuple):
    """Means over the measured steps."""

    cpu_ms: float  # The engine thread's CPU time for a step.
    wall_ms: float
    busy: float  # The share of wall time inside steps, with no more than its time counted for each.
    inside: float  # The same with no such limit.
    rows: float  # A sequence's token and its verified drafts.
    tokens: float  # What a sequence gains in a step.

    @classmethod
    def median(cls, results: Sequence[Self]) -> Self:
        return cls(*map(statistics.median, zip(*results, strict=True)))


def prompts(count: int) -> list[list[int]]:
    """Their lengths cover a page, so the sequences reach page boundaries in different steps."""
    rng = random.Random(count)
    return [[rng.randrange(3, 56) for _ in range(8 + index % 64)] for index in range(count)]


def parser_for(description: str | None, steps: int, step_ms: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("options", nargs="*", type=_option, metavar="NAME=VALUE", help="for this checkout's engine")
    add("--against", type=Path, metavar="CHECKOUT", help="another checkout, to run in turns")
    add("--rounds", type=int, default=3, help="the figures are medians of this many")
    add("--steps", type=int, default=steps, help="measured in each case")
    add("--step-ms", type=float, default=step_ms, help="what a step takes on the device")
    add("--no-weights", dest="weights", action="store_false", help="pass the layers none")
    return parser


def _option(text: str) -> tuple[str, Any]:
    name, value = text.split("=", 1)
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def turns(
    arguments: argparse.Namespace, sequences: Sequence[int]
) -> Iterator[tuple[str, str, Job]]:
    """Yield "this" or "other", a key of `DRAFTS`, and the job. Who goes first alternates."""
    from stub_files import stub_folder  # The worker imports this file, perhaps in an older layout.

    checkouts = [("this", HERE.parents[1], dict(arguments.options))]
    checkouts += [("other", arguments.against.resolve(), {})] if arguments.against else []
    folder = str(stub_folder())
    for _ in range(arguments.rounds):
        for mode, drafts in DRAFTS.items():
            for name, path, options in checkouts:
                stub = arguments.steps, arguments.step_ms, arguments.weights
                job = Job(str(path), folder, options | drafts, sequences, *stub)
                yield name, mode, job
        checkouts.reverse()


@contextlib.contextmanager
def worker(job: Job) -> Iterator[subprocess.Popen[str]]:
    """Its log and its results both come through `stdout`."""
    command = [sys.executable, str(HERE / "stub_worker.py"), json.dumps(job)]
    environment = os.environ | {"PYTHONPATH": job.checkout}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def line_with(process: subprocess.Popen[str], text: str) -> str:
    """Read up to such a line. The log is shown only if the worker ends without one."""
    assert process.stdout is not None
    log = []
    for line in process.stdout:
        if text in line:
            return line
        log.append(line)
    sys.exit(f"{''.join(log)}the worker ended early")


def next_result(process: subprocess.Popen[str]) -> Result:
    return Result(*json.loads(line_with(process, RESULT).partition(RESULT)[2]))
