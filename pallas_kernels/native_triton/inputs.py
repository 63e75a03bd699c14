"""How a matmul's input is handed to a native Triton kernel."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import triton.language as tl
from jaxtyping import Array

from pallas_kernels.backend import Backend
from pallas_kernels.formats import FP8_ROWS
from pallas_kernels.split_k import SplitKPartials

LEAST_SCALED_INNER = 128  # The block-scaled instructions take four scales of a row at once.


@dataclasses.dataclass(frozen=True)
class InputForm:
    """What `tile_ops.load_input` needs to know at compile time."""

    dtype: Any
    parts: int
    rounds: bool  # The matmul takes MXFP8.
    is_quantized: bool  # The arrays are that already.
    tokens_left: bool  # It is the matmul's left operand, and not the weights.
    has_fp8: bool


def prepare(
    x: SplitKPartials, is_rounded: bool, ahead: bool, backend: Backend
) -> tuple[tuple[Array, ...], InputForm]:
    """With `ahead`, quantise x once now, and not in every program that reads it."""
    dtype = tl.float32 if jnp.dtype(x.dtype) == jnp.float32 else tl.bfloat16
    # AMD's instructions then leave each thread with adjacent columns of a token's result.
    form = InputForm(
        dtype, len(x.parts), is_rounded, False, is_rounded and backend.on_amd, backend.has_fp8
    )
    if is_rounded and ahead:
        form = dataclasses.replace(form, parts=1, is_quantized=True)
        return tuple(FP8_ROWS.quantize(x.value())), form
    return (x.parts,) if x.up is None else (x.parts, x.up), form
