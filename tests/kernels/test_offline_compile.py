"""The kernels compile for real GPUs at the full checkpoint's shapes, and their instructions count.

`flashjax bench kernels --offline` covers every mix of these; here each GPU gets a share. They need
the `offline` dependency group, and a process whose JAX has only a CPU.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pallas_kernels.gpus import GPUS
from pallas_kernels.instruction_counts import COUNTS

pytestmark = pytest.mark.slow
MATMULS = {"fp8_product", "experts_swiglu", "experts_down"}
SCORING = {"indexer_scan", "indexer_mixed", "indexer_candidates"}
MULTIPLYING = MATMULS | SCORING | {"attention", "hyper_products"}


def python(*arguments):
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("XLA_", "JAX_"))}
    done = subprocess.run([sys.executable, *arguments], env=plain, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


def compiled(*flags):
    return json.loads(python("-m", "flashjax", "bench", "kernels", "--offline", "--json", *flags))


@pytest.mark.parametrize(
    ("target", "tensor", "tokens"),
    [
        *[("h100", 8, 4096), ("b200", 4, 1), ("mi300x", 8, 4096), ("mi355x", 4, 1)],
        *[("a100", 8, 4096), ("rtx4090", 1, 1), ("rtx6000", 8, 64), ("gb10", 1, 4096)],
    ],
)
@pytest.mark.exhaustive_if(target=[name for name in GPUS if name != "h100"])
def test_every_kernel_of_a_step(target, tensor, tokens):
    kernels = "pallas" if target == "h100" else "auto"
    rows = compiled(
        f"--target={target}", f"-tp={tensor}", f"--batch-size={tokens}", f"--kernels={kernels}"
    )
    rows = [row for row in rows if row["default"]]
    names = {row["op"] for row in rows}
    assert names >= MULTIPLYING - {"indexer_scan"} | {"seam", "rows", "router", "top_k"}
    for row in rows:
        assert row["fits"], row
        assert row["spill_bytes"] == 0, row
        assert bool(row["matrix_instructions"]) == (row["op"] in MULTIPLYING), row
        if row["op"] in MATMULS and target == "h100":
            assert row["weight_load_bytes"] == 16, row
            assert row["programs"] >= GPUS[target].cores, row


@pytest.mark.parametrize(("target", "most"), [("h100", 4), ("b200", 1.5), ("mi355x", 1.5)])
@pytest.mark.parametrize("tensor", [1, 8])
@pytest.mark.exhaustive_if(tensor=1)
def test_the_experts_leave_time_to_read_their_weights(target, most, tensor):
    kernels = "pallas" if target == "h100" else "triton"
    rows = compiled("experts", f"--target={target}", f"-tp={tensor}", f"--kernels={kernels}")
    assert [row["op"] for row in rows] == ["experts_swiglu", "experts_down"] * 2
    for row in rows:
        assert row["default"], row
        assert most / 8 < row["instructions_per_weight"] <= most, row


@pytest.mark.parametrize(("tensor", "tokens"), [(2, 1), (4, 2560)])
def test_the_experts_fit_a_gpu_with_little_shared_memory(tensor, tokens):
    sizes = f"-tp={tensor}", f"--batch-size={tokens}"
    rows = compiled("experts", "--target=rtx4090", "--kernels=pallas", *sizes)
    assert [(row["fits"], row["spill_bytes"]) for row in rows] == [(True, 0)] * 2


@pytest.mark.parametrize("target", ["h100", "b200", "mi355x"])
@pytest.mark.exhaustive_if(target=["b200", "mi355x"])
def test_selection_in_a_long_prompt_takes_100_instructions_a_score(target):
    rows = compiled("indexer", f"--target={target}", "-tp=8", "--batch-size=4096")
    rows = [row for row in rows if row["default"]]
    long_span = rows[[row["op"] for row in rows].index("indexer_scan") :]
    long_span = [row for row in long_span if row["op"] != "indexer_mixed"]
    assert {row["op"] for row in long_span} == {"indexer_scan", "run_maxima", "top_k"}
    assert 50 < sum(row["instructions_per_weight"] for row in long_span) <= 100


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.exhaustive
def test_the_plan_has_the_kernels_counts(target):
    script = Path(__file__).parents[2] / "benchmarks/aot/instructions.py"
    counted = json.loads(python(script, target))[target]
    np.testing.assert_allclose(np.hstack(COUNTS[target]), np.hstack(counted), rtol=0.1)


@pytest.mark.parametrize("target", ["h100", "a100"])
def test_the_check_of_the_ptx_compiles(target):
    script = f"""
import jax
from pallas_kernels.backend import Backend
from pallas_kernels.offline.devices import absent_gpus, lowering_for
from pallas_kernels.pallas_triton.ptx_check import count_mismatches
there = jax.sharding.SingleDeviceSharding(absent_gpus("{target}")[0])
with lowering_for("{target}"):
    check = jax.jit(count_mismatches, static_argnums=0, out_shardings=there)
    print(check.lower(Backend("pallas", "gpu", "{target}")).compile().as_text())
"""
    assert python("-c", script).count("xla.gpu.triton") == 2
