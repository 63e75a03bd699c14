"""The demo's server under load, on loopback: 2,000 mixed requests from 64 clients.

    python benchmarks/server/load.py

A tenth of the clients' requests are abandoned, and some streams are read slowly.
"""

import asyncio
import base64
import contextlib
import dataclasses
import io
import json
import re
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from random import Random
from typing import Any

import aiohttp
from PIL import Image

REQUESTS, CLIENTS = 2000, 64
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclasses.dataclass
class Report:
    answered: int = 0
    abandoned: int = 0
    lost: list[str] = dataclasses.field(default_factory=list)
    compiles: float = 0
    pages_in_use: float = 0
    megabytes: list[float] = dataclasses.field(default_factory=list)  # After each tenth.
    health_seconds: list[float] = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def demo_server(*flags: str, core: int | None = None) -> Iterator[str]:
    command = [] if core is None else ["taskset", "--cpu-list", str(core)]
    command += [sys.executable, "-m", "flashjax", "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        try:
            for line in process.stderr:
                if ready := re.search(r"ready at (\S+)", line):
                    threading.Thread(target=sys.stderr.writelines, args=[process.stderr]).start()
                    yield ready[1]
                    return
                sys.stderr.write(line)
            raise RuntimeError("the server did not start")
        finally:
            process.terminate()
            process.wait()


def metric(url: str, name: str) -> float:
    with _DIRECT.open(f"{url}/metrics") as reply:
        return sum(map(float, re.findall(rf"^{name}\S* (\S+)$", reply.read().decode(), re.M)))


def mixed_request(rng: Random) -> tuple[str, dict[str, Any]]:
    question = f"What is {rng.randint(0, 20)}*{rng.randint(0, 20)}?"
    text = "The cat saw the door at noon. " * rng.choice([0, 0, 0, 0, 3, 30]) + question
    messages: list[Any] = [{"role": "user", "content": text}]
    picture = io.BytesIO()
    Image.new("RGB", (rng.randint(1, 300), rng.randint(1, 300)), "red").save(picture, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    shown = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    tools = [{"name": "get_weather", "input_schema": {"type": "object"}}]
    kinds: list[tuple[str, dict[str, Any]]] = [
        ("chat/completions", {"messages": messages}),
        ("chat/completions", {"messages": messages, "n": 2, "logprobs": True, "top_logprobs": 3}),
        ("chat/completions", {"messages": messages, "response_format": {"type": "json_object"}}),
        ("chat/completions", {"messages": shown, "frequency_penalty": 0.1, "top_p": 0.9}),
        ("completions", {"prompt": text, "echo": True, "logprobs": 1}),
        ("responses", {"input": text}),
        ("messages", {"messages": messages}),
        (
            "messages",
            {"messages": [{"role": "user", "content": "Weather in Oslo?"}], "tools": tools},
        ),
    ]
    route, body = rng.choice(kinds)
    limit = "max_output_tokens" if route == "responses" else "max_tokens"
    return f"/v1/{route}", body | {limit: rng.randint(1, 60), "stream": rng.random() < 0.5}


async def _client(session: aiohttp.ClientSession, url: str, numbers: Any, report: Report) -> None:
    for number in numbers:
        rng = Random(number)
        route, body = mixed_request(rng)
        if number % (REQUESTS // 10) == REQUESTS // 10 - 1:
            size = await asyncio.to_thread(metric, url, "process_resident_memory_bytes")
            report.megabytes.append(size / 1e6)
        if number % 10 == 0:
            body |= {name: 3000 for name in body if name.startswith("max_")} | {"ignore_eos": True}
            body.pop("response_format", None)
            with contextlib.suppress(TimeoutError):
                async with (
                    asyncio.timeout(rng.random()),
                    session.post(url + route, json=body) as reply,
                ):
                    await reply.read()
            report.abandoned += 1
            continue
        async with session.post(url + route, json=body) as reply:
            received = b""
            while piece := await reply.content.read(200 if number % 20 == 1 else 2**16):
                received += piece
                await asyncio.sleep(0.01 if number % 20 == 1 else 0)
        text = received.decode()
        if reply.status == 200 and _is_complete(text, body["stream"]):
            report.answered += 1
        else:
            report.lost.append(text[-300:])


def _is_complete(text: str, streamed: bool) -> bool:
    if not streamed:
        return "usage" in json.loads(text)
    last = text.rstrip().rpartition("\n\n")[2]
    ended = re.match(r"data: \[DONE|event: (message_stop|response\.(completed|incomplete))", last)
    return bool(ended) and '"error":{' not in text


def run_load(url: str) -> Report:
    report, compiled = Report(), metric(url, "flashjax_compiles_total")
    done = threading.Event()

    def watch_health() -> None:
        while not done.wait(0.05):
            start = time.perf_counter()
            _DIRECT.open(f"{url}/health").close()
            report.health_seconds.append(time.perf_counter() - start)

    async def clients() -> None:
        numbers = iter(range(REQUESTS))
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(_client(session, url, numbers, report) for _ in range(CLIENTS)))

    threading.Thread(target=watch_health, daemon=True).start()
    asyncio.run(clients())
    done.set()
    for _ in range(100):  # The last client to leave may not have been noticed yet.
        report.pages_in_use = metric(url, "vllm:kv_cache_usage_perc")
        time.sleep(0.05 if report.pages_in_use else 0)
    report.compiles = metric(url, "flashjax_compiles_total") - compiled
    return report


def main() -> None:
    with demo_server() as url:
        report = run_load(url)
    waits = sorted(1000 * seconds for seconds in report.health_seconds)
    print(
        f"{report.answered} answered, {report.abandoned} abandoned, {len(report.lost)} lost\n"
        f"{report.compiles:.0f} compiles; {report.pages_in_use:.0%} of pages still in use\n"
        f"MB after each tenth: {', '.join(f'{size:.0f}' for size in report.megabytes)}\n"
        f"/health, {len(waits)} calls: median {waits[len(waits) // 2]:.0f} ms, "
        f"most {waits[-1]:.0f} ms"
    )


if __name__ == "__main__":
    main()
