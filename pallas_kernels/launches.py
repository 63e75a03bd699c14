"""What a GPU kernel says of each launch, so that it can be compiled and counted on its own."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from pallas_kernels.tuning import Tile


class LoopWork(NamedTuple):
    """The items, such as weights or scores, that a program covers in one turn of its inner loop."""

    items: float  # On average, and without padding.
    bytes_per_item: float
    flops_per_item: float = 0
    # Of that loop and of those around it. If they are given, all the kernel's code is counted.
    iterations: tuple[int, ...] = ()


class Launch(NamedTuple):
    name: str
    kernels: Literal["pallas", "triton"]
    function: Callable[..., Any]
    operands: Any  # The arguments of `function`; once recorded, only their shapes and types.
    results: Any
    grid: tuple[int, ...]
    tile: Tile
    work: LoopWork | None
