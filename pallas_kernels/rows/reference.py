"""Finishing rows in XLA."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.backend import Backend
from pallas_kernels.deferred import Deferred
from pallas_kernels.formats import Packed, RowFormat, Stored
from pallas_kernels.rope import Turn


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Norm:
    weight: Float[Array, " width"]
    eps: float = dataclasses.field(metadata={"static": True})

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        wide, weight = x.astype(jnp.float32), self.weight.astype(jnp.float32)
        return (wide * inverse_rms(wide, self.eps)[..., None] * weight).astype(x.dtype)


def inverse_rms(x: Float32[Array, "*rows width"], eps: float) -> Float32[Array, "*rows"]:
    return lax.rsqrt(jnp.square(x).mean(-1) + eps)


class Rows(NamedTuple):
    """A row for each token, which has yet to be normalised and turned."""

    raw: Deferred
    norm: Norm | None = None
    turn: Turn | None = None

    def value(self) -> Float[Array, "tokens width"]:
        x = self.norm(self.raw.value()) if self.norm else self.raw.value()
        return self.turn(x) if self.turn else x


def finish(rows: Rows, backend: Backend) -> Float[Array, "tokens width"]:
    return rows.value()


def store(
    rows: Rows,
    row_format: RowFormat,
    table: Stored,
    ids: Int32[Array, " tokens"] | None,
    backend: Backend,
) -> tuple[Stored, Stored]:
    own = encode(rows, row_format, table)
    return own, table if ids is None else scatter(table, ids, own)


def encode(rows: Rows, row_format: RowFormat, like: Stored) -> Stored:
    x = rows.value()
    return row_format.quantize(x) if isinstance(like, Packed) else x.astype(jnp.float32)


def scatter[T](table: T, ids: Int32[Array, " tokens"], rows: T) -> T:
    """An id counts through a table's first two axes. A row whose id is -1 is dropped."""

    def scatter_one(array: Array, new: Array) -> Array:
        where = jnp.divmod(ids, array.shape[1])
        return array.at[where].set(new, mode="drop", wrap_negative_indices=False)

    return jax.tree.map(scatter_one, table, rows)
