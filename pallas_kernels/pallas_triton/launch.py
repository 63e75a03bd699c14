"""Launching a kernel with Pallas's Triton back end."""

import math
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from pallas_kernels.backend import Backend
from pallas_kernels.launches import Launch, LoopWork
from pallas_kernels.tuning import Tile

# MLIR searches the disk for this module at each use of a Triton type, unless it finds it here.
if dialect := sys.modules.get("jaxlib.triton.dialect"):
    sys.modules.setdefault("jaxlib.mlir.dialects.tt", dialect)


def check_addressable(shape: Sequence[int], itemsize: int) -> None:
    """Refuse an operand that a GPU would silently misread.

    Pallas keeps 32-bit element offsets for arrays of up to 4 GiB, and the GPU takes them as signed.
    """
    elements = math.prod(shape)
    if elements > 2**31 and elements * itemsize <= 2**32:
        problem = f"an operand of shape {shape} overflows 32-bit offsets"
        raise ValueError(f"{problem}; store it as uint32")


def launch(
    name: str,
    kernel: Callable[..., None],
    operands: Sequence[Any],
    out: Any,
    grid: tuple[int, ...],
    backend: Backend,
    tile: Tile,
    in_place: int = 0,
    work: LoopWork | None = None,
) -> Any:
    """Run `kernel(*operands, out)` on whole arrays. The first `in_place` are updated."""
    for array in jax.tree.leaves((operands, out)):
        check_addressable(array.shape, array.dtype.itemsize)
    # No other Pallas back end covers both NVIDIA and AMD, and there is nothing a user can do.
    warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
    function = pl.pallas_call(
        kernel,
        out_shape=(out,),
        grid=grid,
        input_output_aliases={index: index for index in range(in_place)},
        compiler_params=triton.CompilerParams(num_warps=tile.warps, num_stages=tile.stages),
        name=name,
        interpret=backend.on_cpu,
    )
    (result,) = backend.run(Launch(name, "pallas", function, operands, (out,), grid, tile, work))
    return result
