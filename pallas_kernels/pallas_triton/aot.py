"""Compile Pallas kernels to NVIDIA or AMD machine code, without a GPU.

JAX lowers each kernel to a custom call that carries Triton IR. This module gives that IR to the
`triton` package, whose wheel holds both vendors' code generators. At run time XLA uses its own
copy of Triton, so the figures are estimates: they catch compile errors, spills and lost matrix
instructions, and say nothing of speed. Needs the `offline` dependency group.
"""

import math
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import triton
from jax._src.pallas.triton.lowering import _new_ir_context  # The one private import.
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh
from jaxlib.mlir import ir
from triton.backends.compiler import GPUTarget


class Target(NamedTuple):
    """One GPU model, as JAX and Triton each name it."""

    platform: str
    device_kind: str
    triton_target: GPUTarget
    shared_limit: int  # Bytes of shared memory (LDS on AMD) that one block may use.


TARGETS = {
    "h100": Target("cuda", "NVIDIA H100", GPUTarget("cuda", 90, 32), 227 * 1024),
    "b200": Target("cuda", "NVIDIA B200", GPUTarget("cuda", 100, 32), 227 * 1024),
    "mi300x": Target("rocm", "gfx942", GPUTarget("hip", "gfx942", 64), 64 * 1024),
    "mi355x": Target("rocm", "gfx950", GPUTarget("hip", "gfx950", 64), 160 * 1024),
}
MATMULS = ("fp8_product", "experts_swiglu", "experts_down")
_GLOBAL_LOAD = r"cp\.async\.c[ag]|ld\.global|(global|buffer|flat)_load_"
_LOAD_FORMS = {
    16: r"\], 0x10|\.v4\.b32|\.v2\.b64|dwordx4",
    8: r"\], 0x8|\.v2\.b32|\.b64|dwordx2",
    4: r"\], 0x4|\.b32|dword",
}


class Call(NamedTuple):
    """One launch of a kernel."""

    name: str
    shape: str  # Its operands and results.
    programs: int
    num_warps: int
    num_stages: int
    text: str  # The two packages are built on different MLIR versions, so they exchange text.


class Report(NamedTuple):
    """The resources that one compiled kernel uses."""

    registers: int  # Per thread; vector plus accumulator registers on AMD.
    spill_bytes: int  # Per-thread stack (NVIDIA) or scratch (AMD); should be zero.
    shared_bytes: int
    fits: bool  # Triton itself checks shared memory only at launch.
    matrix_instructions: dict[str, int]  # Static count of each mnemonic.
    weight_load_bytes: int | None  # Of the narrowest instruction that loads a weight's elements.


def abstract_mesh(
    target: str, sizes: tuple[int, ...] = (), names: tuple[str, ...] = ()
) -> AbstractMesh:
    gpu = TARGETS[target]
    device = AbstractDevice(device_kind=gpu.device_kind, num_cores=None, platform=gpu.platform)
    return AbstractMesh(sizes, names, (AxisType.Auto,) * len(sizes), abstract_device=device)


def triton_calls(function: Callable[..., Any], *arguments: Any, mesh: AbstractMesh) -> list[Call]:
    """The Pallas kernels in `function(*arguments)`, which may be abstract and so of any size."""
    assert mesh.abstract_device is not None
    with use_abstract_mesh(mesh):
        traced = jax.jit(function).trace(*arguments)
        lowered = traced.lower(lowering_platforms=(mesh.abstract_device.platform,))
    return list(_calls_under(lowered.compiler_ir("stablehlo").operation))


def _calls_under(op: ir.Operation) -> Iterator[Call]:
    is_call = op.name == "stablehlo.custom_call"
    if is_call and ir.StringAttr(op.attributes["call_target_name"]).value == "__gpu$xla.gpu.triton":
        config = ir.DictAttr(op.attributes["mhlo.backend_config"])
        with _new_ir_context():
            module = ir.Module.parse(ir.StringAttr(config["ir"]).value_bytes)
            text = module.operation.get_asm()
        sides = (" ".join(str(v.type)[7:-1] for v in side) for side in (op.operands, op.results))
        keys = "grid_x", "grid_y", "grid_z", "num_warps", "num_stages"
        *grid, warps, stages = (ir.IntegerAttr(config[key]).value for key in keys)
        name = ir.StringAttr(config["name"]).value
        yield Call(name, " -> ".join(sides), math.prod(grid), warps, stages, text)
    for region in op.regions:
        for block in region:
            for child in block:
                yield from _calls_under(child.operation)


def compile_call(call: Call, target: str) -> Report:
    gpu = TARGETS[target]
    options = {"num_warps": call.num_warps, "num_stages": call.num_stages}
    options["enable_fp_fusion"] = True  # Triton 3.10 changes the default.
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ttir")
        source.write_text(call.text)
        kernel = triton.compile(str(source), target=gpu.triton_target, options=options)
        if gpu.platform == "cuda":
            assembly = kernel.asm["ptx"]
            cubin = Path(folder, "kernel.cubin")
            cubin.write_bytes(kernel.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", str(cubin)]
            usage = subprocess.check_output(command, text=True)
            registers, spills = _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage)
        else:
            assembly = kernel.asm["amdgcn"]
            registers = _number(r"\.vgpr_count:\s*(\d+)", assembly)
            spills = _number(r"\.private_segment_fixed_size:\s*(\d+)", assembly)
    matrix = r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync|v_mfma)[\w.:]*"
    return Report(
        registers=registers,
        spill_bytes=spills,
        shared_bytes=kernel.metadata.shared,
        fits=kernel.metadata.shared <= gpu.shared_limit,
        matrix_instructions=dict(Counter(re.findall(matrix, assembly))),
        weight_load_bytes=_weight_load_bytes(call.text, assembly) if call.name in MATMULS else None,
    )


def _weight_load_bytes(source: str, assembly: str) -> int:
    """A matmul's weights are its largest loads of integers.

    The assembly marks a load with its line in the source, or with one shortly after that.
    """
    sizes = {0: 0}
    for line, text in enumerate(source.splitlines(), 1):
        if "tt.load" in text:
            found = re.search(r"tensor<(\d+)x(\d+)x!tt\.ptr<i(\d+)>>", text)
            sizes[line] = math.prod(map(int, found.groups())) if found else 0
    widths, size, largest = [], 0, max(sizes.values())
    for text in assembly.splitlines():
        if found := re.match(r"\s*\.loc\s+\d+\s+(\d+)", text):
            size = sizes[max(line for line in sizes if line <= int(found[1]))]
        elif size == largest and re.search(_GLOBAL_LOAD, text):
            widths.append(next((n for n, form in _LOAD_FORMS.items() if re.search(form, text)), 1))
    return min(widths, default=0)


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    if match is None:
        raise RuntimeError(f"compiler output has nothing matching {pattern!r}")
    return int(match[1])
