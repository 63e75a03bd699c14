"""RoPE's frequencies, with YaRN for the layers that have compressed attention."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from flashjax.config import ModelConfig, Yarn
from pallas_kernels.rope import RopeCosSin


@dataclasses.dataclass(frozen=True)
class Rope:
    """RoPE for the last `width` channels, which it rotates as adjacent pairs."""

    width: int
    theta: float
    yarn: Yarn | None

    @classmethod
    def of(cls, config: ModelConfig, compressed: bool) -> "Rope":
        if compressed:
            return cls(config.qk_rope_head_dim, config.compress_rope_theta, config.rope_scaling)
        return cls(config.qk_rope_head_dim, config.rope_theta, None)

    def frequencies(self) -> Float32[np.ndarray, " pairs"]:
        """Rounded to float32 at each step: at a million positions, the last bit shows."""
        exponents = np.arange(0, self.width, 2, dtype=np.float32) / self.width
        plain: np.ndarray = 1 / (self.theta ** exponents.astype(np.float64)).astype(np.float32)
        if (yarn := self.yarn) is None:
            return plain

        def correction_dim(rotations: float) -> float:
            period = yarn.original_max_position_embeddings / (2 * math.pi * rotations)
            return self.width * math.log(period) / (2 * math.log(self.theta))

        low = max(math.floor(correction_dim(yarn.beta_fast)), 0)
        high = min(math.ceil(correction_dim(yarn.beta_slow)), self.width - 1)
        ramp = (np.arange(len(plain), dtype=np.float32) - low) / max(high - low, 0.001)
        kept = 1 - ramp.clip(0, 1)
        return plain / yarn.factor * (1 - kept) + plain * kept

    def at(self, positions: Int32[Array, " tokens"]) -> RopeCosSin:
        angles = positions.astype(jnp.float32)[:, None] * self.frequencies()
        return RopeCosSin(jnp.cos(angles), jnp.sin(angles))
