"""The expert product in C++, from stacks or straight from the checkpoint's files."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32, UInt8

from pallas_kernels.backend import Backend
from pallas_kernels.cpp.library import call, with_derivative_of
from pallas_kernels.experts import reference
from pallas_kernels.experts.common import ExpertWeights


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MappedExperts:
    """Experts that lie where the files have them, each matrix apart."""

    files: UInt8[Array, "rows columns"]
    # For gate, up and down, the row and column at which its data starts, and its scales.
    places: Int32[Array, "experts 3 2 2"]
    width: int = dataclasses.field(metadata={"static": True})
    # Ask the disk for each chosen expert before its turn. It only costs time if they are cached.
    read_ahead: bool = dataclasses.field(metadata={"static": True})


def packed_experts(
    x: Float[Array, "tokens hidden"],
    chosen: Int32[Array, "tokens active"],
    gates: Float32[Array, "tokens active"],
    weights: ExpertWeights | MappedExperts,
    limit: float,
    backend: Backend,
) -> Float32[Array, "tokens hidden"]:
    def run(name: str, x: Array, *operands: Array, **attributes: Any) -> Array:
        x = x.astype(jnp.float32)
        return call(name, backend, x.shape, x, *operands, limit=np.float32(limit), **attributes)

    if isinstance(weights, MappedExperts):
        operands = x, chosen, gates, weights.files, weights.places
        return run("mapped_experts", *operands, width=weights.width, read_ahead=weights.read_ahead)
    plain = functools.partial(reference.packed_experts, limit=limit)
    product = with_derivative_of(plain, lambda *inputs: run("experts", *jax.tree.leaves(inputs)))
    return product(x, chosen, gates, weights)
