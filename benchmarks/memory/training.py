"""Time and peak memory of LoRA steps on one sequence of 256 tokens.

    flashjax synthesize --preset slice DIR
    python benchmarks/memory/training.py DIR

The peak is that of the whole process, with loading and compiling. Linux only.
"""

import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from big_files import peak
from flax import nnx

import flashjax

TOKENS, STEPS = 256, 2


def main(folder: Path) -> None:
    module = flashjax.load(folder)
    flashjax.add_lora(module)
    parts: Any = nnx.split(module, nnx.LoRAParam, ...)
    (graph, adapter, frozen), optimizer = parts, optax.adam(1e-4)

    @jax.jit
    def step(adapter: Any, state: Any, frozen: Any, ids: Any) -> Any:
        loss, gradient = jax.value_and_grad(
            lambda own: -nnx.merge(graph, own, frozen).logprobs(ids).mean()
        )(adapter)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(adapter, updates), state, loss

    ids = np.random.default_rng(0).integers(0, module.config.vocab_size, (1, TOKENS))
    state = optimizer.init(adapter)
    for index in range(STEPS):
        start = time.perf_counter()
        adapter, state, loss = jax.block_until_ready(step(adapter, state, frozen, ids))
        print(
            f"step {index + 1}: loss {loss:.3f} in {time.perf_counter() - start:.0f} s", flush=True
        )
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e9
    print(f"peak {peak():.2f} GB: the checkpoint's {size:.2f} plus {peak() - size:.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
