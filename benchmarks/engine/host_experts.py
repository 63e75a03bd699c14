"""Decoding with the experts on the host, against the same kernels with the experts on the device.

    flashjax synthesize --preset slice DIR
    python benchmarks/engine/host_experts.py DIR

The device holds no expert for the host's engine. For the hand-off, the router is made to choose
none, so that all else in the two engines' steps is the same. The engines take turns, so that drift
cancels. With a GPU, the two rates are also those of two processors.
"""

import statistics
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from engines import step_seconds, submit

from flashjax.checkpoint.manifest import weights_of
from flashjax.engine.core import Engine
from flashjax.engine.loader import Loader
from flashjax.model.moe import Router
from flashjax.options import Options

PLACES: list[dict[str, Any]] = [
    {"experts": "device"},
    {"experts": "host", "device_expert_share": 0},
]
# A hand-off is a hundredth of a step, which varies by far more, so it takes many more steps.
RATE_STEPS, HAND_OFF_STEPS, WARM_UP = 200, 3000, 8


def decode_steps(loaders: list[Loader], options: list[Options], count: int) -> list[list[float]]:
    """Each engine's seconds for each step of one sequence."""
    engines = list(map(Engine.from_options, loaders, options))
    for engine in engines:
        submit(engine, [300], WARM_UP + count + 1)
    turns = [[step_seconds(engine) for engine in engines] for _ in range(WARM_UP + count)]
    for engine in engines:
        engine.close()
    return [list(own) for own in zip(*turns[WARM_UP:], strict=True)]


def share_dense_weights(first: Loader, second: Loader) -> None:
    """Two copies can differ in speed by more than a hand-off takes."""
    arrays = {weight.names[0]: weight.variable.get_value() for weight in weights_of(first.read())}
    for weight in weights_of(second.read()):
        weight.variable.set_value(arrays[weight.names[0]])


def choose_none(router: Router, *inputs: Any, route: Any = Router.route) -> Any:
    ids, weights = route(router, *inputs)
    return jnp.where(weights < jnp.inf, -1, ids), weights  # XLA cannot drop the router from this.


def main(folder: Path) -> None:
    shared: Any = {"async_scheduling": False, "max_model_len": 4096, "num_speculative_tokens": 0}
    options = [Options(**place, **shared) for place in PLACES]
    loaders = [Loader.from_checkpoint(folder, each, keeps_counts=False) for each in options]
    share_dense_weights(*loaders)
    steps = decode_steps(loaders, options, RATE_STEPS)
    device, host = (1 / statistics.median(own) for own in steps)
    print(f"device: {device:.2f} tokens/s; host: {host:.2f} tokens/s, {host / device:.1%} of that")

    jax.clear_caches()
    with mock.patch.object(Router, "route", choose_none):
        steps = decode_steps(loaders, options, HAND_OFF_STEPS)
    layers = loaders[0].model.config.num_hidden_layers
    extra = [1e6 * (host - device) / layers for device, host in zip(*steps, strict=True)]
    # The median's 95% confidence interval is this many places to each side of it.
    middle, margin = len(extra) // 2, round(0.98 * len(extra) ** 0.5)
    low, median, high = (sorted(extra)[middle + side * margin] for side in (-1, 0, 1))
    print(f"the hand-off: {median:.0f} us a layer; with 95% confidence, {low:.0f} to {high:.0f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
