"""What a long context costs a decoding step, and what a high `max_model_len` does.

    flashjax synthesize --preset slice DIR
    python benchmarks/engine/context.py DIR

No prompt is run: the KV cache is filled with random rows. The engines' steps are interleaved, so
that drift cancels in the ratios.
"""

import math
import statistics
import sys
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from engines import Engines, step_seconds, submit

from flashjax.cache.serialization import HostKV
from flashjax.engine.core import Engine
from flashjax.engine.request import RemoteKV
from flashjax.engine.runner.kv_copy import KVCopier
from flashjax.engine.runner.model_runner import ModelRunner
from flashjax.engine.step import CopyToHost
from pallas_kernels.formats import MaybeQuantized, QuantizedArray

SHORT, LONG, STEPS = 10_000, 100_000, 40
E4M3_HALF, E8M0_HALF = 0x30, 126


def start_decoding(engine: Engine, context: int) -> None:
    """Leave one request with this many tokens in the KV cache."""
    rng, runner, layout = np.random.default_rng(0), engine.runner, engine.cache_layout
    assert isinstance(runner, ModelRunner)

    def random_rows(rows: Any, scale: int) -> MaybeQuantized:
        codes = rng.integers(0, 256, rows.data.nbytes, np.uint8)
        codes = (codes & 0x9F) + 0x30 if rows.data.dtype == np.uint8 else codes  # Finite FP8.
        data = codes.view(rows.data.dtype).reshape(rows.data.shape)
        return QuantizedArray(jnp.array(data), jnp.full_like(rows.scale, scale))

    cache = runner.cache
    pages = {
        layer: type(pool)(random_rows(pool.kv, E4M3_HALF), random_rows(pool.index_keys, E8M0_HALF))
        for layer, pool in cache.pages.items()
    }
    windows = {layer: random_rows(ring, E8M0_HALF) for layer, ring in cache.windows.items()}
    runner.cache = jax.block_until_ready(cache._replace(pages=pages, windows=windows))
    # As if a prefill worker had sent what the KV cache now holds.
    page_ids = list(range(math.ceil(context / layout.block_size)))
    kv: Future[HostKV] = Future()
    copier = KVCopier(layout, runner.mesh, lambda _: kv)
    copier.read(runner.cache, CopyToHost(0, 0, page_ids, context, 0, op_id=0))
    vocab_size = engine.input_processor.config.vocab_size
    prompt = rng.integers(300, min(30_000, vocab_size), context + 1).tolist()
    state = submit(engine, prompt, 2 * STEPS, kv_import=RemoteKV(kv.result(), 0))
    for _ in range(3):  # These compile.
        engine.step()
    assert len(state.token_ids) == 3


def main(folder: Path) -> None:
    make = Engines(folder).make
    cases = [(SHORT, 2**20), (LONG, 2**20), (100, 2**20), (100, 4096)]
    engines = [make(max_model_len=limit, enable_prefix_caching=False) for _, limit in cases]
    for engine, (context, _) in zip(engines, cases, strict=True):
        start_decoding(engine, context)
    rounds = [list(map(step_seconds, engines)) for _ in range(STEPS)]
    short, long, high, low = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"a step at {LONG:,} tokens: {long / short:.2f} times one at {SHORT:,}\n"
        f"a step at max_model_len {2**20:,}: {high / low:.2f} times one at 4,096"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
