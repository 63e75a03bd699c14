"""Batch buckets, and where each data-parallel rank has its rows in a padded array."""

import bisect
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int32


def buckets(most: int, ratio: int = 2) -> list[int]:
    """The padded sizes that are compiled: powers of `ratio`, and a last that just holds `most`."""
    last = min(1 << (most - 1).bit_length(), math.ceil(most / 64) * 64)
    return [*(ratio**n for n in range(last.bit_length()) if ratio**n < most), last]


def token_buckets(most: int, ratio: int = 2) -> list[int]:
    return buckets(most, ratio)


def bucket_for(size: int, sizes: Sequence[int]) -> int:
    return sizes[bisect.bisect_left(sizes, size)]


def for_one_rank(indices: Sequence[int], rank: int, ranks: int) -> Int32[np.ndarray, " ranks*n"]:
    """The other ranks get indices that are out of range, so what they write there is dropped."""
    spread = np.full((ranks, len(indices)), 2**30, np.int32)
    spread[rank] = indices
    return spread.reshape(-1)
