"""The tile sizes of every GPU kernel, by GPU and shape.

These are chosen so that each kernel fits and fills the GPU, and spills nothing under the Triton
wheel. Under XLA's own compiler, attention does spill. None has been timed.
A backend may carry others, which `flashjax bench kernels --tune` has found on real hardware.
"""

import math

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend
from pallas_kernels.tuning import Tile, TuningKey

CORES = {"h100": 132, "b200": 148, "mi300x": 304, "mi355x": 256, "interpreter": 4}
"""The streaming multiprocessors, or compute units, of each GPU."""

_WARPS_A_CORE, _LONG_LOOP = 8, 2048
_ANY = math.inf
_FLOAT32 = Tile(16, 32, 32, 4, 1)  # With no matrix instructions, far more is held in registers.
# For each kernel, the first tile that is meant for at least as many tokens; then the one for
# float32. An expert's tokens are those that even routing would give it. The names are the keys of
# `tiles.json`: "seam" and "hyper_products" are the hyper-connection's, "rows" is norm_rope_store.
# fmt: off
_NVIDIA: dict[str, tuple[dict[float, Tile], Tile]] = {
    "fp8": ({8: Tile(8, 16, 256, 1, 3), 32: Tile(32, 32, 128, 2, 3), 128: Tile(64, 64, 128, 4, 3),
             _ANY: Tile(128, 128, 64, 8, 3)}, _FLOAT32),
    "fp8_of_parts": ({_ANY: Tile(8, 32, 128, 2, 2)}, _FLOAT32),
    "experts": ({1: Tile(8, 16, 128, 1, 3), 16: Tile(16, 64, 128, 4, 3),
                 _ANY: Tile(64, 128, 128, 8, 3)}, _FLOAT32),
    "attention": ({_ANY: Tile(1, 32, 16, 8, 1)}, Tile(1, 16, 16, 8, 1)),
    "attention_merge": ({_ANY: Tile()}, Tile()),
    "hyper_products": ({16: Tile(16, 32, 64, 4, 2), _ANY: Tile(64, 32, 64, 4, 3)}, _FLOAT32),
    "seam": ({_ANY: Tile(inner=2048, warps=8)}, Tile(inner=2048, warps=8)),
    "rows": ({_ANY: Tile(warps=2)}, Tile(warps=2)),
    "router": ({_ANY: Tile(warps=1)}, Tile(warps=1)),
    "indexer": ({_ANY: Tile(16, 128)}, Tile(16, 16)),
    "top_k": ({_ANY: Tile(inner=8192, warps=16)}, Tile(inner=8192, warps=16)),
}
# With four warps, a B200's matmul of 40 tokens spills.
_B200 = _NVIDIA | {"fp8": (_NVIDIA["fp8"][0] | {128: Tile(64, 64, 128, 8, 3)}, _FLOAT32)}
# A wavefront is two warps wide, and an MI300X has little shared memory.
_AMD = _NVIDIA | {
    "fp8": ({8: Tile(16, 16, 256, 1, 2), 32: Tile(32, 32, 128, 2, 2), 128: Tile(64, 64, 128, 4, 2),
             _ANY: Tile(128, 128, 64, 4, 2)}, _FLOAT32),
    "fp8_of_parts": ({_ANY: Tile(16, 16, 64, 1, 2)}, _FLOAT32),
    "experts": ({1: Tile(16, 32, 128, 2, 2), 16: Tile(16, 64, 128, 4, 2),
                 _ANY: Tile(64, 128, 64, 4, 2)}, _FLOAT32),
    "attention": ({_ANY: Tile(1, 16, 16, 4, 1)}, Tile(1, 16, 16, 4, 1)),
    "top_k": ({_ANY: Tile(inner=8192, warps=8)}, Tile(inner=8192, warps=8)),
}
# fmt: on
_TABLE = {"h100": _NVIDIA, "b200": _B200, "mi300x": _AMD, "mi355x": _AMD, "interpreter": _NVIDIA}


def tile_for(
    backend: Backend, kernel: str, tokens: int, shape: tuple[int, ...], dtype: DTypeLike
) -> Tile:
    key = TuningKey(kernel, tokens, shape, jnp.dtype(dtype).name)
    if backend.record_key:
        backend.record_key(key)
    # A tile also serves the batch buckets just below its own.
    near = {
        own.tokens: tile
        for own, tile in backend.tuned
        if own._replace(tokens=tokens) == key and tokens <= own.tokens < 2 * tokens
    }
    return near[min(near)] if near else default_tile(gpu_of(backend), key)


def default_tile(gpu: str, key: TuningKey) -> Tile:
    by_tokens, for_float32 = _TABLE[gpu][key.kernel]
    if key.dtype == "float32":
        return for_float32
    return next(tile for most, tile in by_tokens.items() if key.tokens <= most)


def gpu_of(backend: Backend) -> str:
    return backend.target or ("interpreter" if backend.on_cpu else "h100")


def nearest_gpu(device_kind: str, is_amd: bool) -> str:
    """The entry of the table for one of JAX's devices."""
    kind = device_kind.lower()
    if is_amd:
        return "mi355x" if "mi35" in kind or "gfx950" in kind else "mi300x"
    return "b200" if "b200" in kind or "b300" in kind else "h100"


def choose_split_k(backend: Backend, tile: Tile, programs: int, steps: int) -> tuple[int, int]:
    """Split a reduction loop between programs: the number of parts, and the steps in each.

    Every core gets a program, and if the loop is long, enough warps to hide its reads.
    """
    cores = CORES[gpu_of(backend)]
    to_fill = _WARPS_A_CORE * cores // (programs * tile.warps)
    for_warps = min(to_fill, steps * tile.inner // _LONG_LOOP)
    per_part = max(steps // max(math.ceil(cores / programs), for_warps), 1)
    return math.ceil(steps / per_part), per_part
