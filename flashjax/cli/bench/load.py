"""`flashjax bench latency`, `throughput` and `serve`. Only results go to standard output."""

import dataclasses
import math
import os
import urllib.parse
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from flashjax.bench.load.workload import Workload
from flashjax.bench.metrics import RequestResult, Row, Targets, parse_targets, summarize
from flashjax.cli.bench import flags
from flashjax.cli.flags import DEFAULT_OPTIONS, ApiKey, EngineFlags, Model
from flashjax.errors import FlashjaxError, require, require_integer
from flashjax.options import DEMO
from flashjax.utils.log import logger

if TYPE_CHECKING:
    from flashjax.bench.roofline import Roofline


def latency(
    *,
    model: Model = DEMO,
    batches: flags.Batches = flags.DEFAULT_BATCHES,
    output: flags.Output = flags.DEFAULT_OUTPUT,
    options: EngineFlags = DEFAULT_OPTIONS,
) -> None:
    """Time prefill and decoding, one batch at a time."""
    from flashjax.bench.load.engines import Engines
    from flashjax.bench.load.latency import measure_latency

    engines, workloads = Engines(model, options), batches.workloads()
    rows = measure_latency(engines, workloads, batches.num_iters, batches.num_iters_warmup)
    output.show("latency", engines.facts | batches.facts, rows)


def throughput(
    *,
    model: Model = DEMO,
    load: flags.Load = flags.DEFAULT_LOAD,
    output: flags.Output = flags.DEFAULT_OUTPUT,
    options: EngineFlags = DEFAULT_OPTIONS,
) -> None:
    """Time a stream of requests through the engine, with no server."""
    from flashjax.bench.load.engines import Engines

    targets, workloads = parse_targets(load.goodput), load.workloads()
    engines = Engines(model, options)
    runs = engines.run_loads(options, workloads)
    rows = _load_rows(workloads, runs, targets, engines.roofline)
    output.show("throughput", engines.facts | load.facts, rows)
    _refuse_failures(rows)


def serve(
    *,
    base_url: str = "http://127.0.0.1:8000",
    endpoint: Literal["/v1/completions", "/v1/chat/completions"] = "/v1/completions",
    served_model_name: str | None = None,
    api_key: ApiKey = None,
    model: str | None = None,
    num_warmups: Annotated[int, Parameter(group=flags.WORKLOAD)] = 1,
    load: flags.Load = flags.DEFAULT_LOAD,
    output: flags.Output = flags.DEFAULT_OUTPUT,
    options: EngineFlags = DEFAULT_OPTIONS,
) -> None:
    """Time a stream of requests to any OpenAI-compatible server.

    Args:
        base_url: The server.
        endpoint: Completions are sent token ids, and chats about as many words.
        served_model_name: The model to ask for. By default, the first that the server lists.
        api_key: The server's key.
        model: The server's checkpoint, for a roofline; only if it runs on this machine. The
            engine's flags then say how it runs.
        num_warmups: Untimed requests before each run.
    """
    from flashjax.bench.load.client import Client

    targets, workloads = parse_targets(load.goodput), load.workloads()
    require_integer("--num-warmups", num_warmups, 0)
    require((api_key or "").isprintable(), "--api-key", "hidden", "printable text")
    is_local = _is_loopback(base_url)
    if model is None and options != DEFAULT_OPTIONS:
        raise FlashjaxError("the engine's flags only shape the roofline here; add --model")
    if model is not None and not is_local:
        raise FlashjaxError(
            "--model asks for a roofline of this machine, but --base-url is not on loopback; "
            "to name the model that the server serves, use --served-model-name"
        )
    client = Client(base_url, endpoint, api_key)
    name = served_model_name or client.models()[0]
    setup, roofline = {"model": name, "base_url": base_url, "endpoint": endpoint}, None
    if model is None:
        logger.info("there is no roofline; for a server on this machine, add --model CHECKPOINT")
    else:
        from flashjax.bench.roofline import Roofline, abstract_model

        # The server holds most of the GPU, so JAX must start without preallocating.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        roofline = Roofline(abstract_model(model, options), options)
        setup |= roofline.facts
    runs = []
    for workload in workloads:
        if num_warmups:
            warm_up = dataclasses.replace(workload, num_prompts=num_warmups, request_rate=math.inf)
            client.run(name, warm_up)
        runs.append(client.run(name, workload))
    rows = _load_rows(workloads, runs, targets, roofline)
    if any(t.output_tokens < load.output_len for run in runs for t in run if not t.error):
        logger.warning("some replies were shorter than --output-len; their real lengths count")
    output.show("serve", setup | load.facts, rows)
    _refuse_failures(rows)


def _is_loopback(url: str) -> bool:
    try:
        parts = urllib.parse.urlsplit(url)
        host = parts.hostname if parts.scheme in ("http", "https") and parts.port != 0 else None
    except ValueError:
        host = None
    require(host, "--base-url", url, "a URL such as http://127.0.0.1:8000")
    return host in ("localhost", "::1", "0.0.0.0") or str(host).startswith("127.")


def _load_rows(
    workloads: Sequence[Workload],
    runs: Iterable[list[RequestResult]],
    targets: Targets,
    roofline: "Roofline | None",
) -> list[Row]:
    rows = []
    for workload, results in zip(workloads, runs, strict=True):
        summary = summarize(results, targets)
        best = roofline and roofline.compare_load(results, summary["output_tokens_per_s"])
        rows.append(workload.facts | summary | {"roofline": best})
    return rows


def _refuse_failures(rows: Sequence[Row]) -> None:
    """Fail if any request did. The results are printed first, so that a script sees both."""
    if failed := sum(row["failed"] for row in rows):
        total = failed + sum(row["completed"] for row in rows)
        first = next(error for row in rows for error in row["errors"])
        raise FlashjaxError(f"{failed} of {total} requests failed; the first with: {first}")
