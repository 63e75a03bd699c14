import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from conformance import TINY, expected

import flashjax
from pallas_kernels import formats

FORMATS = {"fp8_e8m0": formats.FP8_ROWS, "fp4_e8m0": formats.MXFP4, "fp4_e4m3": formats.FP4_16}


def assert_same_bits(actual, wanted):
    np.testing.assert_array_equal(np.asarray(actual).view(np.uint8), wanted.view(np.uint8))


@pytest.mark.parametrize("name", FORMATS)
def test_quantisers_match_the_reference_bit_for_bit(name, platform):
    data, row_format = expected("quantizers"), FORMATS[name]
    packed = jax.jit(row_format.quantize)(data[f"{name}.input"])
    assert_same_bits(packed.data, data[f"{name}.bytes"])
    assert_same_bits(packed.scale, data[f"{name}.scale_bytes"])
    values = jax.jit(row_format.dequantize, static_argnums=1)(packed, jnp.float32)
    assert_same_bits(values, data[f"{name}.dequantized"])


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("source", [np.float32, ml_dtypes.bfloat16], ids=["float32", "bfloat16"])
def test_quantisers_follow_their_definition(name, source, platform):
    """bfloat16 inputs are coarse enough to land on many ties."""
    rng, row_format = np.random.default_rng(0), FORMATS[name]
    x = rng.standard_normal((4096, row_format.block)) * 2.0 ** rng.integers(-14, 9, (4096, 1))
    x = x.astype(source).astype(np.float64)
    peak = np.abs(x).max(1, keepdims=True)
    element, limit = ml_dtypes.float4_e2m1fn, 6
    if name == "fp4_e4m3":
        scale = (np.maximum(peak, 6 * 2.0**-9) / 6).astype(ml_dtypes.float8_e4m3fn).astype(float)
    elif name == "fp4_e8m0":
        scale = 2 ** np.ceil(np.log2(peak / 6))
    else:
        element, limit = ml_dtypes.float8_e4m3fn, 448
        scale = 2 ** np.ceil(np.log2(np.maximum(peak, 1e-4) / 448))
    wanted = np.clip(x / scale, -limit, limit).astype(element).astype(float) * scale
    np.testing.assert_array_equal(jax.jit(row_format.round)(x.astype(np.float32)), wanted)


def test_fp4_16_scales_at_and_beside_every_tie(platform):
    scales = expected("quantizers")["table.e4m3"][1:127]
    ties = 3 * (scales[:-1] + scales[1:])
    peaks = np.concatenate([np.nextafter(ties, np.float32(0)), ties, np.nextafter(ties, 2 * ties)])
    packed = jax.jit(formats.FP4_16.quantize)(peaks[:, None].repeat(16, 1))
    assert_same_bits(packed.scale[:, 0], (peaks / np.float32(6)).astype(ml_dtypes.float8_e4m3fn))


def test_decoders_match_the_tables(platform):
    data, codes = expected("quantizers"), np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(jax.jit(formats.decode_e4m3)(codes), data["table.e4m3"])
    np.testing.assert_array_equal(
        jax.jit(formats.decode_e8m0)(codes[1:-1]), data["table.e8m0"][1:-1]
    )
    pairs = jax.jit(formats.decode_e2m1)(codes.view(np.uint32)).reshape(256, 2)
    np.testing.assert_array_equal(pairs, data["table.fp4_pair"])


def test_weights_stay_packed_and_dequantise_to_the_reference():
    data, layer = expected("quantizers"), flashjax.load(TINY).layers[0]
    tiles, stack = layer.attn.wkv.stored, layer.ffn.experts.w1.stored
    assert (tiles.data.dtype, stack.data.dtype) == (np.uint8, np.uint32)
    values = formats.dequantize_tiles(tiles, jnp.float32)
    np.testing.assert_array_equal(values, data["dequantized.layers.0.attn.wkv.weight"])
    values = formats.MXFP4.dequantize(stack, jnp.float32)[0]
    np.testing.assert_array_equal(values, data["dequantized.layers.0.ffn.experts.0.w1.weight"])


@pytest.mark.slow
def test_rounding_passes_the_gradient_straight_through():
    x = jnp.linspace(-3, 3, 32)
    gradient = jax.grad(lambda x: (formats.MXFP4.round(x) * jnp.arange(32)).sum())(x)
    np.testing.assert_array_equal(gradient, np.arange(32))
