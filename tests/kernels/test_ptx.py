"""The inline PTX against its plain twins, over all their inputs.

Without a GPU, the few instructions that it uses are emulated from their definitions in the PTX ISA.
"""

import dataclasses
import re

import ml_dtypes
import numpy as np
import pytest
from kernel_helpers import E2M1

from flashjax.options import Options
from flashjax.runtime.device import start_jax
from pallas_kernels.backend import Backend
from pallas_kernels.pallas_triton import ptx, ptx_check

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
H100, A100 = (Backend("pallas", "gpu", target) for target in ("h100", "a100"))


def halves(word, dtype):
    return word.view(dtype).reshape(-1, 2).astype(np.float64)


def word_of(pairs, dtype):
    return np.ascontiguousarray(pairs).astype(dtype).view(np.uint32)[:, 0]


def permute(a, b, selector):
    source = np.concatenate([each.view(np.int8).reshape(-1, 4) for each in (a, b)], 1)
    nibbles = [int(selector[0]) >> shift & 15 for shift in (0, 4, 8, 12)]
    chosen = [source[:, n & 7] >> (7 if n & 8 else 0) for n in nibbles]
    return np.stack(chosen, 1).view(np.uint32)[:, 0]


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "shl.b32": np.left_shift,
    "shr.u32": np.right_shift,
    "and.b32": np.bitwise_and,
    "add.u32": np.add,
    "mul.lo.u32": np.multiply,
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "prmt.b32": permute,
    "fma.rn.bf16x2": lambda *abc: word_of(np.add(*_product(*abc)), BF16),
    "cvt.rn.f16x2.e4m3x2": lambda a: word_of(halves(a.astype(np.uint16), E4M3), np.float16),
    "cvt.f32.f16": lambda a: a.astype(np.uint16).view("f2").astype("f4").view(np.uint32),
    "cvt.rn.bf16x2.f32": lambda high, low: word_of(np.stack([low, high], 1).view("f4"), BF16),
}


def _product(a, b, c):
    return halves(a, BF16) * halves(b, BF16), halves(c, BF16)


def emulate(source, operands, dtype=BF16):
    """As `ptx._inline`: the results' registers are numbered first, and then the operands'."""
    words = [np.ascontiguousarray(each).view(np.uint32) for each in operands]
    results = np.dtype(dtype).itemsize // operands[0].itemsize
    registers = {f"${index}": word for index, word in enumerate(words, results)}
    for name, target, given in re.findall(r"^ +(\w[\w.]+) (\{.*\}|\S+), (.*);$", source, re.M):
        values = [
            np.full_like(words[0], int(each, 0)) if each[0].isdigit() else registers[each]
            for each in given.split(", ")
        ]
        with np.errstate(all="ignore"):
            value = INSTRUCTIONS[name](*values)
        if target.startswith("{"):
            registers |= zip(target[1:-1].split(", "), (value & 0xFFFF, value >> 16), strict=True)
        else:
            registers[target] = value
    return np.stack([registers[f"${index}"] for index in range(results)], 1).view(dtype).ravel()


@pytest.fixture
def emulated(monkeypatch):
    monkeypatch.setattr(ptx, "_inline", emulate)


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize("backend", [H100, A100], ids=["converted", "from bits"])
def test_every_pair_of_e4m3_codes(backend):
    codes = np.arange(2**16, dtype=np.uint16).view(np.uint8)
    wanted = codes.view(E4M3).astype(np.float32)
    for actual in ptx.e4m3(codes, backend), ptx.e4m3_twin(codes):
        np.testing.assert_array_equal(np.asarray(actual, np.float32), wanted)


@pytest.mark.usefixtures("emulated")
@pytest.mark.slow
def test_every_four_e2m1_codes_with_every_scale():
    pairs = np.asarray(ptx_check._shuffled(2**24))
    assert np.bincount(pairs).max() == 1
    codes, scales = (pairs & 0xFFFF).astype(np.uint16), (pairs >> 16).astype(np.uint16)
    is_exact = (scales >= 127 - 77) & (scales <= 127 + 49)
    factors = 2.0 ** (np.arange(256) - 127 - ptx.RESCALE_BITS)
    both = zip(ptx.mxfp4(codes, scales, H100), ptx.mxfp4_twin(codes, scales), strict=True)
    for index, (actual, twin) in enumerate(both):
        assert ptx_check._differences(actual, twin) == 0
        wanted = E2M1[codes >> 4 * index & 15] * factors[scales]
        assert (actual.astype(np.float32) == wanted)[is_exact].all()


@pytest.mark.slow
def test_the_start_up_check_counts_wrong_results(monkeypatch):
    monkeypatch.setattr(ptx_check, "_BLOCK", 2**16)  # Few programs, for the interpreter.
    interpreted = Backend("pallas", "cpu")
    monkeypatch.setattr(ptx, "e4m3", lambda codes, backend: ptx.e4m3_twin(codes.clip(1)))
    assert ptx_check.mismatches(interpreted) == 2**8


@pytest.mark.gpu
@pytest.mark.parametrize("as_ampere", [False, True])
def test_on_this_gpu(as_ampere):
    backend = start_jax(Options(kernels="pallas"))
    if backend.on_amd:
        pytest.skip("PTX is NVIDIA's")
    backend = dataclasses.replace(backend, target="a100") if as_ampere else backend
    assert ptx_check.mismatches(backend) == 0
