"""The router's top-k: the Pallas kernel against XLA."""

import functools

import numpy as np
import pytest
from kernel_helpers import both

from pallas_kernels.router import route
from pallas_kernels.router.types import Routing

pytestmark = pytest.mark.usefixtures("checked_accesses")


def test_router(pallas, normal):
    logits = np.round(3 * normal((6, 24)))  # With ties.
    logits[2], logits[3, 7] = -200, 200
    flags = np.arange(6) == 4, np.arange(6) != 5
    routing = Routing(logits, np.zeros(24, np.float32), 8 * np.round(normal(24)), *flags)
    choose = functools.partial(route, top_k=5, factor=1.5)
    (topk_ids, topk_weights), (wanted, wanted_weights) = both(choose, pallas, routing)
    np.testing.assert_array_equal(topk_ids, wanted)
    np.testing.assert_allclose(topk_weights, wanted_weights, atol=1e-6)
