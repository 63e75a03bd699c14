"""Host arrays that a CPU device uses without copying them."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

_ALIGNMENT = 64


def aligned(
    allocate: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: DTypeLike = np.uint8
) -> np.ndarray:
    """`allocate` is `np.zeros` or `np.empty`."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    flat = allocate(size + _ALIGNMENT, np.uint8)
    return flat[-flat.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
