"""Which implementation of each operation runs, and on what."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float

from pallas_kernels.tiles import Site, Tile


@dataclasses.dataclass(frozen=True)
class Backend:
    """The choice of kernels. It names its platform so that code can compile for an absent one."""

    kernels: Literal["xla", "pallas", "cpp"]
    platform: Literal["cpu", "gpu"]
    # For cpp, the instructions to use. For pallas, the GPU whose tiles to take.
    target: str = ""
    tuned: tuple[tuple[Site, Tile], ...] = ()

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    def __str__(self) -> str:
        if self.kernels == "cpp":
            return f"cpp ({self.target})"
        return "pallas (interpreted)" if self.kernels == "pallas" and self.on_cpu else self.kernels


def contract(
    subscripts: str, a: Float[Array, "..."], b: Float[Array, "..."]
) -> Float[Array, "..."]:
    """An einsum summed in float32. Float32 operands keep every bit; a GPU's default is TF32."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


def largest_divisor(size: int, limit: int, multiple_of: int = 1) -> int:
    """The largest block of at most `limit` that tiles `size`; the smallest, if none is so small."""
    blocks = [n for n in range(multiple_of, size + 1, multiple_of) if size % n == 0] or [size]
    return max((n for n in blocks if n <= limit), default=blocks[0])


def check_addressable(shape: Sequence[int], itemsize: int) -> None:
    """Refuse an operand that a GPU would silently misread.

    Pallas keeps 32-bit element offsets for arrays of up to 4 GiB, and the GPU takes them as signed.
    """
    elements = math.prod(shape)
    if elements > 2**31 and elements * itemsize <= 2**32:
        raise ValueError(
            f"an operand of shape {shape} overflows 32-bit offsets; store it as uint32"
        )


def launch(
    kernel: Callable[..., None],
    *operands: Any,
    out: Any,
    grid: tuple[int, ...],
    tile: Tile,
    name: str,
    backend: Backend,
    in_place: int = 0,
) -> Any:
    """Run `kernel(*operands, out)` on whole arrays. The first `in_place` are updated."""
    for array in jax.tree.leaves((operands, out)):
        check_addressable(array.shape, array.dtype.itemsize)
    # No other Pallas back end covers both NVIDIA and AMD, and there is nothing a user can do.
    warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
    (result,) = pl.pallas_call(
        kernel,
        out_shape=(out,),
        grid=grid,
        input_output_aliases={index: index for index in range(in_place)},
        compiler_params=triton.CompilerParams(num_warps=tile.warps, num_stages=tile.stages),
        name=name,
        interpret=backend.on_cpu,
    )(*operands)
    return result
