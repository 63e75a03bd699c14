"""The operands and results of a hyper-connection."""

from typing import NamedTuple

from jaxtyping import Array, Float, Float32


class HyperWeights(NamedTuple):
    fn: Float32[Array, "mixes copies*hidden"]
    base: Float32[Array, " mixes"]
    scale: Float32[Array, " 3"]


class HyperSettings(NamedTuple):
    norm_eps: float
    eps: float
    sinkhorn_iters: int


class Mixes(NamedTuple):
    pre: Float32[Array, "tokens copies"]  # For the next sublayer, not this one.
    post: Float32[Array, "tokens copies"]
    comb: Float32[Array, "tokens source target"]


class HyperConnectionOutput(NamedTuple):
    residual: Float[Array, "tokens copies hidden"]
    pre: Float32[Array, "tokens copies"]
    input: Float[Array, "tokens hidden"]  # The next sublayer's.
