"""Measuring the host's experts and the link to the device, as an engine starts."""

import math
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np

from flashjax.engine.runner.host_experts.uploads import ExpertUploader
from flashjax.model.transformer import Transformer
from flashjax.planning.experts import bytes_per_expert, group_slots, weights_per_expert
from flashjax.planning.host_speed import HostRates

_LAYERS = 8  # Of the full checkpoint, a token's experts in these outgrow any CPU's cache.
_MANY_TOKENS, _PASSES = 32, 3


def measure_rates(model: Transformer) -> HostRates:
    host = model.expert_host
    assert host is not None
    config, upload = model.config, ExpertUploader(model)
    top_k, size, rng = config.num_experts_per_tok, bytes_per_expert(config), np.random.default_rng()
    layers = range(min(config.num_hidden_layers, _LAYERS))
    ids = rng.choice(config.n_routed_experts, top_k, replace=False).astype(np.int32)
    values = rng.standard_normal((_MANY_TOKENS, config.hidden_size + 2 * top_k), np.float32)
    rows = values.view(np.int32)
    rows[:, config.hidden_size : -top_k] = ids

    def one_token() -> None:
        for layer in layers:
            host.experts.run(layer, rows[:1])

    def one_group() -> None:
        group: Sequence[int] = np.resize(ids, slots := group_slots(config)).tolist()
        jax.block_until_ready(upload(0, group, slots))

    first, read = _seconds(one_token, 1), len(layers) * top_k * size
    again = _seconds(one_token, _PASSES)
    many = _seconds(lambda: host.experts.run(0, rows), _PASSES)
    return HostRates(
        memory_bytes=read / again,
        flops=2 * _MANY_TOKENS * top_k * weights_per_expert(config) / many,
        link_bytes=group_slots(config) * size / _seconds(one_group, _PASSES),
        # Only the first pass can have missed the page cache.
        disk_bytes=read / (first - again) if first > again else math.inf,
        cached_share=host.cached_share,
    )


def _seconds(call: Callable[[], object], passes: int) -> float:
    least = math.inf
    for _ in range(passes):
        start = time.perf_counter()
        call()
        least = min(least, time.perf_counter() - start)
    return least
