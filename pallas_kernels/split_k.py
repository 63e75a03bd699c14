"""A split-K matmul's partial sums, which the next kernel adds. That saves a GPU a launch."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

# Each program of the next matmul reads all the parts, which pays only if they are small.
MOST_PARTS, _MOST_TOKENS = 5, 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SplitKPartials:
    """The sum of `parts`; or with `up`, the SwiGLU of two sums. Then it is rounded to `dtype`."""

    parts: Float[Array, "parts tokens *width"]
    dtype: DTypeLike = dataclasses.field(metadata={"static": True})
    up: Float[Array, "parts tokens *width"] | None = None
    limit: float = dataclasses.field(default=0, metadata={"static": True})

    @classmethod
    def of(cls, x: "Float[Array, 'tokens *width'] | SplitKPartials") -> "SplitKPartials":
        return x if isinstance(x, SplitKPartials) else cls(x[None], x.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts.shape[1:]

    def reshape(self, *shape: int) -> "SplitKPartials":
        return jax.tree.map(lambda parts: parts.reshape(parts.shape[0], *shape), self)

    def value(self) -> Float[Array, "tokens *width"]:
        return self.finish(lambda parts, part: parts[part])

    def if_small(self) -> "SplitKPartials":
        """Keep the parts if they are cheap for a kernel to read, and otherwise add them now."""
        small = len(self.parts) <= MOST_PARTS and self.shape[0] <= _MOST_TOKENS
        return self if small else SplitKPartials.of(self.value())

    def finish(self, take: Any) -> Array:
        """The value, from what `take(parts, index)` gives of each part."""

        def total(parts: Any) -> Array:
            # Written out, since XLA would give a reduction a launch of its own.
            first, *others = (take(parts, part) for part in range(parts.shape[0]))
            return sum(others, first)

        if self.up is None:
            return total(self.parts).astype(self.dtype)
        return clamped_swiglu(total(self.parts), total(self.up), self.limit).astype(self.dtype)


def clamped_swiglu(
    gate: Float32[Array, "*shape"], up: Float32[Array, "*shape"], limit: float
) -> Float32[Array, "*shape"]:
    # A GPU's minimum and maximum would replace a NaN with the limit.
    gate = jnp.where(gate > limit, limit, gate)
    up = jnp.where(up > limit, limit, jnp.where(up < -limit, -limit, up))
    return gate * jax.lax.logistic(gate) * up
