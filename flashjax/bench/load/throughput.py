"""A stream of requests through an engine in this process."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from flashjax.bench.load.driver import run_load
from flashjax.bench.load.engines import Engines, without_compiling
from flashjax.bench.load.workload import Workload
from flashjax.bench.metrics import RequestResult
from flashjax.options import Options


def run_loads(
    engines: Engines, options: Options, workloads: Sequence[Workload]
) -> Iterator[list[RequestResult]]:
    for workload in workloads:
        engines.check(workload)
    # Random arrivals meet other sizes of step in each run, so repeating one would not settle.
    if any(math.isfinite(workload.request_rate) for workload in workloads):
        options = dataclasses.replace(options, warmup=True)
    with engines.running(options) as engine:
        for workload in workloads:
            yield without_compiling(lambda: run_load(engine, workload))  # noqa: B023
