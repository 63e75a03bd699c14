"""Test a demo model on fresh conversations, through the engine with its default options.

python -m examples.demo.evaluate [MODEL]
"""

import functools
import json
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import Any

import cyclopts

import flashjax
from examples.demo import tasks
from flashjax import LLM, Completion, SamplingParams
from flashjax.config import ModelConfig
from flashjax.model.transformer import Transformer

type Task = Callable[[Random], tasks.Chat]


def graded_tasks(config: ModelConfig) -> dict[str, Task]:
    # Every word is at least one token, so no chain of windows reaches the code word.
    reach = config.num_hidden_layers * (config.sliding_window - 1) + config.engram_max_ngram_size
    by_name: dict[str, Task] = {task.__name__: task for task in tasks.TASKS}
    return by_name | {"recall": functools.partial(tasks.recall, least_words=reach)}


def attempt(llm: LLM, task: Task, thinking: bool, seed: int) -> tuple[bool, list[Completion]]:
    """Whether every reply of one conversation was exactly right, sampled at temperature 1."""
    chat, right, replies = task(Random(seed)), True, []
    params = SamplingParams(max_tokens=100, seed=seed)
    for turn, wanted in enumerate(chat.messages):
        if wanted["role"] == "assistant":
            replies.append(
                got := llm.chat(chat.messages[:turn], params, thinking, tools=chat.tools)
            )
            right &= got.text == wanted["content"]
            right &= _calls(got.tool_calls) == _calls(wanted.get("tool_calls", []))
    return right, replies


def grade(
    llm: LLM, task: Task, thinking: bool, seeds: range, clients: int = 16
) -> tuple[float, float]:
    """The share of conversations that were right, and a lower bound on the tokens in a step."""
    with ThreadPoolExecutor(clients) as pool:  # The engine batches the threads' requests.
        results = list(pool.map(functools.partial(attempt, llm, task, thinking), seeds))
    replies = [reply for _, replies in results for reply in replies]
    decoded = sum(len(reply.token_ids) - 1 for reply in replies)  # The prefill gives the first.
    # Each step adds one token beyond its drafts, except a last one that ends on a draft.
    steps = decoded - sum(reply.accepted_tokens for reply in replies) + len(replies)
    return sum(right for right, _ in results) / len(results), decoded / steps


def without_compressed_attention(model: str) -> Transformer:
    module = flashjax.load(model)
    for block in module.layers:
        block.attn.compressed = False
    return module


def main(model: str = "demo", /, *, count: int = 200, seed: int | None = None) -> None:
    """Print each task's accuracy.

    Args:
        model: The checkpoint.
        count: Conversations for each figure.
        seed: The first conversation's seed; by default a new one.
    """
    first = secrets.randbelow(2**31) if seed is None else seed
    seeds, blind = range(first, first + count), without_compressed_attention(model)
    graded = graded_tasks(blind.config)
    print(f"seed {first}\n{'task':<16}{'direct':>8}{'thinking':>10}{'tokens a step':>15}")
    with LLM(model) as llm:
        for name, task in graded.items():
            direct, _ = grade(llm, task, False, seeds)
            thinking, rate = grade(llm, task, True, seeds)
            print(f"{name:<16}{direct:>8.1%}{thinking:>10.1%}{rate:>15.2f}", flush=True)
    with LLM(blind) as llm:
        right, _ = grade(llm, graded["recall"], False, seeds)
    print(f"recall with compressed attention off: {right:.1%}")


def _calls(calls: list[dict[str, Any]]) -> list[tuple[str, Any]]:
    return [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls]


if __name__ == "__main__":
    cyclopts.run(main)
