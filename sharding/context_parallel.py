"""Context parallelism: which of a large step's tokens each device of a rank has.

The tokens are dealt out in short stripes. A later token of a prompt has more keys to score, and a
step's padding and its decoding rows lie at its two ends, so this gives each device a like share of
each. Where a step is not split, every function here returns what it is given.
"""

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int32

from pallas_kernels.backend import largest_divisor
from sharding.mesh import ByToken, DeviceMesh, per_rank
from sharding.parallel_config import TENSOR, ParallelConfig

# A sequence's drafts read the same keys, so a stripe is long enough to keep most of them together.
_LONGEST_STRIPE, _FEWEST_STRIPES = 16, 4


def own_tokens[T](parallel: ParallelConfig, rows: T) -> T:
    """This device's part of all the step's rows."""
    return own_part(parallel, by_device(parallel, rows))


def all_tokens[T](parallel: ParallelConfig, own: T) -> T:
    """The inverse of `own_tokens`: an all-gather, after which the rows are in the step's order."""
    if (parts := parallel.parts("tokens")) == 1:
        return own

    def in_order(rows: Array) -> Array:
        stripes = rows.reshape(parts, -1, _stripe(len(rows) // parts), *rows.shape[1:])
        return stripes.swapaxes(0, 1).reshape(rows.shape)

    return jax.tree.map(in_order, all_parts(parallel, own))


def by_device[T](parallel: ParallelConfig, rows: T) -> T:
    """Reorder all the step's rows, so that the devices' parts lie end to end."""
    if (parts := parallel.parts("tokens")) == 1:
        return rows

    def reordered(rows: Array) -> Array:
        stripes = rows.reshape(-1, parts, _stripe(len(rows) // parts), *rows.shape[1:])
        return stripes.swapaxes(0, 1).reshape(rows.shape)

    return jax.tree.map(reordered, rows)


def all_parts[T](parallel: ParallelConfig, own: T) -> T:
    """The devices' parts end to end, for work to which their order does not matter."""
    return lax.all_gather(own, TENSOR, tiled=True) if parallel.parts("tokens") > 1 else own


def own_part[T](parallel: ParallelConfig, rows: T) -> T:
    """The inverse of `all_parts`."""
    if (parts := parallel.parts("tokens")) == 1:
        return rows
    return jax.tree.map(lambda a: a.reshape(parts, -1, *a.shape[1:])[lax.axis_index(TENSOR)], rows)


def places(parallel: ParallelConfig, tokens: int, room: int) -> Int32[np.ndarray, " tokens"]:
    """Where each token is among the devices' parts, once each is padded to `room` rows."""
    order = np.argsort(by_device(parallel, np.arange(tokens)))
    device, row = np.divmod(order, tokens // parallel.parts("tokens"))
    return (device * room + row).astype(np.int32)


def joined[T](mesh: DeviceMesh, arrays: T) -> T:
    """`all_tokens`, for arrays outside a step's functions."""
    if mesh.parallel.parts("tokens") == 1:
        return arrays
    return _join_tokens(mesh, ByToken(arrays), parallel=mesh.parallel)


@per_rank()
def _join_tokens(own: ByToken, parallel: ParallelConfig) -> object:
    return all_tokens(parallel, own.value)


def _stripe(own: int) -> int:
    return largest_divisor(own, min(own // _FEWEST_STRIPES, _LONGEST_STRIPE))
