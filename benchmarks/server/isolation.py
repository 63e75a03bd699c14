"""What costly requests take from the demo's server, and from another client's stream. Linux only.

    python benchmarks/server/isolation.py memory [WORDS]    # Only the cases with these words.
    python benchmarks/server/isolation.py gaps [WORDS]

`memory` starts a server for each case, with the full checkpoint's context and a cap on its memory.
`gaps` times a stream's tokens, in turns on a quiet server and while the costly requests come.
"""

import asyncio
import collections
import contextlib
import itertools
import json
import re
import resource
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import aiohttp
import numpy as np
import psutil
from costly_requests import FAULTS, OTHERS, Case
from load import demo_server, metric

import flashjax

CAP_BYTES, QUIET_SECONDS = 4 * 2**30, 5
FLAGS = "--max-queued-requests=64", "--served-model-name=demo"
STREAM = {"prompt": "Hi", "max_tokens": 1000, "ignore_eos": True, "stream": True, "logprobs": 0}


def encoded(case: Case) -> bytes:
    return json.dumps(case.body, separators=(",", ":")).encode()


async def send(url: str, case: Case, body: bytes) -> str:
    """The statuses of the replies."""

    async def post() -> str:
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(case.patience),
                session.post(url + case.route, data=body) as reply,
            ):
                async for _ in reply.content.iter_any():
                    pass
                return str(reply.status)
        return "left"

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        statuses = collections.Counter(await asyncio.gather(*(post() for _ in range(case.clients))))
    return ", ".join(
        f"{count} x {status}".removeprefix("1 x ") for status, count in statuses.items()
    )


def status_bytes(pid: int, name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def measure_memory(words: str) -> None:
    print("| Request | Scale | Body, MB | Status | Seconds | Rise of the peak, MB |")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(Path(flashjax.__file__).with_name("demo"), folder, dirs_exist_ok=True)
        config = Path(folder, "config.json")
        config.write_text(
            re.sub(r'(?<="max_position_embeddings": )\d+', str(2**20), config.read_text())
        )
        for name, make in (
            (name, make) for name, make in (FAULTS | OTHERS).items() if words in name
        ):
            with demo_server(folder, *FLAGS, "--speculative-method=ngram") as url:
                (server,) = psutil.Process().children()
                cap = status_bytes(server.pid, "VmData") + CAP_BYTES
                resource.prlimit(server.pid, resource.RLIMIT_DATA, (cap, cap))
                at_rest = status_bytes(server.pid, "VmRSS")
                for scale in 1, 10:
                    case = make(scale)
                    body, case = encoded(case), case._replace(patience=min(case.patience, 40))
                    Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # Resets the peak.
                    start, statuses = time.perf_counter(), asyncio.run(send(url, case, body))
                    seconds = time.perf_counter() - start
                    while metric(url, "vllm:num_requests_running"):
                        time.sleep(0.1)
                    rise = (status_bytes(server.pid, "VmHWM") - at_rest) / 1e6
                    cells = (
                        name,
                        scale,
                        f"{len(body) / 1e6:.1f}",
                        statuses,
                        f"{seconds:.2f}",
                        f"{rise:.0f}",
                    )
                    print("|", " | ".join(map(str, cells)), "|", flush=True)


def send_in_turn(url: str, words: str) -> list[tuple[str, float, float]]:
    """Each phase's name, start and end. It runs in a process of its own."""
    cases = {
        name: (case := make(1), encoded(case)) for name, make in FAULTS.items() if words in name
    }
    phases = []
    for name, (case, body) in cases.items():
        time.sleep(1)
        phases.append(("quiet", time.monotonic(), time.monotonic() + QUIET_SECONDS))
        time.sleep(QUIET_SECONDS)
        start = time.monotonic()
        asyncio.run(send(url, case, body))
        phases.append((name, start, time.monotonic()))
    return phases


async def measure_gaps(url: str, words: str) -> None:
    gaps: list[tuple[float, float]] = []  # When each began, and its length.
    with ProcessPoolExecutor(1) as pool:
        sender = asyncio.wrap_future(pool.submit(send_in_turn, url, words))
        async with aiohttp.ClientSession() as session:
            while not sender.done():
                async with session.post(f"{url}/v1/completions", json=STREAM) as reply:
                    times = [
                        time.monotonic()
                        async for line in reply.content
                        if line.startswith(b"data: {")
                    ]
                gaps += [(before, after - before) for before, after in itertools.pairwise(times)]
    by_phase = collections.defaultdict[str, list[float]](list)
    for name, start, end in await sender:
        during = [1000 * gap for at, gap in gaps if at < end and at + gap > start]
        for key in (name,) if name == "quiet" else (name, "all of them"):
            by_phase[key] += during
    quiet = np.percentile(by_phase["quiet"], 99)
    print("| While | Gaps | Median, ms | 99th percentile, ms | Against quiet | Longest, ms |")
    for name, each in by_phase.items():
        median, p99, most = np.percentile(each or [np.nan], [50, 99, 100])
        print(
            f"| {name} | {len(each)} | {median:.1f} | {p99:.1f} | {p99 / quiet:.1f} | {most:.0f} |"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["memory"]:
        measure_memory(" ".join(sys.argv[2:]))
    else:
        with demo_server(*FLAGS) as address:
            asyncio.run(measure_gaps(address, " ".join(sys.argv[2:])))
