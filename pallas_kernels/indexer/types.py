"""The operands of the indexer's scoring."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.formats import MaybeQuantized

NEVER_VISIBLE = 2**30  # A group id past the end of any sequence.

type Column = Int32[Array, ""]
type Counts = Int32[Array, " rows"]  # How many of each row's columns have a score.
type Scores = Float32[Array, "rows columns"]
type Winners = tuple[Float32[Array, "rows k"], Int32[Array, "rows k"]]  # Scores and their columns.


class Queries(NamedTuple):
    """One row for each token. The rows of a sequence are adjacent."""

    heads: Float[Array, "rows heads width"]  # MXFP4 values, if the keys are packed.
    weights: Float32[Array, "rows heads"]
    slot: Int32[Array, " rows"]  # The row of the page table.
    visible: Int32[Array, " rows"]  # How many groups the token sees; 0 in padding.
    # Ascending ids of the only blocks to score, then ids of blocks that cannot be seen.
    candidates: Int32[Array, "rows blocks"] | None = None


class PagedKeys(NamedTuple):
    pool: MaybeQuantized  # [pages, groups in a page, width], as MXFP4 or float32.
    page_table: Int32[Array, "slots pages"]


def groups_at(
    columns: Int32[Array, "*rows columns"],
    candidates: Int32[Array, "*rows blocks"] | None,
    block_size: int,
) -> Int32[Array, "*rows columns"]:
    """The group that each column of scores stands for.

    In a full scan that is the column itself. Otherwise columns run through the candidate blocks,
    and those past the last one stand for a group that no token sees.
    """
    if candidates is None:
        return columns
    blocks = jnp.take_along_axis(candidates, columns // block_size, -1, mode="clip")
    inside = columns < candidates.shape[-1] * block_size
    return jnp.where(inside, blocks * block_size + columns % block_size, NEVER_VISIBLE)
