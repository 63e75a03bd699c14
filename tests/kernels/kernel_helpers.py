"""Operands and comparisons that the kernel tests share."""

import functools
import shutil

import jax
import numpy as np
import pytest

from pallas_kernels.backend import Backend
from pallas_kernels.cpp import library
from pallas_kernels.formats import QuantizedArray
from pallas_kernels.rope import RopeCosSin

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2}
INSTRUCTION_SETS = [
    *("portable", "neon", "avx2", "avx_vnni"),
    *("avx512", "avx512_vnni", "avx512_bf16", "amx"),
]
needs_cpp = pytest.mark.skipif(
    not shutil.which("c++") or jax.default_backend() != "cpu", reason="needs a CPU and a compiler"
)


def rounding_backend(instruction_set, rounds_from=0):
    if instruction_set not in library.instruction_sets():
        pytest.skip("this CPU lacks them")
    return Backend("cpp", "cpu", instruction_set, rounds_from=rounds_from)


def random_mxfp4(rng, shape, exponent):
    """Packed rows, and their values."""
    codes = rng.integers(0, 16, shape, np.uint8)
    scale = rng.integers(exponent + 126, exponent + 129, (*shape[:-1], shape[-1] // 32), np.uint8)
    data = (codes[..., ::2] | codes[..., 1::2] << 4).view(np.uint32)
    return QuantizedArray(data, scale), E2M1[codes] * 2.0 ** (scale.repeat(32, -1) - 127.0)


def relative_error(actual, wanted):
    return np.abs(np.asarray(actual, np.float64) - wanted).max() / np.abs(wanted).max()


def both(function, backend, *operands):
    """The results of the back end and of XLA."""
    backends = backend, Backend("xla", backend.platform)
    return [jax.jit(functools.partial(function, backend=each))(*operands) for each in backends]


def assert_agree(actual, wanted, dtype):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert relative_error(a, np.asarray(b, float)) < TOLERANCES[dtype]


def rope_of(angles):
    return RopeCosSin(np.cos(angles), np.sin(angles))
