"""Count the kernel launches of each layer in the full model's decode step.

    uv run --isolated --no-project --with . --with-requirements benchmarks/aot/full_size.txt \\
        python benchmarks/aot/launches.py [TOKENS] [--gpu a100] [-tp 8]

It prints JSON. No GPU is needed, and nothing runs.
"""

import argparse
import json
import math
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from absent_gpus import AbstractFullModel

from flashjax.config import RELEASE
from pallas_kernels.gpus import GPUS
from sharding.parallel_config import ParallelConfig

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*)$", re.MULTILINE)
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
_COLLECTIVE = re.compile(r"all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute")


class Launch(NamedTuple):
    layer: int
    kind: str
    floats: int  # Elements of the largest float array that it writes.


def launches(hlo: str) -> Iterator[Launch]:
    """Yield the launches in order. One that XLA added counts for the layer before it."""
    computations = dict(re.findall(r"^%(\S+) .*\{\n((?:.+\n)+?)\}", hlo, re.MULTILINE))
    layer = -1
    for name, result, opcode, rest in _INSTRUCTION.findall(hlo[hlo.index("\nENTRY ") :]):
        if opcode in _FREE or opcode.endswith("-done"):
            continue
        if found := re.search(r"/layer_(\d+)/", rest):
            layer = int(found[1])
        elif re.search("rows_to_sample|record_routes", rest):  # These follow the last layer.
            continue
        called = computations.get((re.findall(r"calls=%([\w.-]+)", rest) or [""])[0], "")
        kernel = re.search(r'/(\w+)/(?:pallas_call|triton_kernel_call)"', rest)
        kind = kernel[1] if kernel else re.sub(r"(\.\d+)+$", "", name)
        shapes = re.findall(r"\b(?:f32|bf16|f16)\[([\d,]*)\]", result)
        floats = max((math.prod(map(int, re.findall(r"\d+", s))) for s in shapes), default=0)
        yield Launch(layer, "collective" if _COLLECTIVE.search(opcode + called) else kind, floats)


def main(tokens: int, gpu: str, tensor: int) -> None:
    full, steps = AbstractFullModel(gpu, ParallelConfig(tensor=tensor)), list[Launch]()
    outside, scratch = Counter[str](), 0
    for lowered in full.lower(tokens):
        with tempfile.TemporaryDirectory() as folder:
            compiled = lowered.compile({"xla_dump_to": folder})
            (thunks,) = Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
            outside.update(re.findall(r"^\d+: k(\w+)", thunks.read_text(), re.MULTILINE))
        steps += launches(compiled.as_text())
        scratch = max(scratch, compiled.memory_analysis().temp_size_in_bytes)

    roles = {layer: RELEASE.role(layer) for layer in range(RELEASE.num_hidden_layers)}
    reusing = [
        [step for step in steps if step.layer == layer]
        for layer, role in roles.items()
        if role.ratio and not role.selects
    ]
    counts = [Counter(step.kind for step in layer) for layer in reusing]
    typical = min(counts, key=Counter.total)
    report = {
        "tokens": tokens,
        "layers_that_reuse_a_selection": len(reusing),
        "most_launches": max(count.total() - count["collective"] for count in counts),
        "most_collectives": max(count["collective"] for count in counts),
        "a_layer": dict(typical),
        # The smallest quantized weight has 1,474,560 elements on each GPU.
        "most_floats_written": max(step.floats for layer in reusing for step in layer),
        "scratch_bytes": scratch,
        "command_buffers": outside.pop("CommandBuffer", 0),
        "outside_command_buffers": dict(outside),
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tokens", type=int, nargs="?", default=1)
    parser.add_argument("--gpu", choices=GPUS, default="h100")
    parser.add_argument("-tp", dest="tensor", type=int, default=8)
    main(**vars(parser.parse_args()))
