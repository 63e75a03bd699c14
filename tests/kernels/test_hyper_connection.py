"""Hyper-connections: every back end against XLA's."""

import jax.numpy as jnp
import numpy as np
import pytest
from kernel_helpers import assert_agree, both

from pallas_kernels.hyper_connection import hyper_connection
from pallas_kernels.hyper_connection.types import HyperConnectionInput, HyperSettings, HyperWeights
from pallas_kernels.norm_rope_store.types import Norm

pytestmark = pytest.mark.usefixtures("checked_accesses")


@pytest.mark.parametrize(
    ("tokens", "copies", "hidden", "dtype"), [(2, 4, 1056, "bfloat16"), (19, 3, 96, "float32")]
)
@pytest.mark.slow_if(backend=["pallas", "triton"], dtype="bfloat16")
def test_hyper_connection(backend, normal, tokens, copies, hidden, dtype):
    mixes, settings = copies * (copies + 2), HyperSettings(1e-6, 1e-3, 5)
    weights = HyperWeights(normal((mixes, copies * hidden)) / hidden**0.5, normal(mixes), normal(3))
    residual = jnp.asarray(normal((tokens, copies, hidden)), dtype)
    norm, valid = Norm(normal(hidden), 1e-6), np.arange(tokens) != 1
    output = normal((tokens, hidden))
    inputs = HyperConnectionInput(residual, output, weights, settings, norm, valid)
    actual, wanted = both(hyper_connection, backend, inputs)
    assert_agree(actual, wanted, dtype)
    assert_agree(actual.pre, wanted.pre, "float32")  # `fn` keeps every bit in either type.
    assert not actual.input[1].any()
