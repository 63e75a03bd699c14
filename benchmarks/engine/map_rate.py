"""`LLM.map` over 100,000 of the demo's prompts: its memory, and its rate against one `generate`.

    python benchmarks/engine/map_rate.py [PROMPTS]

`map` runs before and after `generate`, so that drift cancels. Its memory is that of the first run.
"""

import sys
import time

import psutil

from flashjax import LLM, SamplingParams

PARAMS = SamplingParams(temperature=0, max_tokens=8)


def prompt(index: int) -> str:
    a, b = divmod(index % 441, 21)
    return f"<｜begin▁of▁sentence｜><｜User｜>What is {a}*{b}?<｜Assistant｜></think>"


def main(count: int) -> None:
    llm, process = LLM(warmup=True, num_speculative_tokens=0), psutil.Process()

    def mapped() -> tuple[float, list[int]]:
        start, memory = time.perf_counter(), []
        for index, _ in enumerate(llm.map(map(prompt, range(count)), PARAMS), 1):
            if index % (count // 10) == 0:
                memory.append(process.memory_info().rss // 10**6)
        return count / (time.perf_counter() - start), memory

    (first, memory), start = mapped(), time.perf_counter()
    completions = llm.generate([*map(prompt, range(count))], PARAMS)
    whole, held = count / (time.perf_counter() - start), process.memory_info().rss // 10**6
    del completions
    second, _ = mapped()
    print(f"MB after each tenth of map: {', '.join(map(str, memory))}; after generate: {held}")
    print(f"Prompts a second: map {first:.0f} and {second:.0f}, generate {whole:.0f}")
    print(f"map has {(first + second) / 2 / whole:.1%} of generate's rate")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
