"""Compile Pallas kernels to NVIDIA or AMD machine code, without a GPU.

JAX lowers each kernel to a custom call that carries Triton IR. This module gives that IR to the
`triton` package, whose wheel holds both vendors' code generators. At run time XLA uses its own
copy of Triton, so the figures are estimates: they catch compile errors, spills and lost matrix
instructions, and say nothing of speed. Needs the `offline` dependency group.
"""

import dataclasses
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import triton
from jax._src.pallas.triton.lowering import _new_ir_context  # The one private import.
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh
from jaxlib.mlir import ir
from triton.backends.compiler import GPUTarget


@dataclasses.dataclass(frozen=True)
class Target:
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


@dataclasses.dataclass(frozen=True)
class KernelReport:
    """The resources that one compiled kernel uses."""

    name: str
    registers: int  # Per thread; vector plus accumulator registers on AMD.
    spill_bytes: int  # Per-thread stack (NVIDIA) or scratch (AMD); should be zero.
    shared_bytes: int
    fits: bool  # Triton itself checks shared memory only at launch.
    matrix_instructions: dict[str, int]  # Static count of each mnemonic.
    assembly: str = dataclasses.field(repr=False)  # PTX or AMDGCN.


def compile_offline(fn: Callable[..., Any], *args: Any, target: str) -> list[KernelReport]:
    """Compile every Pallas-Triton call in `fn(*args)` for `target`, a key of TARGETS.

    `args` are pytrees of `jax.ShapeDtypeStruct`, so real model sizes cost no memory.
    """
    if target not in TARGETS:
        raise ValueError(f"unknown target {target!r}; choose from {sorted(TARGETS)}")
    gpu = TARGETS[target]
    device = AbstractDevice(device_kind=gpu.device_kind, num_cores=None, platform=gpu.platform)
    abstract_mesh = AbstractMesh((), (), abstract_device=device)
    with use_abstract_mesh(abstract_mesh):
        lowered = jax.jit(fn).trace(*args).lower(lowering_platforms=(gpu.platform,))
    module = lowered.compiler_ir("stablehlo")
    reports = [_compile(config, gpu) for config in _triton_calls(module.operation)]
    if not reports:  # An empty list would let a test pass without checking anything.
        raise ValueError("the function has no Pallas-Triton call; is interpret=True set?")
    return reports


def _triton_calls(op: ir.Operation) -> Iterator[ir.DictAttr]:
    """Yield the backend config of each Triton custom call nested under `op`."""
    is_call = op.name == "stablehlo.custom_call"
    if is_call and ir.StringAttr(op.attributes["call_target_name"]).value == "__gpu$xla.gpu.triton":
        yield ir.DictAttr(op.attributes["mhlo.backend_config"])
    for region in op.regions:
        for block in region:
            for child in block:
                yield from _triton_calls(child.operation)


def _compile(config: ir.DictAttr, gpu: Target) -> KernelReport:
    """Compile one custom call's Triton IR and read the result's resource use."""
    # The two packages are built on different MLIR versions, so text is the exchange format.
    with _new_ir_context():
        text = str(ir.Module.parse(ir.StringAttr(config["ir"]).value_bytes))
    options = {key: ir.IntegerAttr(config[key]).value for key in ("num_warps", "num_stages")}
    options["enable_fp_fusion"] = True  # Triton 3.10 changes the default.
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ttir")
        source.write_text(text)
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
    return KernelReport(
        name=ir.StringAttr(config["name"]).value,
        registers=registers,
        spill_bytes=spills,
        shared_bytes=kernel.metadata.shared,
        fits=kernel.metadata.shared <= gpu.shared_limit,
        matrix_instructions=dict(Counter(re.findall(matrix, assembly))),
        assembly=assembly,
    )


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    if match is None:
        raise RuntimeError(f"compiler output has nothing matching {pattern!r}")
    return int(match[1])
