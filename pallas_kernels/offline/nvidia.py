"""Assembling and reading NVIDIA's machine code, with NVIDIA's tools."""

import re
import subprocess
import tempfile
from importlib import resources
from pathlib import Path

import triton

from pallas_kernels.offline.machine_code import Instruction, MachineCode

_LINE = re.compile(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]+\*/\s+(@\S+ +)?([\w.]+)(.*);", re.MULTILINE)
_LOAD_BYTES = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}


def assemble(ptx: str) -> bytes:
    """As JAX does with a Triton kernel, when it first runs it."""
    ptxas = resources.files("nvidia.cu13") / "bin" / "ptxas"
    (architecture,) = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [str(ptxas), f"-arch={architecture}", "kernel.ptx", "-o", "kernel.cubin"]
        subprocess.run(command, cwd=folder, check=True)
        return Path(folder, "kernel.cubin").read_bytes()


def read(cubin: bytes) -> MachineCode:
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name], text=True)
        sass = subprocess.check_output([tools.nvdisasm.path, "-c", file.name], text=True)
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", usage)
    return MachineCode(parse(sass), int(registers), int(stack))


def parse(sass: str) -> list[Instruction]:
    labels: dict[str, int] = {}
    lines: list[list[str]] = []
    for label, *line in _LINE.findall(sass):
        if label:
            labels[label] = len(lines)
        else:
            lines.append(line)
    return [_instruction(labels, *line) for line in lines]


def _instruction(labels: dict[str, int], guard: str, mnemonic: str, operands: str) -> Instruction:
    opcode, *modifiers = mnemonic.split(".")
    if opcode.endswith("MMA"):
        return Instruction(matrix=mnemonic)
    if opcode in ("LDG", "LDGSTS"):
        sizes = (_LOAD_BYTES[modifier] for modifier in modifiers if modifier in _LOAD_BYTES)
        return Instruction(load_bytes=next(sizes, 4))
    # Some targets write a branch's condition as its first operand.
    conditional = bool(guard) or "," in operands
    target = next((labels[label] for label in re.findall(r"\.L_x_\d+", operands)), None)
    if opcode in ("BRA", "EXIT"):
        return Instruction(target=target, falls_through=conditional)
    # A long loop may end with a call that is never returned from.
    return Instruction(target=target if opcode == "CALL" else None)
