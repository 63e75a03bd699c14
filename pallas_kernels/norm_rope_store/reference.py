"""RMSNorm, RoPE, quantising and the KV cache write in XLA."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from pallas_kernels.backend import Backend
from pallas_kernels.formats import MaybeQuantized, QuantizedArray, RowFormat
from pallas_kernels.norm_rope_store.types import NormRopeInput, RowIds, StoredRows


def finish(rows: NormRopeInput, backend: Backend) -> Float[Array, "tokens width"]:
    return rows.value()


def store(
    rows: NormRopeInput, row_format: RowFormat, table: MaybeQuantized, ids: RowIds, backend: Backend
) -> StoredRows:
    x = rows.value()
    own = row_format.quantize(x) if isinstance(table, QuantizedArray) else x.astype(jnp.float32)
    if ids is None:
        return own, table
    if backend.on_cpu and len(ids) == 1:
        # XLA would turn a scatter of one row into an update for each reader, and copy the table.
        twice = jax.tree.map(lambda array: array.repeat(2, 0), own)
        return own, scatter(table, jnp.append(ids, -1), twice)
    return own, scatter(table, ids, own)


def scatter[T](table: T, ids: Int32[Array, " tokens"], rows: T) -> T:
    """Ids index a table's first two axes, flattened. A row whose id is -1 is dropped."""

    def scatter_one(array: Array, new: Array) -> Array:
        where = jnp.divmod(ids, array.shape[1])
        return array.at[where].set(new, mode="drop", wrap_negative_indices=False)

    return jax.tree.map(scatter_one, table, rows)
