"""How many of the router's picks the device serves, once its hot experts have followed them.

    python benchmarks/engine/hot_experts.py tests/data/tiny

It writes a model like that one with the full checkpoint's 384 experts and top 6. In each layer the
router is biased until a random fifth of them take 70% of the picks. The engine starts with no
counts and a share of 0.2, decodes 500 tokens, and is measured over the next 100.
"""

import contextlib
import dataclasses
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np

from checkpoints_convert.synthesize import write_random_checkpoint
from flashjax import SamplingParams
from flashjax.checkpoint.config_file import read_config
from flashjax.config import RELEASE
from flashjax.engine.core import Engine
from flashjax.engine.loader import Loader
from flashjax.engine.request import Request
from flashjax.options import Options

SHARE, SKEW, LEARNING, MEASURED = 0.2, 0.7, 500, 100
OPTIONS = Options(
    experts="host",
    device_expert_share=SHARE,
    num_speculative_tokens=0,
    language_model_only=True,
    max_model_len=1024,
    max_num_seqs=1,
)


class Result(NamedTuple):
    favoured: float  # The share of the picks that the fifth took.
    at_first: float  # The share that the device served, over the first 16 tokens.
    learnt: float
    swaps: int


@contextlib.contextmanager
def decoding(loader: Loader) -> Iterator[tuple[Any, Any]]:
    """A new engine's hot experts, and a function that decodes and gives the device's share."""
    with contextlib.closing(Engine.from_options(loader, OPTIONS)) as engine:
        hot = cast(Any, engine.runner).host_experts.hot
        engine.add_requests([Request([5], SamplingParams(), OPTIONS.max_model_len or 0, seed=0)])

        def decode(tokens: int) -> float:
            picks, hits = hot.num_picks, hot.num_hits
            for _ in range(tokens):
                engine.step()
            return float((hot.num_hits - hits) / (hot.num_picks - picks))

        yield hot, decode


def measure(like: Path, folder: Path) -> Result:
    experts, top_k = RELEASE.n_routed_experts, RELEASE.num_experts_per_tok
    config = read_config(like / "config.json")
    config = dataclasses.replace(config, n_routed_experts=experts, num_experts_per_tok=top_k)
    write_random_checkpoint(config, folder, like / "tokenizer.json")
    loader = Loader.from_checkpoint(folder, OPTIONS, keeps_counts=False)
    rng = np.random.default_rng(0)
    gates = [moe.gate for moe in loader.read().moe_layers().values()]
    favoured = np.array([rng.permutation(experts) < SHARE * experts - 1 for _ in gates])

    def shares(hot: Any) -> np.ndarray:
        counts = np.array([hot.counts.by_layer[layer] for layer in range(len(gates))])
        return (counts * favoured).sum(1) / counts.sum(1)

    bias = np.full(len(gates), 0.5)
    for step in 0.25 / 2 ** np.arange(7):  # A bisection for each layer.
        for gate, own, size in zip(gates, favoured, bias, strict=True):
            gate.bias.set_value(jnp.asarray(own * size, jnp.float32))
        with decoding(loader) as (hot, decode):
            decode(MEASURED)
            bias += np.where(shares(hot) < SKEW, step, -step)
    with decoding(loader) as (hot, decode):
        at_first = decode(17)
        decode(LEARNING - 17)
        learnt = decode(MEASURED)
        return Result(float(shares(hot).mean()), at_first, learnt, hot.num_swaps)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        result = measure(Path(sys.argv[1]), Path(scratch))
    print(
        f"a fifth of the experts took {result.favoured:.1%} of the picks; the device served "
        f"{result.at_first:.1%} at first and {result.learnt:.1%} after {LEARNING} tokens, "
        f"with {result.swaps} swaps"
    )
