"""A compiled kernel's instructions, whatever its vendor, and the loops among them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


class Instruction(NamedTuple):
    matrix: str | None = None  # Its mnemonic, if it is a matrix instruction.
    load_bytes: int = 0  # What it reads from global memory, for each thread.
    target: int | None = None  # The index of the instruction that it may jump to.
    falls_through: bool = True


class MachineCode(NamedTuple):
    instructions: list[Instruction]
    registers: int  # Per thread; vector plus accumulator registers on AMD.
    spill_bytes: int  # Per-thread stack (NVIDIA) or scratch (AMD); should be zero.


class Loop(NamedTuple):
    body: list[Instruction]  # With every branch of an `if`, and each nested loop once.
    nested: list["Loop"]


def control_flow(code: Sequence[Instruction]) -> Loop:
    """The whole kernel, as a loop that runs once. Padding that cannot be reached is left out."""
    edges, reached, stack = [], {0}, [0]
    while stack:
        index = stack.pop()
        for after in index + 1 if code[index].falls_through else None, code[index].target:
            if after is not None and after < len(code):
                edges.append((index, after))
                stack += [] if after in reached else [after]
                reached.add(after)
    return Loop([code[index] for index in sorted(reached)], _loops(code, np.array(edges).T))


def _loops(code: Sequence[Instruction], edges: Int[np.ndarray, "2 edges"]) -> list[Loop]:
    """A loop is a cycle of the graph. The loops in it are those that avoid where it is entered."""
    graph = coo_array((np.ones(edges.shape[1]), edges), (len(code), len(code)))
    _, labels = connected_components(graph, connection="strong")
    loops = []
    for label in np.flatnonzero(np.bincount(labels) > 1):
        members = np.flatnonzero(labels == label)
        starts_inside, ends_inside = labels[edges] == label
        entry = min(edges[1, ends_inside & ~starts_inside], default=members[0])
        inner = edges[:, starts_inside & ends_inside & (edges[1] != entry)]
        loops.append(Loop([code[index] for index in members.tolist()], _loops(code, inner)))
    return loops
