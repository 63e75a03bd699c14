"""Time to the first token of a 4,096-token prompt: with and without half-model prefill, and for the
next turn of the same conversation.

    flashjax synthesize --preset slice DIR
    python benchmarks/engine/prefill.py DIR

The two engines' steps are interleaved, so that drift cancels in the ratio.
"""

import sys
from pathlib import Path

import numpy as np
from engines import Engines, step_seconds, submit

from flashjax.engine.core import Engine

PROMPT, REPLY, NEXT_MESSAGE = 4096, 4, 24


def first_token_seconds(engines: list[Engine], prompt: list[int]) -> list[float]:
    requests, seconds = [submit(engine, prompt, 1) for engine in engines], [0.0] * len(engines)
    while unfinished := [i for i, request in enumerate(requests) if not request.finish_reason]:
        for index in unfinished:
            seconds[index] += step_seconds(engines[index])
    return seconds


def conversation(engines: list[Engine], length: int) -> list[float]:
    """Seconds to the first token for each engine, and then to the next turn's for the first."""
    tokens = np.random.default_rng(length).integers(300, 30_000, length + NEXT_MESSAGE).tolist()
    cold = first_token_seconds(engines, tokens[:length])
    turn = submit(engines[0], tokens[:length], REPLY)
    while not turn.finish_reason:
        engines[0].step()
    return cold + first_token_seconds(
        engines[:1], tokens[:length] + turn.token_ids + tokens[length:]
    )


def main(folder: Path) -> None:
    make = Engines(folder).make
    engines = [make(max_model_len=2 * PROMPT, decoder_replay=mode) for mode in ("exact", "off")]
    conversation(engines[:1], 1024)  # Compiles the same batch buckets, for both.
    exact, off, next_turn = conversation(engines, PROMPT)
    print(
        f"decoder_replay off: {off:.1f} s; exact: {exact:.1f} s, {off / exact:.2f} times sooner\n"
        f"the next turn: {next_turn:.1f} s, {exact / next_turn:.0f} times sooner than the first"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
