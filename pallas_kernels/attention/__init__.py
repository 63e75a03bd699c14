"""Sparse attention over window rows and selected compressed rows."""

from jaxtyping import Array, Float, Float32

from pallas_kernels.attention.types import Groups, Window
from pallas_kernels.backend import Backend
from pallas_kernels.rope import RopeCosSin
from pallas_kernels.split_k import SplitKPartials


def sparse_attention(
    queries: SplitKPartials,
    rope: RopeCosSin,
    window: Window,
    groups: Groups | None,
    sink: Float32[Array, " heads"],
    backend: Backend,
) -> Float[Array, "tokens heads width"]:
    """Turn the queries, attend, and turn the result back.

    Each row is both key and value. Rows that no id names may hold anything, NaN included.
    """
    return backend.implementation("attention").attend(queries, rope, window, groups, sink, backend)
