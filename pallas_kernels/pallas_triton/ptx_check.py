"""Comparing the PTX decoders with their plain twins on a device, over all their inputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, BFloat16, Int32

from pallas_kernels.backend import Backend
from pallas_kernels.pallas_triton import ptx
from pallas_kernels.pallas_triton.indexing import block_range, read, write
from pallas_kernels.pallas_triton.launch import launch
from pallas_kernels.tuning import Tile

_BLOCK = 1024
_NEGLIGIBLE = 2.0**-124  # The twin flushes results under this to zero, as a CPU would.


def mismatches(backend: Backend) -> int:
    return int(jax.jit(count_mismatches, static_argnums=0)(backend))


def count_mismatches(backend: Backend) -> Int32[Array, ""]:
    pairs = _shuffled(2**24)
    codes, scales = (pairs & 0xFFFF).astype(jnp.uint16), (pairs >> 16).astype(jnp.uint16)
    fp4 = _run(functools.partial(ptx.mxfp4, backend=backend), [codes, scales], 4, backend)
    bytes_ = (_shuffled(2**16) >> 8).astype(jnp.uint8)
    fp8 = _run(lambda own: [ptx.e4m3(own, backend)], [bytes_], 1, backend)
    wanted = *ptx.mxfp4_twin(codes, scales), ptx.e4m3_twin(bytes_)
    return jnp.asarray(sum(map(_differences, [*fp4, *fp8], wanted)))


def _shuffled(count: int) -> Array:
    """Every number under a power of two, with unlike neighbours to share a register."""
    return jnp.arange(count, dtype=jnp.uint32) * 0x1E3779B1 & count - 1


def _run(
    decode: Callable[..., Any], operands: Sequence[Array], results: int, backend: Backend
) -> Any:
    size = len(operands[0])

    def kernel(inputs: Any, outs: Any) -> None:
        lanes = block_range(pl.program_id(0), _BLOCK, size)
        for out, values in zip(outs, decode(*(read(ref, lanes) for ref in inputs)), strict=True):
            write(out, lanes, value=values)

    outs = [jax.ShapeDtypeStruct((size,), jnp.bfloat16)] * results
    return launch("ptx_check", kernel, [operands], outs, (size // _BLOCK,), backend, Tile())


def _differences(actual: BFloat16[Array, " n"], wanted: BFloat16[Array, " n"]) -> Int32[Array, ""]:
    are_tiny = (jnp.abs(actual) < _NEGLIGIBLE) & (jnp.abs(wanted) < _NEGLIGIBLE)
    return (~((actual == wanted) | are_tiny | jnp.isnan(actual) & jnp.isnan(wanted))).sum()
