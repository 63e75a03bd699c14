"""The weights of the routed experts."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Int32, UInt8


class ExpertWeights(NamedTuple):
    """Stacks of [experts, out, inner] matrices: all `QuantizedArray` as MXFP4, or all float."""

    gate: Any
    up: Any
    down: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MappedExperts:
    """Experts that are read in place from the memory-mapped checkpoint, each matrix apart."""

    files: UInt8[Array, "rows columns"]
    # For gate, up and down, the row and column at which its data starts, and its scales.
    places: Int32[Array, "experts 3 2 2"]
    width: int = dataclasses.field(metadata={"static": True})
