"""RMSNorm, RoPE, quantising and the KV cache write: the Pallas kernel against XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_helpers import assert_agree, both, rope_of

from pallas_kernels.formats import FP4_16, FP8_ROWS, MXFP4
from pallas_kernels.norm_rope_store import store_rows
from pallas_kernels.norm_rope_store.types import Norm, NormRopeInput
from pallas_kernels.split_k import SplitKPartials

pytestmark = pytest.mark.usefixtures("checked_accesses")


@pytest.mark.parametrize("row_format", [FP8_ROWS, FP4_16, MXFP4], ids=["fp8", "fp4_16", "mxfp4"])
@pytest.mark.slow_if(row_format=[FP4_16, MXFP4])
def test_rows_are_stored_bit_for_bit(pallas, normal, row_format):
    """Multiples of a quarter give many ties, and the rows span many scales."""
    x = np.round(4 * normal((9, 96))) * 2.0 ** np.arange(-24, 12, 4, dtype=np.float32)[:, None]
    table = jax.jit(row_format.quantize)(normal((3, 5, 96)))
    ids = np.array([14, -1, 0, 3, 4, 5, -1, 9, 1], np.int32)
    store = functools.partial(store_rows, row_format=row_format, table=table, ids=ids)
    jax.tree.map(
        np.testing.assert_array_equal, *both(store, pallas, NormRopeInput(SplitKPartials.of(x)))
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.slow_if(dtype="float32")
def test_rows_are_summed_normalised_and_given_rope(pallas, normal, dtype):
    rows = NormRopeInput(
        SplitKPartials(normal((7, 3, 96)), dtype), Norm(normal(96), 1e-6), rope_of(normal((3, 12)))
    )
    table, ids = jnp.array(normal((2, 2, 96))), np.array([3, -1, 0], np.int32)
    store = functools.partial(store_rows, row_format=FP8_ROWS, table=table, ids=ids)
    assert_agree(*both(store, pallas, rows), dtype)
