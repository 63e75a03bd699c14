"""Batch buckets, and where each data-parallel rank has its rows in a padded array."""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Int32

from flashjax.planning.limits import SchedulerConfig

# Below 64 rows a step is bound by reading the weights, which padding does not add to.
_SMALL = (1, 8, 32)
# From there on no step is padded by over a third. Six rows for each of 64 and of 256 sequences fit
# exactly, and the 2,541 rows of the full checkpoint's replay nearly do.
_FINE = (64, 80, 96, 128, 168, 224, 288, 384, 512, 672, 896, 1152, 1536)
_COARSE = (64, 128, 256, 384)


def buckets(most: int, ratio: int = 2) -> list[int]:
    """Padded sizes to compile for: powers of `ratio`, and a last that just holds `most`."""
    return _up_to(most, (ratio**n for n in itertools.count()))


def coarse_buckets(most: int, ratio: int = 2) -> list[int]:
    """For the sampler and the drafter, which are a small part of a step."""
    if ratio > 2:
        return buckets(most, ratio)
    return _up_to(most, itertools.chain(_SMALL, _COARSE, (2**n for n in itertools.count(9))))


def token_buckets(most: int, ratio: int = 2) -> list[int]:
    """For the layers."""
    if ratio > 2:
        return buckets(most, ratio)
    large = (quarters * 2**n for n in itertools.count(9) for quarters in (4, 5, 6))
    return _up_to(most, itertools.chain(_SMALL, _FINE, large))


def step_buckets(limits: SchedulerConfig, tensor: int) -> list[int]:
    """`token_buckets`, with the large ones rounded up so that a rank's devices divide them."""
    sizes = token_buckets(limits.max_num_batched_tokens, limits.bucket_ratio)
    return sorted({size + -size % tensor if limits.is_large(size) else size for size in sizes})


def _up_to(most: int, sizes: Iterable[int]) -> list[int]:
    below = []
    for size in sizes:
        if size >= most:
            break
        below.append(size)
    return [*below, min(size, 1 << (most - 1).bit_length(), math.ceil(most / 64) * 64)]


def bucket_for(size: int, sizes: Sequence[int]) -> int:
    return sizes[bisect.bisect_left(sizes, size)]


def for_one_rank(indices: Sequence[int], rank: int, ranks: int) -> Int32[np.ndarray, " ranks*n"]:
    """The other ranks get indices that are out of range, so what they write there is dropped."""
    spread = np.full((ranks, len(indices)), 2**30, np.int32)
    spread[rank] = indices
    return spread.reshape(-1)
