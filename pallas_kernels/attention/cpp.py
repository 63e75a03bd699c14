"""Attention in C++, which reads the KV cache's rows in place."""

import jax.numpy as jnp

from pallas_kernels.attention.types import AttentionInput, Groups
from pallas_kernels.backend import Backend
from pallas_kernels.cpp.library import call, data_and_scale
from pallas_kernels.shapes import Heads


def attend(inputs: AttentionInput, backend: Backend) -> Heads:
    queries, rope, sink, window, groups = inputs
    tokens, _, width = queries.shape
    no_rows = jnp.zeros((0, width), jnp.float32)
    pool, selected = groups or Groups(no_rows, jnp.zeros((tokens, 0), jnp.int32))
    tables = window.rings, no_rows if window.own is None else window.own, pool
    rows = (array for table in tables for array in data_and_scale(table))
    # Keep the shape that the query matmul gave, or XLA would copy it.
    flat = queries.value().astype(jnp.float32).reshape(tokens, -1)
    operands = flat, *rope, sink, window.ids, selected, *rows
    out = call("attention", backend, flat.shape, *operands, in_place=True)
    return out.reshape(queries.shape).astype(queries.dtype)
