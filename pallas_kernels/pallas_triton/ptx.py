"""The inline PTX that decodes FP4 and FP8 to bfloat16, two elements in each instruction.

Each decoder has a plain twin, which the interpreter runs. The start-up check compares the two over
all their inputs.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental.pallas import triton
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float32, UInt8, UInt16

from pallas_kernels import formats
from pallas_kernels.backend import Backend

RESCALE_BITS = 48
"""MXFP4 comes out divided by 2 to this power, since its scale times 2^126 could overflow.

That is exact for scales from 2^-77 to 2^49. A larger one gives infinities, and a smaller one may
give zeros.
"""
_LARGEST_SCALE = 128 + RESCALE_BITS

# Ampere cannot just multiply bfloat16, so each product has -0 added.
_E8M0 = f"""{{
    .reg .b32 bits, factor, zero;
    mov.b32 zero, 0x80008000;
    mov.b32 factor, {(127 + 126 - RESCALE_BITS) * 0x00800080:#x};
    shl.b32 bits, $1, 7;
    fma.rn.bf16x2 $0, bits, factor, zero;
}}"""
# The integer product has two copies of a code. The mask keeps the sign of one at bit 15 and the
# size of the other at bits 8 to 6, which as bfloat16 is the code's value times 2^-126.
_E2M1 = [
    f"""{{
    .reg .b32 bits, zero;
    mov.b32 zero, 0x80008000;
    shr.u32 bits, $1, {byte};
    and.b32 bits, bits, {0x000F000F << nibble:#x};
    mul.lo.u32 bits, bits, {0x1040 >> nibble:#x};
    and.b32 bits, bits, 0x81c081c0;
    fma.rn.bf16x2 $0, bits, $2, zero;
}}"""
    for byte in (0, 8)
    for nibble in (0, 4)
]
# XLA's Triton would take each element from float16 to bfloat16 with a slow instruction of its own.
_E4M3_CONVERTED = [
    f"""
    cvt.rn.f16x2.e4m3x2 both, codes{pair};
    mov.b32 {{low, high}}, both;
    cvt.f32.f16 first, low;
    cvt.f32.f16 second, high;
    cvt.rn.bf16x2.f32 ${pair}, second, first;"""
    for pair in range(2)
]
_E4M3 = f"""{{
    .reg .b16 codes0, codes1, low, high;
    .reg .b32 both;
    .reg .f32 first, second;
    mov.b32 {{codes0, codes1}}, $2;{"".join(_E4M3_CONVERTED)}
}}"""
# For Ampere. A sign-extended code, shifted and masked, is its value times 2^-120. Adding one to the
# code for NaN carries into bit 11, from which its exponent is filled.
_E4M3_SHIFTED = [
    f"""
    prmt.b32 bits, codes, codes, {selector:#x};
    shl.b32 bits, bits, 4;
    and.b32 bits, bits, 0x87f087f0;
    add.u32 carry, bits, 0x00100010;
    and.b32 carry, carry, 0x08000800;
    mad.lo.u32 bits, carry, 15, bits;
    fma.rn.bf16x2 ${pair}, bits, factor, zero;"""
    for pair, selector in enumerate((0x9180, 0xB3A2))
]
_E4M3_FROM_BITS = f"""{{
    .reg .b32 codes, bits, carry, factor, zero;
    mov.b32 zero, 0x80008000;
    mov.b32 factor, 0x7b807b80;
    mov.b32 codes, $2;{"".join(_E4M3_SHIFTED)}
}}"""


def applies(dtype: DTypeLike, backend: Backend) -> bool:
    return jnp.dtype(dtype) == jnp.bfloat16 and not backend.on_amd


def mxfp4(
    codes: UInt16[Array, "*shape"], scale: UInt16[Array, "*shape"], backend: Backend
) -> list[BFloat16[Array, "*shape"]]:
    """The four E2M1 codes of each element, times its E8M0 scale, over 2^RESCALE_BITS."""
    if backend.on_cpu:
        return mxfp4_twin(codes, scale)
    factor = _inline(_E8M0, [scale])
    return [_inline(ptx, [codes, factor]) for ptx in _E2M1]


def mxfp4_twin(
    codes: UInt16[Array, "*shape"], scale: UInt16[Array, "*shape"]
) -> list[BFloat16[Array, "*shape"]]:
    exponent = jnp.maximum(scale.astype(jnp.int32) - RESCALE_BITS, 0)
    factor = formats.decode_e8m0(jnp.where(scale > _LARGEST_SCALE, 255, exponent))
    values = (formats.e2m1_unscaled(codes.astype(jnp.uint32), index) for index in range(4))
    return [(each * formats.E2M1_RESCALE * factor).astype(jnp.bfloat16) for each in values]


def e4m3(codes: UInt8[Array, "*shape"], backend: Backend) -> BFloat16[Array, "*shape"]:
    if backend.on_cpu:
        return e4m3_twin(codes)
    return _inline(_E4M3 if backend.has_fp8 else _E4M3_FROM_BITS, [codes])


def e4m3_twin(codes: UInt8[Array, "*shape"]) -> BFloat16[Array, "*shape"]:
    return formats.decode_e4m3(codes).astype(jnp.bfloat16)


def multiply_add(
    a: Float32[Array, "*shape"],
    b: Float32[Array, "..."],
    c: Float32[Array, "*shape"],
    backend: Backend,
) -> Float32[Array, "*shape"]:
    """`a * b + c` in one instruction, which XLA's Triton does not make of it."""
    if backend.on_cpu or backend.on_amd:
        return a * b + c
    return _inline("fma.rn.f32 $0, $1, $2, $3;", [a, jnp.broadcast_to(b, a.shape), c], jnp.float32)


def _inline(ptx: str, operands: Sequence[Array], dtype: DTypeLike = jnp.bfloat16) -> Array:
    """Run `ptx` on each register's worth of the operands' elements."""
    pack, result = 4 // operands[0].dtype.itemsize, jax.ShapeDtypeStruct(operands[0].shape, dtype)
    constraints = ",".join(["=r"] * (pack * result.dtype.itemsize // 4) + ["r"] * len(operands))
    return triton.elementwise_inline_asm(
        ptx, args=operands, constraints=constraints, pack=pack, result_shape_dtypes=[result]
    )[0]
