"""Steps on tiles that the native Triton kernels share.

A matmul's input is a tuple: of its values, or of their E4M3 codes and E8M0 scales. With the latter
the matrix unit takes the weights' bytes and scales as they are stored.
"""

import triton
import triton.language as tl

from pallas_kernels import formats

BLOCK = tl.constexpr(formats.BLOCK)
_E4M3_MAX_BITS = tl.constexpr(0x43E00000)
_E2M1_RESCALE = tl.constexpr(formats.E2M1_RESCALE)
_E4M3_RESCALE = tl.constexpr(formats.E4M3_RESCALE)


@triton.jit
def load(rows, first, SIZE: tl.constexpr, END: tl.constexpr):
    """SIZE columns from `first`, of the rows that start at these pointers and have END columns."""
    columns = (tl.arange(0, SIZE) + first)[None, :]
    if END % SIZE == 0:
        values = tl.load(rows[:, None] + columns)
    else:
        values = tl.load(rows[:, None] + columns, columns < END, other=0.0)
    return values


@triton.jit
def load_weights(data, scales, first, SIZE: tl.constexpr, END: tl.constexpr, FORMAT: tl.constexpr):
    """`data` and `scales` point at the first byte of each row."""
    PER_BYTE: tl.constexpr = 2 if FORMAT == "e2m1" else 1
    BLOCKS: tl.constexpr = (END + BLOCK - 1) // BLOCK
    codes = load(data, first // PER_BYTE, SIZE // PER_BYTE, END // PER_BYTE)
    return codes, load(scales, first // BLOCK, SIZE // BLOCK, BLOCKS)


@triton.jit
def load_input(
    x, starts, part_size, limit, first, SIZE: tl.constexpr, END: tl.constexpr, FORM: tl.constexpr
):
    """Columns of a matmul's input, whose rows begin at `starts`. FORM is an `InputForm`."""
    if FORM.is_quantized:
        codes = load(x[0] + starts, first, SIZE, END)
        scales = load(x[1] + starts // BLOCK, first // BLOCK, SIZE // BLOCK, END // BLOCK)
        result = (codes.to(tl.float8e4nv, bitcast=True), scales)
    else:
        values = _sum_parts(x[0] + starts, part_size, first, SIZE, END, FORM.parts)
        if len(x) == 2:
            up = _sum_parts(x[1] + starts, part_size, first, SIZE, END, FORM.parts)
            values = clamped_swiglu(values, up, limit)
        values = values.to(FORM.dtype)
        result = quantize(values, 1e-4) if FORM.rounds else (values,)  # type: ignore[assignment]
    return result


@triton.jit
def _sum_parts(rows, part_size, first, SIZE: tl.constexpr, END: tl.constexpr, PARTS: tl.constexpr):
    total = load(rows, first, SIZE, END)
    for part in tl.static_range(1, PARTS):
        total += load(rows + part * part_size, first, SIZE, END)
    return total


@triton.jit
def clamped_swiglu(gate, up, limit):
    """As `split_k.clamped_swiglu`."""
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return gate * tl.sigmoid(gate) * up


@triton.jit
def quantize(x, LEAST_PEAK: tl.constexpr):
    """To MXFP8, as `formats.FP8_ROWS` does with a LEAST_PEAK of 1e-4."""
    blocks = tl.reshape(x.to(tl.float32), (x.shape[0], x.shape[1] // BLOCK, BLOCK))
    peak = tl.maximum(tl.max(tl.abs(blocks), 2), LEAST_PEAK)
    scales = ((peak.to(tl.int32, bitcast=True) - _E4M3_MAX_BITS + 0x7FFFFF) >> 23) + 127
    codes = (blocks * _power_of_two(254 - scales)[:, :, None]).to(tl.float8e4nv)
    return tl.reshape(codes, x.shape), scales.to(tl.uint8)


@triton.jit
def add_product(total, weights, x, FORMAT: tl.constexpr, FORM: tl.constexpr):
    """`total`, from `zeros`, plus the weights times x. One row of x may stand for all."""
    codes, scales = weights
    TOKENS: tl.constexpr = total.shape[0 if FORM.tokens_left else 1]
    x = [tl.broadcast_to(each, (TOKENS, each.shape[1])) for each in x]
    if len(x) == 2 and FORM.tokens_left:
        total = tl.dot_scaled(x[0], x[1], "e4m3", codes.T, scales, FORMAT, total, fast_math=True)
    elif len(x) == 2:
        total = tl.dot_scaled(codes, scales, FORMAT, x[0].T, x[1], "e4m3", total, fast_math=True)
    elif FORMAT == "e2m1" and x[0].dtype == tl.bfloat16:
        total = tl.dot_scaled(codes, scales, FORMAT, x[0].T, None, "bf16", total, fast_math=True)
    else:
        values = dequantize(codes, scales, FORMAT, FORM.has_fp8).to(x[0].dtype)
        total = tl.dot(values, x[0].T, total, input_precision="ieee")
    return total


@triton.jit
def zeros(TOKENS: tl.constexpr, ROWS: tl.constexpr, FORM: tl.constexpr):
    return tl.zeros((TOKENS, ROWS) if FORM.tokens_left else (ROWS, TOKENS), tl.float32)


@triton.jit
def by_token(total, FORM: tl.constexpr):
    if not FORM.tokens_left:
        total = total.T
    return total


@triton.jit
def dequantize(codes, scales, FORMAT: tl.constexpr, HAS_FP8: tl.constexpr):
    """To float32. Integers go through float16, as in `formats`."""
    if FORMAT == "e2m1":
        both = tl.interleave(codes << 4, codes).to(tl.int8, bitcast=True).to(tl.int16)
        values = _from_half((both << 5) & -0x7200) * _E2M1_RESCALE
    elif HAS_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        widened = codes.to(tl.int8, bitcast=True).to(tl.int16)
        values = _from_half((widened << 7) & ~0x4000) * _E4M3_RESCALE
    blocks = tl.reshape(values, (scales.shape[0], scales.shape[1], BLOCK))
    return tl.reshape(blocks * _power_of_two(scales.to(tl.int32))[:, :, None], values.shape)


@triton.constexpr_function
def alignment(size):
    """Of rows of so many bytes, in an array that JAX has aligned."""
    return min(size & -size, 16)


@triton.jit
def _from_half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _power_of_two(code):
    return (code << 23).to(tl.float32, bitcast=True)
