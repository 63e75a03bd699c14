"""Sparse attention: every back end against XLA's."""

import jax
import numpy as np
import pytest
from kernel_helpers import assert_agree, both, rope_of

from pallas_kernels.attention import sparse_attention
from pallas_kernels.attention.types import AttentionInput, Groups, Window
from pallas_kernels.formats import FP4_16, FP8_ROWS
from pallas_kernels.split_k import SplitKPartials

pytestmark = pytest.mark.usefixtures("checked_accesses")


@pytest.mark.parametrize(
    ("tokens", "heads", "width", "dtype", "packed"),
    [(2, 8, 512, "bfloat16", True), (7, 19, 96, "float32", True), (3, 3, 32, "float32", False)],
)
@pytest.mark.slow_if(backend=["pallas", "xla"], tokens=[2, 3])
def test_attention(backend, normal, tokens, heads, width, dtype, packed):
    """Interpreted, the first and the last are split over the rows, and the second is not."""
    rng = np.random.default_rng(1)
    recent = rng.integers(-1, 2 * 20 + tokens, (tokens, 21), np.int32)
    selected = rng.integers(-20, 5 * 6, (tokens, 70), np.int32).clip(-1)
    recent[1] = selected[1] = -1
    rings, own, pool = normal((2, 20, width)), normal((tokens, width)), normal((5, 6, width))
    rings[0, 0] = pool[0, 0] = np.nan
    recent[recent == 0], selected[selected == 0] = -1, -1
    if packed:
        rings, own, pool = jax.jit(
            lambda: (FP8_ROWS.quantize(rings), FP8_ROWS.quantize(own), FP4_16.quantize(pool))
        )()
    queries = SplitKPartials(normal((2, tokens, heads, width)), dtype)
    window, groups = Window(rings, own, recent), Groups(pool, selected)
    inputs = AttentionInput(queries, rope_of(normal((tokens, 12))), normal(heads), window, groups)
    assert_agree(*both(sparse_attention, backend, inputs), dtype)
