"""Filling an abstract model with random weights that are made on its device."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from checkpoints_convert.synthesize import weight_scale
from flashjax.checkpoint.manifest import tensor_specs, weights_of
from flashjax.model.transformer import Transformer


def fill_randomly(model: Transformer) -> None:
    """Use the scales of `flashjax synthesize`, so that activations and routing stay typical."""
    specs = tensor_specs(model)
    for seed, (variable, (name, *_), spec) in enumerate(list(weights_of(model))):
        offset, divisor = weight_scale(name, specs)
        shape = variable.get_value().shape
        variable.set_value(_draw(seed, float(offset), 1 / divisor, shape, spec.dtype))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _draw(seed: int, mean: float, spread: float, shape: tuple[int, ...], stored: str) -> Array:
    bits = jax.random.bits(jax.random.key(seed, impl="rbg"), shape, jnp.uint32)
    if stored == "I8":
        return bits
    if stored == "F8_E4M3":  # Any sign and mantissa, with a magnitude from 1/2 to 8.
        return ((bits & 0x9F) + 0x30).astype(jnp.uint8)
    if stored == "F8_E8M0":
        return ((bits & 1) + mean).astype(jnp.uint8)
    values = mean + spread * 12**0.5 * (bits / 2.0**32 - 0.5)
    return values.astype(jnp.bfloat16 if stored == "BF16" else jnp.float32)
