"""RoPE, which rotates a row's last channels as adjacent pairs."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32


class RopeCosSin(NamedTuple):
    """The cosines and sines of each token's RoPE angles. Call it to apply RoPE."""

    cos: Float32[Array, "tokens pairs"]
    sin: Float32[Array, "tokens pairs"]

    @property
    def inverse(self) -> "RopeCosSin":
        return RopeCosSin(self.cos, -self.sin)

    def __call__(
        self, x: Float[Array, "tokens *heads width"]
    ) -> Float[Array, "tokens *heads width"]:
        width = 2 * self.cos.shape[1]
        cos, sin = (jnp.expand_dims(part, range(1, x.ndim - 1)) for part in self)
        pairs = x[..., -width:].astype(jnp.float32).reshape(*x.shape[:-1], -1, 2)
        a, b = pairs[..., 0], pairs[..., 1]
        rotated = jnp.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(*x.shape[:-1], -1)
        return jnp.concatenate([x[..., :-width], rotated.astype(x.dtype)], -1)
