"""The kernels compile for real GPUs at the release's shapes. This shows nothing of their speed.

`flashjax bench kernels --offline` covers every mix of these; here each GPU gets a share.
"""

import pytest

from flashjax.config import RELEASE
from pallas_kernels.tiles import CORES

pytestmark = pytest.mark.slow
PRODUCTS = {"fp8_product", "experts_swiglu", "experts_down"}
MULTIPLYING = PRODUCTS | {"attention", "hyper_products", "indexer_scan", "indexer_candidates"}
OTHERS = {"seam", "rows", "router", "top_k"}


@pytest.mark.parametrize(
    ("target", "tensor", "tokens"),
    [("h100", 1, 4096), ("b200", 8, 1), ("mi300x", 8, 4096), ("mi355x", 1, 1)],
)
def test_every_kernel_of_a_step(target, tensor, tokens):
    from flashjax.bench.offline import compile_kernels  # Needs the `offline` dependency group.

    rows = list(compile_kernels(RELEASE, [target], [tensor], [tokens]))
    merges = {"attention_merge"} if tokens == 1 else set()
    assert {row["op"] for row in rows} == MULTIPLYING | OTHERS | merges
    for row in rows:
        assert row["fits"], row
        assert row["spill_bytes"] == 0, row
        assert bool(row["matrix_instructions"]) == (row["op"] in MULTIPLYING), row
        if row["op"] in PRODUCTS:
            assert row["weight_load_bytes"] == 16, row
            assert row["programs"] >= CORES[target], row
