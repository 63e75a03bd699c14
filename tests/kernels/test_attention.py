"""Sparse attention: every back end against XLA's."""

import jax
import numpy as np
import pytest
from kernel_helpers import assert_agree, both, rope_of

from pallas_kernels.attention import sparse_attention
from pallas_kernels.attention.types import AttentionInput, Groups, Window
from pallas_kernels.backend import Backend
from pallas_kernels.formats import FP4_16, FP8_ROWS
from pallas_kernels.split_k import SplitKPartials

pytestmark = pytest.mark.usefixtures("checked_accesses")


@pytest.mark.parametrize(
    ("tokens", "heads", "width", "dtype", "packed"),
    [(2, 8, 512, "bfloat16", True), (7, 19, 96, "float32", True), (3, 3, 32, "float32", False)],
)
@pytest.mark.slow_if(backend=["pallas", "xla"], tokens=[2, 3])
@pytest.mark.exhaustive_if(backend="triton")  # It takes the Pallas kernel.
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


@pytest.mark.parametrize(("heads", "has_groups"), [(8, True), (3, False)])
@pytest.mark.slow
def test_adjacent_tokens_share_their_window_rows(platform, normal, heads, has_groups, monkeypatch):
    """Windows that slide, as a block of drafts' do; then equal, unrelated, short and empty ones.

    A row with NaN spoils only the tokens that name it.
    """
    monkeypatch.setattr("pallas_kernels.attention.pallas_triton.cores_of", lambda _: 1)
    starts = np.array([3, 4, 5, 6, 9, 9, 9, 10, 30, 2, 40, 42, -19, -18, -21, 7])
    recent = (starts[:, None] + np.arange(21)).clip(-1).astype(np.int32)
    selected = np.random.default_rng(1).integers(-5, 30, (16, 20), np.int32).clip(-1)
    window = Window(normal((2, 25, 32)), normal((16, 32)), recent)
    groups = Groups(normal((5, 6, 32)), selected) if has_groups else None
    queries, launches = SplitKPartials.of(normal((16, heads, 32))), []
    inputs = AttentionInput(queries, rope_of(normal((16, 4))), normal(heads), window, groups)
    assert_agree(*both(sparse_attention, Backend("pallas", platform), inputs), "float32")
    recording = Backend("pallas", platform, record_launch=lambda launch: launches.append(launch))
    jax.eval_shape(lambda inputs: sparse_attention(inputs, recording), inputs)
    assert launches[0].tile.tokens == (2 if has_groups else 4)

    window.rings[0, 2] = window.rings[1, 1] = np.nan
    actual, wanted = both(sparse_attention, Backend("pallas", platform), inputs)
    assert np.flatnonzero(np.isnan(wanted).any((1, 2))).tolist() == [3, 4, 5, 6, 7, 9, 13, 15]
    np.testing.assert_allclose(actual, wanted, atol=1e-5)
