"""How a GPU kernel reads and writes its operands, which it sees whole.

Triton's tiles are powers of two and the model's sizes are not, so an index carries its own mask.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Int32

_NOWHERE = 2**30  # The interpreter writes masked lanes back, unless they are out of range.


class MaskedIndex(NamedTuple):
    """Indices along one axis. Those that are not `inside` are neither read nor written."""

    ids: Int32[Array, "*lanes"]
    inside: Bool[Array, "*lanes"] | None = None

    @classmethod
    def gather(cls, ids: Int32[Array, "*lanes"], inside: Bool[Array, "*lanes"]) -> "MaskedIndex":
        """A gather or scatter index, whose masked lanes may hold any id."""
        return cls(jnp.where(inside, ids, _NOWHERE), inside)

    def plus(self, offset: int | Array) -> "MaskedIndex":
        return MaskedIndex(self.ids + offset, self.inside)


def block_range(index: int | Array, size: int, end: int) -> MaskedIndex:
    """Block `index` of the blocks of `size` that cover `end`. If they divide it, it has no mask."""
    ids = index * size + jnp.arange(size, dtype=jnp.int32)
    return MaskedIndex(ids, ids < end if end % size else None)


def full_range(size: int, least: int = 1) -> MaskedIndex:
    return block_range(0, max(pl.next_power_of_2(size), least), size)


type Axis = MaskedIndex | Array | int  # An array is broadcast against the others' lanes.


def read(ref: Any, *axes: Axis, other: float = 0) -> Array:
    """A masked load. The result has the axes of each `MaskedIndex`."""
    index, mask = locate(ref, axes)
    fill = None if mask is None else jnp.array(other, ref.dtype)
    return triton.load(ref.at[index], mask=mask, other=fill)


def write(ref: Any, *axes: Axis, value: Array) -> None:
    index, mask = locate(ref, axes)
    triton.store(ref.at[index], value.astype(ref.dtype), mask=mask)


def locate(ref: Any, axes: tuple[Axis, ...]) -> tuple[tuple[Array, ...], Array | None]:
    """Every access passes through here, which is where the tests check that it is in range."""
    shape = [size for axis in axes if isinstance(axis, MaskedIndex) for size in axis.ids.shape]
    index, masks, place = [], [], 0

    def spread(lanes: Array) -> Array:
        return lax.broadcast_in_dim(lanes, shape, range(place, place + lanes.ndim))

    for axis in axes:
        if isinstance(axis, MaskedIndex):
            index.append(spread(axis.ids))
            masks += [] if axis.inside is None else [spread(axis.inside)]
            place += axis.ids.ndim
        else:
            index.append(jnp.broadcast_to(jnp.asarray(axis, jnp.int32), shape))
    return tuple(index), functools.reduce(operator.and_, masks) if masks else None
