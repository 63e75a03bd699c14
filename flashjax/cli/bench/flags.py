"""The flags that the benchmarks and `tune` share. Reading them imports neither JAX nor NumPy."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, Token

from flashjax.bench.load.workload import Workload
from flashjax.bench.metrics import Row
from flashjax.bench.report.plots import check_plot, save_plot
from flashjax.bench.report.tables import as_text
from flashjax.cli.flags import SEVERAL, AsJson, flag_group
from flashjax.errors import require, require_integer


def _counts(_: object, tokens: Sequence[Token]) -> tuple[int, ...]:
    for token in tokens:
        holds = token.value.isdecimal() and int(token.value) > 0
        require(holds, str(token.keyword), token.value, "an integer of at least 1")
    return tuple(int(token.value) for token in tokens)


WORKLOAD = flag_group("Workload")
Counts = Annotated[tuple[int, ...], Parameter(consume_multiple=True, converter=_counts)]


@Parameter(name="*", group=WORKLOAD)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Lengths:
    input_len: int = 32
    """Random tokens in each prompt."""

    output_len: int = 32
    """Tokens in each reply. The end token is ignored."""

    seed: int = 0
    """The seed of the prompts, the replies and the arrivals. A server always gets new prompts."""

    def __post_init__(self) -> None:
        require_integer("--input-len", self.input_len, 1)
        require_integer("--output-len", self.output_len, 1)
        require(0 <= self.seed < 2**32, "--seed", self.seed, "from 0 to 4294967295")

    @property
    def facts(self) -> Row:
        """The settings that are the same for every row of results."""
        varied = "batch_size", "request_rate", "max_concurrency"
        facts = {name: value for name, value in vars(self).items() if name not in varied}
        if "goodput" in facts:
            facts["goodput"] = " ".join(facts["goodput"]) or None
        return facts

    def _workload(self, num_prompts: int, **more: Any) -> Workload:
        return Workload(num_prompts, self.input_len, self.output_len, seed=self.seed, **more)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batches(Lengths):
    batch_size: Counts = (1,)
    """Sequences that run together. Give several for a row each."""

    num_iters: int = 3
    """Timed runs of each batch. One that has to compile is repeated."""

    num_iters_warmup: int = 1
    """Untimed runs before those, with long prompts cut short and three output tokens."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("--num-iters", self.num_iters, 1)
        require_integer("--num-iters-warmup", self.num_iters_warmup, 0)

    def workloads(self) -> list[Workload]:
        return [self._workload(size) for size in self.batch_size]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Load(Lengths):
    num_prompts: int = 8
    """Requests in a run."""

    prefix_len: int = 0
    """Tokens that all prompts share, before their own."""

    request_rate: Annotated[tuple[float, ...], SEVERAL] = (math.inf,)
    """Poisson arrivals per second; inf sends all at once. Give several for a row each."""

    max_concurrency: Counts = ()
    """The most requests in flight. Give several for a row each."""

    goodput: Annotated[tuple[str, ...], SEVERAL] = ()
    """The SLOs that a good request meets: any of ttft:MS, tpot:MS and e2el:MS."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("--num-prompts", self.num_prompts, 1)
        require_integer("--prefix-len", self.prefix_len, 0)
        for rate in self.request_rate:
            require(rate > 0, "--request-rate", rate, "above 0")

    def workloads(self) -> list[Workload]:
        workload = functools.partial(self._workload, self.num_prompts, prefix_len=self.prefix_len)
        pairs = itertools.product(self.request_rate, self.max_concurrency or [None])
        return [workload(request_rate=rate, max_concurrency=most) for rate, most in pairs]


@Parameter(name="*", group="Output")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Output:
    as_json: AsJson = False
    """Print one JSON object in place of the tables."""

    plot: Path | None = None
    """Also draw the results in this .png, .svg or .pdf file. It needs matplotlib."""

    def __post_init__(self) -> None:
        if self.plot:
            check_plot(self.plot)

    def show(self, benchmark: str, setup: Row, results: list[Row], **more: object) -> None:
        report = {"benchmark": benchmark, "setup": setup, "results": results, **more}
        print(json.dumps(report, allow_nan=False) if self.as_json else as_text(report), flush=True)
        if self.plot:
            save_plot(report, self.plot)


DEFAULT_BATCHES, DEFAULT_LOAD, DEFAULT_OUTPUT = Batches(), Load(), Output()
