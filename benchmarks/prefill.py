"""Time to the first token of a 4,096-token prompt: with and without half-model prefill, and for the
next turn of the same conversation.

    flashjax synthesize --preset slice DIR
    python benchmarks/prefill.py DIR
"""

import sys
import time

import numpy as np

from flashjax import LLM, SamplingParams

PROMPT, REPLY, NEXT_MESSAGE = 4096, 4, 24


def first_token_seconds(llm: LLM, prompt: list[int]) -> float:
    start = time.perf_counter()
    llm.generate(prompt, SamplingParams(max_tokens=1))
    return time.perf_counter() - start


def conversation(llm: LLM, length: int) -> tuple[float, float]:
    """Seconds to the first token of each of two turns."""
    tokens = np.random.default_rng(length).integers(300, 30_000, length + NEXT_MESSAGE).tolist()
    cold = first_token_seconds(llm, tokens[:length])
    (reply,) = llm.generate(tokens[:length], SamplingParams(max_tokens=REPLY, ignore_eos=True))
    return cold, first_token_seconds(llm, tokens[:length] + reply.token_ids + tokens[length:])


def main(folder: str) -> None:
    with LLM(folder, max_model_len=2 * PROMPT) as llm:
        conversation(llm, 1024)  # Compiles the same sizes of step.
        exact, next_turn = conversation(llm, PROMPT)
    with LLM(folder, max_model_len=2 * PROMPT, decoder_replay="off") as llm:
        off = first_token_seconds(
            llm, np.random.default_rng(0).integers(300, 30_000, PROMPT).tolist()
        )
    print(
        f"decoder_replay off: {off:.1f} s; exact: {exact:.1f} s, {off / exact:.2f} times sooner\n"
        f"the next turn: {next_turn:.1f} s, {exact / next_turn:.0f} times sooner than the first"
    )


if __name__ == "__main__":
    main(sys.argv[1])
