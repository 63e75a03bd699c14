"""The operands of RMSNorm, RoPE and the write to the KV cache."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.formats import MaybeQuantized
from pallas_kernels.rope import RopeCosSin
from pallas_kernels.split_k import SplitKPartials

type RowIds = Int32[Array, " tokens"] | None  # Where in a table each row goes; None to write none.
type StoredRows = tuple[MaybeQuantized, MaybeQuantized]  # The rows as stored, and the table.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Norm:
    weight: Float[Array, " width"]
    eps: float = dataclasses.field(metadata={"static": True})

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        wide, weight = x.astype(jnp.float32), self.weight.astype(jnp.float32)
        return (wide * inverse_rms(wide, self.eps)[..., None] * weight).astype(x.dtype)


def inverse_rms(x: Float32[Array, "*rows width"], eps: float) -> Float32[Array, "*rows"]:
    return lax.rsqrt(jnp.square(x).mean(-1) + eps)


class NormRopeInput(NamedTuple):
    """A row for each token, with the RMSNorm and the RoPE that are still to be applied to it."""

    raw: SplitKPartials
    norm: Norm | None = None
    rope: RopeCosSin | None = None

    def value(self) -> Float[Array, "tokens width"]:
        x = self.norm(self.raw.value()) if self.norm else self.raw.value()
        return self.rope(x) if self.rope else x
