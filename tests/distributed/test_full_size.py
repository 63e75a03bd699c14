"""The full checkpoint's 40 layers, compiled for GPUs that are not there."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_benchmark(*arguments):
    if not (uv := shutil.which("uv") or os.environ.get("UV")) or sys.platform != "linux":
        pytest.skip("needs uv on Linux")
    command = [uv, "run", "--isolated", "--no-project", "--python", sys.executable]
    command += ["--with-editable", ".", "--with-requirements", "benchmarks/aot/full_size.txt"]
    command.append("python")
    if any("mi355x" in each for each in arguments):  # The `offline` group has that plugin.
        command = [sys.executable]
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("XLA_", "JAX_"))}
    done = subprocess.run(
        [*command, *arguments], cwd=ROOT, env=plain, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(done.stdout)


@pytest.mark.slow
def test_the_launches_of_a_decoded_token():
    step = run_benchmark("benchmarks/aot/launches.py")
    assert step["layers_that_reuse_a_selection"] == 30
    assert 10 < step["most_launches"] <= 20
    assert step["most_collectives"] == 2
    # Far less than one weight, or the rows that one token attends to.
    assert step["most_floats_written"] < 640 * 512 / 2
    assert step["command_buffers"] == 4  # Each of the two Engram tables on the host adds one.
    assert not step["outside_command_buffers"]


@pytest.mark.parametrize(("gpu", "tensor"), [("a100", 8), ("b200", 4), ("mi355x", 4)])
@pytest.mark.exhaustive
def test_no_other_gpu_has_more_launches(gpu, tensor):
    step = run_benchmark("benchmarks/aot/launches.py", f"--gpu={gpu}", f"-tp={tensor}")
    assert 10 < step["most_launches"] <= 20


@pytest.mark.exhaustive
def test_a_lora_step_fits_eight_h200():
    step = run_benchmark("benchmarks/aot/lora_step.py")
    assert step["micro_batches"] == [4, 2, 4096]
    assert step["xla_bytes"] <= step["plan_bytes"] <= step["pool_bytes"]


@pytest.mark.exhaustive
def test_the_sampler_has_little_scratch_and_gathers_no_logits():
    for sampler in run_benchmark("benchmarks/aot/sampler.py").values():
        assert sampler["rows"] == 1536
        assert sampler["scratch_bytes"] < 500e6
        assert sampler["most_elements_in_a_collective"] < 1536 * 129_280 / 100
        assert sampler["loops_outside_command_buffers"] <= 1  # That over the top-k's 8 digits.


@pytest.mark.parametrize("kind", ["decode", "verify", "full_batch", "prefill"])
@pytest.mark.parametrize("machine", ["h100_tp", "h100_dp", "b200_tp", "mi355x_tp", "a100_tp"])
@pytest.mark.exhaustive
def test_a_step_fits_and_gathers_only_activations(machine, kind):
    step = run_benchmark("benchmarks/aot/full_size.py", f"{machine}-{kind}")
    assert step["max_model_len"] == 1_048_576
    assert step["xla_bytes"] <= step["plan_bytes"] <= 0.9 * step["gpu_bytes"]
    assert step["step"] != "prefill" or step["plan_bytes"] < 1.05 * step["xla_bytes"]
    assert step["scratch_bytes"] < step["plan_scratch_bytes"]
    assert step["collectives"] >= (2 if kind == "prefill" else 80)  # Its layers share executables.
    assert (step["token_parts"] > 1) == ("-tp" in step["layout"] and step["rows"] > 8)
    # Only tokens' rows are gathered: their inputs, experts, gates and Engram row ids; and if the
    # tokens are split, the compressor's inputs and the new rows of the KV cache, with their scales.
    parts = step["token_parts"] if step["token_parts"] > 1 else 8
    widths = (5120, 6, 24, *((1024, 512, 64, 32, 16, 4) if step["token_parts"] > 1 else ()))
    gathers_ranks = "-dp" in step["layout"] and kind in ("decode", "verify")
    assert bool(step["gathered"]) == (gathers_ranks or step["token_parts"] > 1)
    for shape in step["gathered"]:
        *rows, width = map(int, re.findall(r"\d+", shape.partition("[")[2]))
        assert width in widths, shape
        assert math.prod(rows) in (step["rows"], step["rows"] // parts), shape


@pytest.mark.parametrize("kind", ["decode", "verify", "full_batch", "prefill"])
@pytest.mark.parametrize("machine", ["rtx4090_one", "rtx4090_two", "h100_one"])
@pytest.mark.exhaustive
def test_the_devices_half_fits_with_the_experts_on_the_host(machine, kind):
    step = run_benchmark("benchmarks/aot/full_size.py", f"{machine}-{kind}")
    assert step["max_model_len"] == 1_048_576
    assert step["xla_bytes"] <= step["plan_bytes"] <= 0.9 * step["gpu_bytes"]
    assert step["scratch_bytes"] < step["plan_scratch_bytes"]
    assert not step["gathered"]


@pytest.mark.parametrize("context", ["8K", "1M"])
@pytest.mark.exhaustive
def test_a_large_step_shares_its_work_and_sends_less(context):
    step = run_benchmark("benchmarks/aot/large_step.py", context)[context]
    for part in "indexer", "attention", "hyper_connections":
        assert 1 <= step[part]["eighths_of_that"]["after"] <= 1.3
    for flags, least in ("-tp 8", 1.8), ("-dp 8 --enable-expert-parallel", 2.5):
        assert step[flags]["before"] >= least * step[flags]["after"]
        assert step[flags]["planned"] == pytest.approx(step[flags]["after"], rel=0.1)
