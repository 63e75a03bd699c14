"""Sparse attention over window rows and selected compressed rows."""

from pallas_kernels.attention.types import AttentionInput
from pallas_kernels.backend import Backend
from pallas_kernels.shapes import Heads


def sparse_attention(inputs: AttentionInput, backend: Backend) -> Heads:
    """Apply RoPE to the queries, attend, and apply inverse RoPE to the result.

    Each row is both key and value. Rows that no id names may hold anything, NaN included.
    """
    return backend.implementation("attention").attend(inputs, backend)
