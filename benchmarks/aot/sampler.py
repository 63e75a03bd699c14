"""The scratch and the collectives of the full model's head and sampler, at their most rows.

    uv run --isolated --no-project --with . --with-requirements benchmarks/aot/full_size.txt \\
        python benchmarks/aot/sampler.py

It compiles for 8 H100 that are not there, and prints JSON.
"""

import json
import math
import re
import tempfile
from pathlib import Path
from typing import Any

from absent_gpus import AbstractFullModel

from sharding.parallel_config import ParallelConfig

_COLLECTIVE = re.compile(
    r"= (.*?) (?:all-gather|all-reduce|reduce-scatter|all-to-all)(?:-start)?\("
)


def loops_outside_command_buffers(thunks: str) -> int:
    """The host waits for the device at each, unless it is known how often the loop runs."""
    count, buffer_depth = 0, math.inf
    for indent, kind in re.findall(r"^( *)\d+: k(\w+)", thunks, re.MULTILINE):
        if len(indent) <= buffer_depth:
            buffer_depth = len(indent) if kind == "CommandBuffer" else math.inf
            count += kind in ("While", "Conditional")
    return count


def compile_sampler(layout: ParallelConfig) -> dict[str, Any]:
    full = AbstractFullModel("h100", layout)
    rows = full.plan.limits.sampled_rows
    with full.on_its_gpus(), tempfile.TemporaryDirectory() as folder:
        compiled = full.runner.lower_sampler(rows).compile({"xla_dump_to": folder})
        (path,) = Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
        loops = loops_outside_command_buffers(path.read_text())
    memory = compiled.memory_analysis()
    shapes = re.findall(r"\w+\[([\d,]*)\]", " ".join(_COLLECTIVE.findall(compiled.as_text())))
    return {
        "rows": rows,
        "scratch_bytes": memory.temp_size_in_bytes,
        "result_bytes": memory.output_size_in_bytes - memory.alias_size_in_bytes,  # The logits.
        "most_elements_in_a_collective": max(
            math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes
        ),
        "loops_outside_command_buffers": loops,
    }


if __name__ == "__main__":
    layouts = ParallelConfig(tensor=8), ParallelConfig(data=8, expert_parallel=True)
    print(json.dumps({layout.flags: compile_sampler(layout) for layout in layouts}, indent=2))
