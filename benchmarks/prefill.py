"""Time to the first token of a 4,096-token prompt: with and without half-model prefill, and for the
next turn of the same conversation.

    flashjax synthesize --preset slice DIR
    python benchmarks/prefill.py DIR

The two engines take steps in turns, so that drift cancels in the ratio.
"""

import sys
import time

import numpy as np

from flashjax import LLM, SamplingParams

PROMPT, REPLY, NEXT_MESSAGE = 4096, 4, 24


def first_token_seconds(llms: list[LLM], prompt: list[int]) -> list[float]:
    params, seconds = SamplingParams(max_tokens=1), [0.0] * len(llms)
    requests = [llm._requests.for_reply(prompt, params, "the prompt")[0] for llm in llms]
    for llm, request in zip(llms, requests, strict=True):
        llm._engine.add([request])
    while unfinished := [i for i, request in enumerate(requests) if not request.finish_reason]:
        for index in unfinished:
            start = time.perf_counter()
            llms[index]._engine.step()
            seconds[index] += time.perf_counter() - start
    return seconds


def conversation(llms: list[LLM], length: int) -> list[float]:
    """Seconds to the first token for each engine, and then to the next turn's for the first."""
    tokens = np.random.default_rng(length).integers(300, 30_000, length + NEXT_MESSAGE).tolist()
    cold = first_token_seconds(llms, tokens[:length])
    (reply,) = llms[0].generate(tokens[:length], SamplingParams(max_tokens=REPLY, ignore_eos=True))
    return cold + first_token_seconds(llms[:1], tokens[:length] + reply.token_ids + tokens[length:])


def main(folder: str) -> None:
    llms = [LLM(folder, max_model_len=2 * PROMPT, decoder_replay=mode) for mode in ("exact", "off")]
    conversation(llms[:1], 1024)  # Compiles the same sizes of step, for both.
    exact, off, next_turn = conversation(llms, PROMPT)
    print(
        f"decoder_replay off: {off:.1f} s; exact: {exact:.1f} s, {off / exact:.2f} times sooner\n"
        f"the next turn: {next_turn:.1f} s, {exact / next_turn:.0f} times sooner than the first"
    )


if __name__ == "__main__":
    main(sys.argv[1])
