"""RMSNorm, RoPE, quantising and the KV cache write as one Pallas kernel."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.backend import Backend
from pallas_kernels.formats import MaybeQuantized, QuantizedArray, RowFormat
from pallas_kernels.norm_rope_store.types import NormRopeInput, RowIds, StoredRows
from pallas_kernels.pallas_triton.indexing import block_range, full_range, read, write
from pallas_kernels.pallas_triton.launch import launch
from pallas_kernels.pallas_triton.tile_ops import apply_rope, read_partials
from pallas_kernels.tile_configs import tile_for


def finish(rows: NormRopeInput, backend: Backend) -> Float[Array, "tokens width"]:
    return _launch(rows, jax.ShapeDtypeStruct(rows.raw.shape, rows.raw.dtype), backend)[1]


def store(
    rows: NormRopeInput, row_format: RowFormat, table: MaybeQuantized, ids: RowIds, backend: Backend
) -> StoredRows:
    tokens = rows.raw.shape[0]
    like = jax.tree.map(lambda a: jax.ShapeDtypeStruct((tokens, a.shape[2]), a.dtype), table)
    if ids is None:
        return _launch(rows, like, backend, row_format)[1], table
    table, own = _launch(rows, like, backend, row_format, table, ids)
    return own, table


def _launch(
    rows: NormRopeInput,
    like: Any,
    backend: Backend,
    row_format: RowFormat | None = None,
    table: Any = None,
    ids: RowIds = None,
) -> Any:
    tokens, width = rows.raw.shape
    tile = tile_for(backend, "rows", tokens, (width,), rows.raw.dtype)
    kernel, operands = functools.partial(_kernel, row_format), (table, ids, rows)
    out = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), table), like
    in_place = len(jax.tree.leaves(table))
    return launch("rows", kernel, operands, out, (tokens,), backend, tile=tile, in_place=in_place)


def _kernel(row_format: RowFormat | None, _table: Any, ids: Any, rows: Any, outs: Any) -> None:
    index, (tokens, width), (table, own) = pl.program_id(0), rows.raw.shape, outs
    token, columns = block_range(index, 1, tokens), full_range(width)

    def rounded(x: Array) -> Array:
        return x.astype(rows.raw.dtype).astype(jnp.float32)

    x = read_partials(rows.raw, token, columns).astype(jnp.float32)
    if rows.norm:
        x *= lax.rsqrt((x * x).sum(1, keepdims=True) / width + rows.norm.eps)
        x = rounded(x * read(rows.norm.weight, columns).astype(jnp.float32)[None])
    if rows.rope:
        x = rounded(apply_rope(x, rows.rope, index, width))
    quantized = row_format.quantize(x) if row_format and isinstance(own, QuantizedArray) else x
    stored = jax.tree.leaves(quantized)
    for out, value in zip(jax.tree.leaves(own), stored, strict=True):
        write(out, token, full_range(out.shape[1]), value=value)
    if table is None:
        return

    @pl.when((row := read(ids, index)) >= 0)
    def _() -> None:
        for out, value in zip(jax.tree.leaves(table), stored, strict=True):
            size = jnp.int32(out.shape[1])
            page, offset = lax.div(row, size), lax.rem(row, size)
            write(out, page, offset, full_range(out.shape[2]), value=value.reshape(-1))
