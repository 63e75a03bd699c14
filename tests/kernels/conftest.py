"""Fixtures of the kernel tests.

Their sizes are no powers of two unless they are the full checkpoint's, and each operation's file
checks Pallas's accesses.
"""

import functools

import numpy as np
import pytest

from pallas_kernels.backend import Backend


@pytest.fixture
def normal():
    return functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)


@pytest.fixture(params=["pallas", "triton"])
def gpu_kernels(request, platform):
    if request.param == "triton":
        pytest.importorskip("triton" if platform == "cpu" else "jax_triton")
    return Backend(request.param, platform, "h100" if platform == "cpu" else "")


@pytest.fixture
def pallas(platform):
    """With a real GPU's tiles, so that split-K is used as it would be there."""
    return Backend("pallas", platform, "h100" if platform == "cpu" else "")
