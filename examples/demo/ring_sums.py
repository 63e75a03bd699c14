"""The rounding of a GPU mesh's collectives, on one device. The demo is too narrow to split so far.

Each device's part of a sum is rounded to bfloat16, and so is the total after each addition, as in
a ring. No way of adding them rounds more often.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jaxtyping import Array

from flashjax.model import layers, moe, stages
from pallas_kernels.split_k import SplitKPartials


@contextlib.contextmanager
def ring_sums(devices: int) -> Iterator[None]:
    """As under tensor and expert parallelism. Engines that are traced meanwhile are affected."""
    in_float32, whole, experts = (
        layers.Linear.in_float32,
        layers.Linear.__call__,
        moe.Experts.__call__,
    )

    def by_columns(linear: layers.Linear, x: Any, backend: Any) -> Array:
        x = SplitKPartials.of(x).value()
        owner = jnp.arange(x.shape[1]) * devices // x.shape[1]
        return jnp.stack([in_float32(linear, x * (owner == i), backend) for i in range(devices)])

    def attention_output(linear: layers.Linear, x: Any, backend: Any) -> Array:
        is_split = linear.weight.weight_spec.axes[1] == "groups"
        return _ring(by_columns(linear, x, backend)) if is_split else whole(linear, x, backend)

    def shared_parts(linear: layers.Linear, x: Any, backend: Any) -> Array:
        is_split = linear.weight.weight_spec.axes[1] == "shared_width"
        return (by_columns if is_split else in_float32)(linear, x, backend)

    def routed_parts(module: moe.Experts, x: Array, topk: Any, context: Any) -> Array:
        ids, weights = topk
        held = jnp.stack([jnp.where(ids % devices == i, ids, -1) for i in range(devices)])
        return jax.lax.map(lambda own: experts(module, x, (own, weights), context), held)

    jax.clear_caches()
    with (
        mock.patch.object(layers.Linear, "__call__", attention_output),
        mock.patch.object(layers.Linear, "is_overridden", False),  # The others stay as they are.
        mock.patch.object(layers.Linear, "in_float32", shared_parts),
        mock.patch.object(moe.Experts, "__call__", routed_parts),
        mock.patch.object(stages, "sum_for_own_tokens", lambda _, parts: _ring(parts)),
    ):
        yield
    jax.clear_caches()


def _ring(parts: Array) -> Array:
    # XLA may skip a plain conversion's rounding.
    rounded = functools.partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=7)
    total = functools.reduce(lambda a, b: rounded(a + b), rounded(parts.astype(jnp.float32)))
    return total.astype(jnp.bfloat16)
