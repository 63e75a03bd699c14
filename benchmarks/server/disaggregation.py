"""ITL while long prompts arrive: one server against prefill/decode disaggregation.

    python benchmarks/server/disaggregation.py [MODEL [PROMPT_TOKENS [PROMPTS]]]

Each worker has one core. The router and the clients share the prefill worker's, which stands idle
beside the single server. The two set-ups' runs are interleaved. Linux only.
"""

import asyncio
import contextlib
import itertools
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import aiohttp
import numpy as np
from load import demo_server, metric

STREAMS, ROUNDS, LOCAL = 4, 3, "127.0.0.1"


@contextlib.contextmanager
def router(prefill: str, decode: str) -> Iterator[str]:
    with socket.create_server((LOCAL, 0)) as one, socket.create_server((LOCAL, 0)) as other:
        port, metrics_port = one.getsockname()[1], other.getsockname()[1]
    command = [str(Path(sys.executable).with_name("vllm-router")), "--vllm-pd-disaggregation"]
    command += ["--prefill", prefill, "--decode", decode, "--log-level=error", f"--host={LOCAL}"]
    command += [f"--port={port}", f"--prometheus-host={LOCAL}", f"--prometheus-port={metrics_port}"]
    with subprocess.Popen(command, env={}, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection((LOCAL, port)):
                    break
                time.sleep(0.1)
            yield f"http://{LOCAL}:{port}"
        finally:
            process.kill()


async def gaps(url: str, length: int, prompts: int, rng: np.random.Generator) -> list[float]:
    """Measure ITLs in milliseconds while long prompts come one by one, with short pauses."""
    times: list[list[float]] = [[] for _ in range(STREAMS)]

    def body(tokens: int, reply: int) -> dict[str, object]:
        prompt = rng.integers(50, 500, tokens).tolist()
        return {"prompt": prompt, "max_tokens": reply, "ignore_eos": True, "stream": True}

    async def stream(arrivals: list[float]) -> None:
        async with session.post("/v1/completions", json=body(16, 100_000)) as reply:
            async for line in reply.content:
                arrivals += [time.perf_counter()] * line.startswith(b"data: {")

    patience = aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(url, raise_for_status=True, timeout=patience) as session:
        streams = [asyncio.create_task(stream(arrivals)) for arrivals in times]
        while not all(times):
            await asyncio.sleep(0.01)
        start = time.perf_counter()
        for _ in range(prompts):
            async with session.post("/v1/completions", json=body(length, 1)) as reply:
                await reply.read()
            await asyncio.sleep(0.1)
        assert not any(task.done() for task in streams), "a stream ended too soon"
        for task in streams:
            task.cancel()
    pairs = (pair for arrivals in times for pair in itertools.pairwise(arrivals))
    return [1000 * (b - a) for a, b in pairs if b > start]


def main(model: str = "demo", length: str = "2048", prompts: str = "10") -> None:
    first, second, *_ = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {first})
    flags, rng = (model, "--num-speculative-tokens=0"), np.random.default_rng(0)
    with (
        demo_server(*flags, core=second) as mixed,
        demo_server(*flags, "--kv-role=decode", core=second) as decode,
        demo_server(*flags, "--kv-role=prefill", core=first) as prefill,
        router(prefill, decode) as disaggregated,
    ):
        runs = [
            asyncio.run(gaps(url, int(length), int(prompts), rng))
            for url in (mixed, disaggregated) * ROUNDS
        ]
        received = metric(decode, "flashjax_kv_transfer_tokens_total")
        failures = metric(decode, "flashjax_kv_transfer_failures_total")
    tails = []
    for name, own in ("one server", runs[::2]), ("disaggregated", runs[1::2]):
        median, tail = (statistics.median(np.percentile(r, q) for r in own) for q in (50, 99))
        tails.append(tail)
        print(f"{name}: ITL median {median:.1f} ms, 99th percentile {tail:.1f} ms")
    print(f"{tails[1] / tails[0]:.2f} times; {received:,.0f} tokens sent, {failures:.0f} failed")


if __name__ == "__main__":
    main(*sys.argv[1:])
