"""The time that the server's own code takes over a long reply, with no model to hide it.

    python benchmarks/server/long_replies.py

Each token is merged and streamed as the server does it, for a reply and one ten times as long.
"""

import time
from typing import Any

import numpy as np

from flashjax import LLM
from flashjax.engine.output_processor import RequestState
from flashjax.engine.step import RequestOutput
from serving.protocols.chat import ChatHandler
from serving.protocols.served_model import ServedModel
from serving.settings import ServerConfig

LENGTH = 12_000
STOPS = ["\n" * 997 + a + b + "!" for a in "abcdefgh" for b in "abcdefgh"]


def milliseconds(served: ServedModel, tokens: list[int], **fields: Any) -> list[float]:
    handler = ChatHandler(served, {"messages": [{"role": "user", "content": "Hi"}]} | fields)
    (request,) = handler.requests
    handler.states = [state := RequestState(request, served.vocabulary)]
    times = []
    for count, token in enumerate(tokens, 1):
        start, ends = time.perf_counter(), count == len(tokens)
        state.merge(
            RequestOutput(request.id, 0, 0, [token], finish_reason="stop" if ends else None)
        )
        "".join(handler.events())
        times.append(1000 * (time.perf_counter() - start))
    return times


def main() -> None:
    served = ServedModel(LLM().engine, ServerConfig(names=("demo",)))
    word, newline = (served.inputs.encode(text)[0] for text in (" the", "\n"))
    print("| Reply | Tokens | Seconds | Median token, ms | 99th percentile | Slowest |")
    for name, token, fields in [
        ("Words", word, {}),
        ("Newlines, then a word", newline, {}),
        ("Newlines, with 64 stop strings of 1,000 characters", newline, {"stop": STOPS}),
    ]:
        for length in LENGTH, 10 * LENGTH:
            times = milliseconds(served, [word, *[token] * length, word], thinking=False, **fields)
            figures = sum(times) / 1000, *np.percentile(times, [50, 99, 100])
            print(f"| {name} | {length:,} |", " | ".join(f"{each:.3f}" for each in figures), "|")


if __name__ == "__main__":
    main()
