"""What a compiled kernel uses, and the bound that its instructions put on its speed."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pallas_kernels.gpus import GPUS, Gpu
from pallas_kernels.launches import Launch, LoopWork
from pallas_kernels.offline import amd, nvidia
from pallas_kernels.offline.compilers import Binary
from pallas_kernels.offline.machine_code import Instruction, Loop, MachineCode, control_flow


class Report(NamedTuple):
    shared_bytes: int
    fits: bool
    registers: int | None = None
    spill_bytes: int | None = None
    matrix_instructions: dict[str, int] | None = None  # Static count of each mnemonic.
    weight_load_bytes: int | None = None  # For each thread and instruction.
    instructions_per_weight: float | None = None  # For selection, for each score.
    roofline_share: float | None = None  # The most that so many instructions allow.


class Compiled(NamedTuple):
    code: MachineCode | None
    shared_bytes: int

    @classmethod
    def of(cls, binary: Binary, target: str) -> "Compiled":
        read = (amd if GPUS[target].is_amd else nvidia).read
        return cls(read(binary.elf) if binary.elf else None, binary.shared_bytes)


def report(compiled: Compiled, launch: Launch, target: str) -> Report:
    (code, shared), gpu = compiled, GPUS[target]
    if code is None:
        return Report(shared, False)
    fits = shared <= 1024 * gpu.shared_kibibytes
    matrix = dict(Counter(each.matrix for each in code.instructions if each.matrix))
    resources = Report(shared, fits, code.registers, code.spill_bytes, matrix)
    if (work := launch.work) is None:
        return resources
    per_thread = work.items / (launch.tile.warps * gpu.warp_size)
    nest = loop_nest(control_flow(code.instructions))
    count = instructions_per_iteration(nest, work.iterations) / per_thread
    weight_bytes = per_thread * work.bytes_per_item
    width = None if work.iterations else _load_width(nest[0].body, weight_bytes)
    return resources._replace(
        weight_load_bytes=width,
        instructions_per_weight=round(count, 2),
        roofline_share=round(roofline_share(count, work, gpu), 2),
    )


def loop_nest(loop: Loop) -> list[Loop]:
    """The inner loop, those around it, and last the whole kernel.

    The inner loop is the longest innermost one, of those that multiply if any do.
    """

    def multiplies(own: Loop) -> bool:
        return any(each.matrix for each in own.body)

    nests = (loop_nest(each) for each in loop.nested if multiplies(each) == multiplies(loop))
    return [*max(nests, key=lambda nest: len(nest[0].body), default=[]), loop]


def instructions_per_iteration(nest: Sequence[Loop], iterations: Sequence[int]) -> float:
    """Those of the inner loop; and with `iterations`, its share of all the others.

    Where the compiler has unrolled a loop in part, the count is too high, and never too low.
    """
    sizes = [len(loop.body) for loop in nest]
    if len(nest) == 1:
        return sizes[0] / math.prod(iterations)
    total, runs = float(sizes[0]), 1
    if iterations:
        # A loop of one iteration is not in the machine code.
        counts = itertools.chain((n for n in iterations if n > 1), itertools.repeat(1))
        for (inner, outer), count in zip(itertools.pairwise(sizes), counts, strict=False):
            runs *= count
            total += (outer - inner) / runs
    return total


def roofline_share(instructions: float, work: LoopWork, gpu: Gpu) -> float:
    """The time that memory or the matrix units need, over the time to issue the instructions."""
    seconds = max(work.bytes_per_item / gpu.terabytes_per_s, work.flops_per_item / gpu.teraflops)
    return min(seconds * 1e-12 * gpu.instructions_per_s / instructions, 1.0)


def _load_width(body: Sequence[Instruction], weight_bytes: float) -> int:
    """The narrowest loads that read enough to be the weights, and not just their scales."""
    loads = Counter(each.load_bytes for each in body)
    return min((size for size, n in loads.items() if size * n >= weight_bytes / 2), default=0)
