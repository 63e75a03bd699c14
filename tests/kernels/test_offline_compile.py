"""The kernels compile for real GPUs at the full checkpoint's shapes. Their speed is not tested.

`flashjax bench kernels --offline` covers every mix of these; here each GPU gets a share.
"""

import functools

import jax
import pytest

from flashjax.config import RELEASE
from pallas_kernels.backend import Backend
from pallas_kernels.formats import QuantizedArray
from pallas_kernels.moe import routed_experts
from pallas_kernels.moe.types import ExpertWeights
from pallas_kernels.pallas_triton.configs import CORES

pytestmark = pytest.mark.slow
MATMULS = {"fp8_product", "experts_swiglu", "experts_down"}
MULTIPLYING = MATMULS | {"attention", "hyper_products", "indexer_scan", "indexer_candidates"}
OTHERS = {"seam", "rows", "router", "top_k"}


@pytest.mark.parametrize(
    ("target", "tensor", "tokens"),
    [("h100", 1, 4096), ("b200", 8, 1), ("mi300x", 8, 4096), ("mi355x", 1, 1)],
)
@pytest.mark.exhaustive_if(target=["b200", "mi300x", "mi355x"])
def test_every_kernel_of_a_step(target, tensor, tokens):
    from flashjax.bench.kernels.aot import compile_kernels  # Needs the `offline` dependency group.

    rows = list(compile_kernels(RELEASE, [target], [tensor], [tokens]))
    merges = {"attention_merge"} if tokens == 1 else set()
    assert {row["op"] for row in rows} == MULTIPLYING | OTHERS | merges
    for row in rows:
        assert row["fits"], row
        assert row["spill_bytes"] == 0, row
        assert bool(row["matrix_instructions"]) == (row["op"] in MULTIPLYING), row
        if row["op"] in MATMULS:
            assert row["weight_load_bytes"] == 16, row
            assert row["programs"] >= CORES[target], row


def test_the_experts_with_the_most_parts_to_add():
    """One token at TP 8, on the GPU with the most cores."""
    from pallas_kernels.pallas_triton import aot

    array, backend = jax.ShapeDtypeStruct, Backend("pallas", "gpu", "mi300x")
    gate, down = (
        QuantizedArray(
            array((384, out, inner // 8), "uint32"), array((384, out, inner // 32), "uint8")
        )
        for out, inner in [(288, 5120), (5120, 288)]
    )
    _, call = aot.triton_calls(
        functools.partial(routed_experts, limit=10.0, backend=backend),
        *(array((1, 5120), "bfloat16"), array((1, 6), "int32"), array((1, 6), "float32")),
        ExpertWeights(gate, gate, down),
        mesh=aot.abstract_mesh("mi300x"),
    )
    report = aot.compile_call(call, "mi300x")
    assert "7x6x288xf32" in call.shape
    assert (report.spill_bytes, report.weight_load_bytes) == (0, 16)
    assert call.programs >= CORES["mi300x"]
