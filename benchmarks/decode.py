"""Decoding at batch 1 on a CPU: its share of read bandwidth, its memory, and what a high
`max_model_len` costs it.

    flashjax synthesize --preset slice DIR
    python benchmarks/decode.py DIR

The ceiling and both limits are measured in turns, so that drift cancels in the ratios.
"""

import os
import resource
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from engines import Engines, step_seconds, submit

from checkpoints_convert.ledger import active

CONTEXT, STEPS = 100, 25


def read_bandwidth(data: np.ndarray) -> float:
    """The best of three passes on every core, in bytes a second."""
    threads, seconds = len(os.sched_getaffinity(0)), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(3):
            start = time.perf_counter()
            list(pool.map(np.max, np.array_split(data, threads)))
            seconds.append(time.perf_counter() - start)
    return data.nbytes / min(seconds)


def main(folder: Path) -> None:
    engines, size = Engines(folder), sum(f.stat().st_size for f in folder.glob("*.safetensors"))
    config = engines.model.config
    longest, short = (
        engines.make(max_model_len=length, enable_prefix_caching=False, decoder_replay="off")
        for length in (config.max_position_embeddings, 4096)
    )
    for _ in range(2):  # The first compiles.
        submit(longest, range(512), 1)
        prefill = step_seconds(longest)
    for engine in longest, short:
        submit(engine, range(300, 300 + CONTEXT), 2 * STEPS)
        engine.step()
        engine.step()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"whole-model prefill: {512 / prefill:.1f} tokens/s")
    print(f"peak memory: {peak / 1e9:.2f} GB, the checkpoint plus {(peak - size) / 1e9:.2f} GB")

    data = np.ones(2**28, np.uint64)
    rounds = [
        (read_bandwidth(data), step_seconds(longest), step_seconds(short)) for _ in range(STEPS)
    ]
    bandwidth, at_longest, at_short = map(statistics.median, zip(*rounds, strict=True))
    read = active(engines.model).output_bytes
    print(
        f"decode: {1 / at_longest:.2f} tokens/s at {read / 1e9:.3f} GB a token, which is "
        f"{read / at_longest / bandwidth:.1%} of {bandwidth / 1e9:.1f} GB/s\n"
        f"a step at max_model_len {config.max_position_embeddings:,} against 4,096: "
        f"{at_longest / at_short:.2f} times"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
