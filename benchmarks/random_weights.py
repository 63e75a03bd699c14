"""Filling an abstract model with random weights that are made on its device."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from flashjax.checkpoint.manifest import tensor_specs, weights_of
from flashjax.model.transformer import Transformer

_CODE_RMS = 2.9  # Of E2M1's codes, and roughly of the E4M3 codes that are drawn.


def fill_randomly(model: Transformer) -> None:
    """Each product keeps its input's size, so that activations and routing stay ordinary."""
    specs = tensor_specs(model)
    for seed, (variable, (name, *_), spec) in enumerate(list(weights_of(model))):
        mean, spread = 0.0, 1.0
        if spec.dtype == "F8_E8M0":
            weight = specs[name.removesuffix("scale") + "weight"]
            inner = weight.shape[-1] * (2 if weight.dtype == "I8" else 1)
            mean = 126 - round(math.log2(_CODE_RMS * (1 if ".embed." in name else inner**0.5)))
        elif name.endswith(("norm.weight", "_scale", "q_weight", "k_weight")):
            mean, spread = 1, 1 / 8
        elif name.endswith("bias"):
            spread = 1 / 64
        elif len(spec.shape) == 2 and name != "embed.weight":
            spread = spec.shape[1] ** -0.5
        shape = variable.get_value().shape
        variable.set_value(_draw(seed, float(mean), spread, shape, spec.dtype))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _draw(seed: int, mean: float, spread: float, shape: tuple[int, ...], stored: str) -> Array:
    bits = jax.random.bits(jax.random.key(seed, impl="rbg"), shape, jnp.uint32)
    if stored == "I8":
        return bits
    if stored == "F8_E4M3":  # Any sign and mantissa, with a size from 1/2 to 8.
        return ((bits & 0x9F) + 0x30).astype(jnp.uint8)
    if stored == "F8_E8M0":
        return ((bits & 1) + mean).astype(jnp.uint8)
    values = mean + spread * 12**0.5 * (bits / 2.0**32 - 0.5)
    return values.astype(jnp.bfloat16 if stored == "BF16" else jnp.float32)
