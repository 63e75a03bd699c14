"""Batch buckets, and where each data-parallel rank has its rows in a padded array."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Int32


def buckets(most: int, ratio: int = 2) -> list[int]:
    """The padded sizes that are compiled: powers of `ratio`, and a last that just holds `most`."""
    last = min(1 << (most - 1).bit_length(), math.ceil(most / 64) * 64)
    return [*(ratio**n for n in range(last.bit_length()) if ratio**n < most), last]


def bucket_for(size: int, sizes: Sequence[int]) -> int:
    return next(bucket for bucket in sizes if bucket >= size)


type RankRows = tuple[int, int]
"""A rank, and a number of rows that belong together."""


def max_rows_per_rank(runs: Iterable[RankRows]) -> int:
    """The most rows that any rank has. All the ranks are padded to one size."""
    totals: Counter[int] = Counter()
    for rank, rows in runs:
        totals[rank] += rows
    return max(totals.values(), default=0)


def row_offsets(runs: Iterable[RankRows], size: int) -> list[int]:
    """Where each run starts, with the ranks end to end and `size` rows for each."""
    starts, filled = [], Counter[int]()
    for rank, rows in runs:
        starts.append(rank * size + filled[rank])
        filled[rank] += rows
    return starts


def fields_by_rank(fields: np.ndarray, ranks: int) -> np.ndarray:
    """From [fields, ranks * rows] to [ranks * fields, rows]."""
    return fields.reshape(len(fields), ranks, -1).swapaxes(0, 1).reshape(ranks * len(fields), -1)


def for_one_rank(indices: Sequence[int], rank: int, ranks: int) -> Int32[np.ndarray, " ranks*n"]:
    """The other ranks get indices that are out of range, so what they write there is dropped."""
    spread = np.full((ranks, len(indices)), 2**30, np.int32)
    spread[rank] = indices
    return spread.reshape(-1)
