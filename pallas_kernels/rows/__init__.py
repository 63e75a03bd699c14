"""What follows a product, row by row: norm, RoPE, quantising, and the write to the cache."""

from jaxtyping import Array, Float, Int32

from pallas_kernels.backend import Backend
from pallas_kernels.formats import RowFormat, Stored
from pallas_kernels.rows import gpu, reference
from pallas_kernels.rows.reference import Rows


def finish_rows(rows: Rows, backend: Backend) -> Float[Array, "tokens width"]:
    return gpu.finish(rows, backend) if backend.kernels == "pallas" else rows.value()


def store_rows(
    rows: Rows,
    row_format: RowFormat,
    table: Stored,
    ids: Int32[Array, " tokens"] | None,
    backend: Backend,
) -> tuple[Stored, Stored]:
    """The rows as the table holds them, packed or float32; and the table with them at `ids`."""
    if backend.kernels == "pallas":
        return gpu.store(rows, row_format, table, ids, backend)
    own = reference.encode(rows, row_format, table)
    return own, table if ids is None else reference.scatter(table, ids, own)
