"""How busy 64 sequences keep a stub device that takes 10 ms a step.

    python benchmarks/engine/device_busy.py [--against CHECKOUT] [NAME=VALUE ...]

They run through `LLM.generate`, and through the real server on loopback, with this process as its
64 streaming clients. An engine option such as `adaptive_verification=False` applies to both.

The device is busy for 10 ms from the start of each step. All other time is idle: what a step takes
beyond 10 ms, and the wait for the host to launch the next. "Inside steps"
also counts what a step takes beyond 10 ms, so if it is much higher, the cores were too slow
for the stub or the host dispatched late. `stub_device.py` says where a step starts and ends.
"""

import asyncio
from collections import defaultdict

import aiohttp
from stub_runs import (
    SAMPLING,
    Job,
    Result,
    line_with,
    next_result,
    parser_for,
    prompts,
    turns,
    worker,
)

SEQUENCES = 64


def through_generate(job: Job) -> Result:
    with worker(job) as process:
        return next_result(process)


async def through_server(job: Job) -> Result:
    async def stream(prompt: list[int]) -> Result:
        body = {"prompt": prompt, "stream": True, **SAMPLING}
        async with session.post(f"{url}/v1/completions", json=body) as reply:
            last = b""
            async for piece in reply.content.iter_any():  # Parsing would take a core's time.
                last = piece
        raise RuntimeError(f"a reply ended before the steps were steady: {last!r}")

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        with worker(job._replace(serves=True)) as process:
            url = line_with(process, "ready at ").partition("ready at ")[2].split()[0]
            work = [asyncio.to_thread(next_result, process), *map(stream, prompts(SEQUENCES))]
            tasks = list(map(asyncio.create_task, work))
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
            return done.pop().result()


def main() -> None:
    arguments = parser_for(__doc__, steps=300, step_ms=10).parse_args()
    results = defaultdict[tuple[str, str, str], list[Result]](list)
    for name, mode, job in turns(arguments, [SEQUENCES]):
        results[name, "LLM.generate", mode].append(through_generate(job))
        results[name, "server", mode].append(asyncio.run(through_server(job)))
    for (name, path, mode), rounds in sorted(results.items()):
        result = Result.median(rounds)
        print(
            f"{f'{name:>5}, ' if arguments.against else ''}{path:>12}, {mode:>9}: "
            f"{result.busy:.1%} busy ({result.inside:.1%} inside steps); a step takes "
            f"{result.wall_ms:.2f} ms, {result.cpu_ms:.2f} ms of the engine thread's CPU time, "
            f"and gives {result.tokens:.1f} tokens for {result.rows:.1f} rows"
        )


if __name__ == "__main__":
    main()
