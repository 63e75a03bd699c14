"""The demo's token rate through HTTP, against `LLM.generate` on the same batch.

    python benchmarks/server/rate.py

Each prompt is a request of its own. The three forms' runs are interleaved, so that drift cancels.
"""

import asyncio
import statistics
import time

import aiohttp
from load import demo_server, metric

from flashjax import LLM, SamplingParams

CLIENTS, ROUNDS = 64, 9
PROMPTS = [
    "<｜begin▁of▁sentence｜><｜System｜>Reasoning Effort: 75 (range 1-100, the higher the value, "
    f"the more thorough the reasoning)\n\n<｜User｜>What is {a}*{b}?<｜Assistant｜><think>"
    for a in range(5, 21)
    for b in range(5, 21)
]


async def post_all(url: str, stream: bool) -> None:
    async def post(prompt: str) -> None:
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 100, "stream": stream}
        async with session.post(f"{url}/v1/completions", json=body) as reply:
            await reply.read()

    connector = aiohttp.TCPConnector(limit=CLIENTS)
    async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
        await asyncio.gather(*map(post, PROMPTS))


def http_rate(url: str, stream: bool) -> float:
    before, start = metric(url, "vllm:generation_tokens_total"), time.perf_counter()
    asyncio.run(post_all(url, stream))
    seconds = time.perf_counter() - start
    return (metric(url, "vllm:generation_tokens_total") - before) / seconds


def direct_rate(llm: LLM) -> float:
    start = time.perf_counter()
    replies = llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=100))
    return sum(len(reply.token_ids) for reply in replies) / (time.perf_counter() - start)


def main() -> None:
    with demo_server() as url, LLM(warmup=True) as llm:
        rounds = [
            (direct_rate(llm), http_rate(url, False), http_rate(url, True)) for _ in range(ROUNDS)
        ]
    direct, whole, streamed = map(statistics.median, zip(*rounds, strict=True))
    print(f"LLM.generate: {direct:.0f} tokens/s")
    for name, rate in ("whole", whole), ("streamed", streamed):
        print(f"HTTP, {name}: {rate:.0f} tokens/s, {rate / direct:.0%}")


if __name__ == "__main__":
    main()
