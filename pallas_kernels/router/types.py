"""The operands of the router's top-k."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float32, Int32


class Routing(NamedTuple):
    logits: Float32[Array, "tokens experts"]
    bias: Float32[Array, " experts"]  # It affects the top-k ids, but not their weights.
    image_bias: Float32[Array, " experts"]
    in_image: Bool[Array, " tokens"]
    valid: Bool[Array, " tokens"]
    # Experts to take in place of the top-k, unless a row has -1. Only the reference can.
    replayed: Int32[Array, "tokens top_k"] | None = None
