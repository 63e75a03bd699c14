"""What speculative decoding gains on the demo's thinking replies, with adaptive verification.

    python benchmarks/engine/speculation.py

Both engines give the same replies. Their runs are interleaved, and each figure is the median.
"""

import statistics
import time

from flashjax import LLM, SamplingParams

BATCHES, REPLIES, RUNS = (1, 8, 32), 64, 5


def tokens_per_second(llm: LLM, batch: int, run: int) -> float:
    """Time whole requests, prefill included. Each run has its own salt, so no prefix is cached."""
    questions = (f"What is {11 + n % 10}*{11 + (n // 10 + run) % 10}?" for n in range(REPLIES))
    prompts = [
        llm.engine.chat_template.render([{"role": "user", "content": q}]).token_ids
        for q in questions
    ]
    params = [
        SamplingParams(seed=n, max_tokens=100, cache_salt=f"{batch} {run}") for n in range(REPLIES)
    ]
    start, tokens = time.perf_counter(), 0
    for first in range(0, REPLIES, batch):
        replies = llm.generate(prompts[first : first + batch], params[first : first + batch])
        tokens += sum(len(reply.token_ids) for reply in replies)
    return tokens / (time.perf_counter() - start)


def main() -> None:
    engines = [
        LLM(num_speculative_tokens=n, language_model_only=True, warmup=True) for n in (None, 0)
    ]
    for batch in BATCHES:
        runs = [[tokens_per_second(llm, batch, run) for llm in engines] for run in range(RUNS)]
        drafted, plain = map(statistics.median, zip(*runs, strict=True))
        print(
            f"batch {batch}: {drafted:,.0f} against {plain:,.0f} tokens/s, "
            f"{drafted / plain:.2f} times"
        )


if __name__ == "__main__":
    main()
