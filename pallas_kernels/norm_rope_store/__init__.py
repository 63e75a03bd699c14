"""What follows a matmul, row by row: RMSNorm, RoPE, quantising and the KV cache write."""

from jaxtyping import Array, Float

from pallas_kernels.backend import Backend
from pallas_kernels.formats import MaybeQuantized, RowFormat
from pallas_kernels.norm_rope_store.types import NormRopeInput, RowIds, StoredRows


def finish_rows(rows: NormRopeInput, backend: Backend) -> Float[Array, "tokens width"]:
    """Add the split-K partials, normalise and apply RoPE, without storing the rows."""
    return backend.implementation("norm_rope_store").finish(rows, backend)


def store_rows(
    rows: NormRopeInput, row_format: RowFormat, table: MaybeQuantized, ids: RowIds, backend: Backend
) -> StoredRows:
    """The rows as the table holds them, packed or float32; and the table with them at `ids`."""
    return backend.implementation("norm_rope_store").store(rows, row_format, table, ids, backend)
