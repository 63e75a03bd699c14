"""Launching a native Triton kernel from JAX: through `jax-triton`, or on a CPU interpreted."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from pallas_kernels.backend import Backend
from pallas_kernels.launches import Launch, LoopWork
from pallas_kernels.native_triton.interpreter import interpret
from pallas_kernels.tuning import Tile

_REGISTERS_A_THREAD, _REGISTERS_A_BLOCK = 255, 65536  # The most, on every NVIDIA target.


def launch(
    name: str,
    kernel: Any,
    operands: Sequence[Any],
    outs: Sequence[jax.ShapeDtypeStruct],
    grid: tuple[int, ...],
    backend: Backend,
    tile: Tile,
    work: LoopWork | None,
    all_registers: bool = False,
    **settings: Any,
) -> Sequence[jax.Array]:
    """Run `kernel(*operands, *outs, **settings)`. An operand is an array, or a tuple of them.

    A setting is a `tl.constexpr` or a plain number. Calls that differ only in plain numbers, such
    as those of two batch buckets, share their compiled code.

    `ptxas` saves registers to fit more blocks on a core, and may spill for it. `all_registers`
    stops that, for a kernel whose shared memory leaves room for few blocks anyway.
    """

    def call(*arrays: Any) -> Sequence[jax.Array]:
        if backend.on_cpu:
            run = functools.partial(interpret, kernel, grid, outs, settings)
            return jax.pure_callback(run, list(outs), *arrays)
        from pallas_kernels.native_triton.jax_triton_fixes import triton_call

        options: dict[str, Any] = {"name": name, "num_warps": tile.warps, "num_stages": tile.stages}
        options["backend_options"] = {"enable_fp_fusion": True}  # Triton 3.10 changes the default.
        if not backend.on_amd:  # JAX assembles it with whichever `ptxas` of CUDA 13 it finds.
            options["backend_options"]["ptx_version"] = 90
            if all_registers:
                share = _REGISTERS_A_BLOCK // (32 * tile.warps)
                options["backend_options"]["maxnreg"] = min(_REGISTERS_A_THREAD, share)
        return triton_call(*arrays, kernel=kernel, out_type=outs, grid=grid, **options, **settings)

    with jax.named_scope(name):
        return backend.run(Launch(name, "triton", call, operands, outs, grid, tile, work))
