"""The operands of the router's top-k."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float32


class Routing(NamedTuple):
    logits: Float32[Array, "tokens experts"]
    bias: Float32[Array, " experts"]  # It affects the top-k ids, but not their weights.
    image_bias: Float32[Array, " experts"]
    in_image: Bool[Array, " tokens"]
    valid: Bool[Array, " tokens"]
