"""The operands and results of a hyper-connection."""

import dataclasses
from typing import NamedTuple

import jax
from jaxtyping import Array, Bool, Float32

from pallas_kernels.norm_rope_store.types import Norm
from pallas_kernels.shapes import CopyWeights, Hidden, Residual


class HyperWeights(NamedTuple):
    fn: Float32[Array, "mixes copies*hidden"]
    base: Float32[Array, " mixes"]
    scale: Float32[Array, " 3"]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class HyperSettings:
    norm_eps: float
    eps: float
    sinkhorn_iters: int


class HyperConnectionInput(NamedTuple):
    residual: Residual
    output: Hidden  # Of the sublayer that has just run.
    weights: HyperWeights
    settings: HyperSettings
    norm: Norm  # The next sublayer's input norm.
    valid: Bool[Array, " tokens"]


class HyperConnectionOutput(NamedTuple):
    residual: Residual
    pre: CopyWeights
    input: Hidden  # The next sublayer's input.
