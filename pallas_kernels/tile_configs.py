"""The tile sizes of every GPU kernel, by GPU and shape.

These are chosen by `flashjax bench kernels --offline`: each kernel fits and fills the GPU, spills
nothing, and takes few instructions. None has been timed. A backend may carry others, which
`flashjax bench kernels --tune` has found on real hardware.
"""

import math

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend
from pallas_kernels.gpus import GPUS
from pallas_kernels.tuning import Tile, TuningKey

_INTERPRETER_CORES = 4
_WARPS_A_CORE, _LONG_LOOP = 8, 2048
_ANY = math.inf
_FLOAT32 = Tile(16, 32, 32, 4, 1)  # With no matrix instructions, far more is held in registers.
_INTERPRETED = Tile(32, 256, 256)  # Triton's interpreter takes as long over a tile of any size.

type _Tiles = dict[str, tuple[dict[float, Tile], Tile | None]]


def _always(tile: Tile, for_float32: Tile | None = None) -> tuple[dict[float, Tile], Tile | None]:
    return {_ANY: tile}, for_float32


# For each kernel, the first tile that is meant for at least as many tokens; then any one for
# float32. An expert's tokens are those that even routing would give it, and its down projections
# take those of its first tile. The names are the keys of `tiles.json`: "seam" and "hyper_products"
# are the hyper-connection's, and "rows" is norm_rope_store. Those that end in "_triton" are native
# Triton's, and so are those in "_scaled", for its block-scaled instructions. A kernel that changes
# what its tile means takes a new name, so that saved tiles do not reach it.
# fmt: off
_HOPPER: _Tiles = {
    "fp8": ({8: Tile(8, 16, 256, 1, 3), 32: Tile(32, 32, 128, 2, 3), 128: Tile(64, 64, 128, 4, 3),
             _ANY: Tile(128, 128, 64, 8, 3)}, _FLOAT32),
    "fp8_of_parts": _always(Tile(8, 32, 128, 2, 2), _FLOAT32),
    "experts_swiglu": ({16: Tile(16, 32, 512, 4, 3), 32: Tile(32, 128, 128, 8, 3),
                        _ANY: Tile(64, 128, 128, 8, 3)}, _FLOAT32),
    "experts_down": ({16: Tile(1, 64, 512, 4, 3), _ANY: Tile(1, 256, 128, 8, 3)}, _FLOAT32),
    "experts_narrow_down": _always(Tile(1, 64, 1, 4, 3), _FLOAT32),
    "sparse_attention": ({32: Tile(1, 32, 16, 8, 1), _ANY: Tile(1, 32, 32, 8, 1)},
                         Tile(1, 16, 16, 8, 1)),
    "attention_merge": _always(Tile()),
    "hyper_products": ({16: Tile(16, 32, 64, 4, 2), _ANY: Tile(64, 32, 64, 4, 3)}, _FLOAT32),
    "seam": _always(Tile(inner=2048, warps=8)),
    "rows": _always(Tile(warps=2)),
    "router": _always(Tile(warps=1)),
    "indexer_scan": _always(Tile(32, 256, 1, 4, 2), Tile(16, 16)),
    "indexer_mixed": _always(Tile(16, 128), Tile(16, 16)),
    "indexer_candidates": _always(Tile(1, 128), Tile(1, 16)),
    "run_maxima": _always(Tile(inner=8192)),
    "radix_select": ({128: Tile(inner=8192, warps=8), _ANY: Tile(inner=4096)}, None),

    "fp8_triton": ({16: Tile(16, 64, 128, 4, 2), _ANY: Tile(64, 64, 64, 4, 3)}, _FLOAT32),
    "fp8_scaled": ({32: Tile(16, 128, 256, 4, 3), _ANY: Tile(128, 128, 128, 4, 3)}, _FLOAT32),
    "fp8_of_parts_triton": _always(Tile(16, 64, 128, 4, 2), _FLOAT32),
    "fp8_of_parts_scaled": _always(Tile(16, 128, 128, 4, 3), _FLOAT32),
    "experts_swiglu_triton": ({16: Tile(16, 32, 128, 4, 2),
                               _ANY: Tile(64, 32, 128, 4, 2)}, _FLOAT32),
    "experts_down_triton": _always(Tile(1, 64, 128, 4, 2), _FLOAT32),
    "experts_narrow_down_triton": _always(Tile(1, 64, 1, 4, 2), _FLOAT32),
    "experts_swiglu_scaled": ({16: Tile(16, 64, 512, 4, 3), 32: Tile(32, 64, 256, 4, 3),
                               _ANY: Tile(64, 64, 256, 4, 3)}, _FLOAT32),
    "experts_down_scaled": _always(Tile(1, 128, 256, 4, 3), _FLOAT32),
    "experts_narrow_down_scaled": _always(Tile(1, 128, 1, 4, 3), _FLOAT32),
    "indexer_scan_triton": _always(Tile(1, 128, 1, 4, 1), Tile(1, 16)),
    "indexer_mixed_triton": _always(Tile(16, 128, 1, 4, 2), Tile(16, 16)),
    "indexer_candidates_triton": _always(Tile(1, 128), Tile(1, 16)),
    "run_maxima_triton": _always(Tile(inner=4096)),
    "radix_select_triton": _always(Tile(inner=8192, warps=8)),
}
# With four warps, a matmul of 33 to 128 tokens spills on some other NVIDIA GPUs.
_FP8 = _HOPPER["fp8"][0] | {128: Tile(64, 64, 128, 8, 3)}, _FLOAT32
_B200 = _HOPPER | {
    "fp8": _FP8,
    "indexer_scan": _always(Tile(32, 128, 1, 4, 2), Tile(16, 16)),
    "indexer_scan_triton": _always(Tile(2, 256, 1, 4, 1), Tile(1, 16)),
}
# These have only the warp-wide matrix instructions, which take both operands from registers, and
# most have 99 KiB of shared memory.
_WARP_MMA = _HOPPER | {
    "fp8": _FP8,
    "experts_swiglu": ({16: Tile(16, 32, 256, 4, 3), 32: Tile(32, 128, 128, 8, 2),
                        _ANY: Tile(64, 64, 128, 8, 2)}, _FLOAT32),
    "experts_down": ({16: Tile(1, 64, 384, 4, 3), _ANY: Tile(1, 128, 128, 8, 2)}, _FLOAT32),
    "sparse_attention": _always(Tile(1, 32, 16, 8, 1), Tile(1, 16, 16, 8, 1)),
    "indexer_scan": _always(Tile(32, 64, 1, 4, 2), Tile(16, 16)),
    "experts_swiglu_scaled": ({16: Tile(16, 32, 512, 4, 2),
                               _ANY: Tile(32, 64, 256, 4, 2)}, _FLOAT32),
    "experts_down_scaled": _always(Tile(1, 128, 256, 4, 2), _FLOAT32),
    "experts_narrow_down_scaled": _always(Tile(1, 128, 1, 8, 2), _FLOAT32),
    "fp8_scaled": ({32: Tile(16, 64, 256, 4, 2), _ANY: Tile(128, 128, 128, 8, 2)}, _FLOAT32),
    "fp8_of_parts_scaled": _always(Tile(16, 64, 128, 4, 2), _FLOAT32),
}
# Which of two such tiles spills a few bytes at TP 2 depends on the architecture.
_SM120 = _WARP_MMA | {
    "experts_down": (_WARP_MMA["experts_down"][0] | {16: Tile(1, 64, 256, 4, 3)}, _FLOAT32),
}
# A wavefront is two warps wide, and an MI300X has little shared memory.
_AMD = _HOPPER | {
    "fp8": ({8: Tile(16, 16, 256, 1, 2), 32: Tile(32, 32, 128, 2, 2), 128: Tile(64, 64, 128, 4, 2),
             _ANY: Tile(128, 128, 64, 4, 2)}, _FLOAT32),
    "fp8_of_parts": _always(Tile(16, 16, 64, 1, 2), _FLOAT32),
    "experts_swiglu": ({16: Tile(16, 32, 128, 2, 2), _ANY: Tile(64, 128, 64, 4, 2)}, _FLOAT32),
    "experts_down": ({16: Tile(1, 64, 128, 4, 2), _ANY: Tile(1, 128, 64, 4, 2)}, _FLOAT32),
    "experts_narrow_down": _always(Tile(1, 32, 1, 4, 2), _FLOAT32),
    "sparse_attention": _always(Tile(1, 16, 16, 4, 1)),
    "indexer_scan": _always(Tile(32, 128, 1, 4, 2), Tile(16, 16)),
    "radix_select": _always(Tile(inner=8192, warps=4)),

    "fp8_triton": ({16: Tile(16, 64, 128, 4, 2), _ANY: Tile(64, 64, 64, 4, 2)}, _FLOAT32),
    "fp8_scaled": ({32: Tile(16, 64, 256, 4, 2), _ANY: Tile(128, 128, 128, 4, 2)}, _FLOAT32),
    # Enough programs with no split-K, whose sum before an all-reduce would be a launch.
    "fp8_of_parts_scaled": _always(Tile(16, 16, 256, 2, 1), _FLOAT32),
    "experts_swiglu_scaled": ({16: Tile(16, 64, 512, 4, 2), 32: Tile(32, 64, 512, 4, 2),
                               _ANY: Tile(64, 64, 512, 4, 2)}, _FLOAT32),
    "experts_down_scaled": _always(Tile(1, 128, 256, 2, 2), _FLOAT32),
    "experts_narrow_down_scaled": ({32: Tile(1, 128, 1, 4, 2), _ANY: Tile(1, 128, 1, 4, 1)},
                                   _FLOAT32),
    "indexer_scan_triton": _always(Tile(1, 256, 1, 4, 1), Tile(1, 16)),
}
_MI355X = _AMD | {"indexer_scan_triton": _always(Tile(1, 1024, 1, 4, 1), Tile(1, 16))}
# fmt: on
_TABLE = {name: _AMD if gpu.is_amd else _WARP_MMA for name, gpu in GPUS.items()}
_TABLE |= {"h100": _HOPPER, "b200": _B200, "mi355x": _MI355X, "rtx6000": _SM120, "gb10": _SM120}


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
    if near:
        return near[min(near)]
    is_triton_matmul = kernel.startswith(("fp8", "experts")) and kernel.endswith("_triton")
    if is_triton_matmul and _is_for_no_gpu(backend):
        return _INTERPRETED
    return default_tile(target_of(backend), key)


def default_tile(gpu: str, key: TuningKey) -> Tile:
    by_tokens, for_float32 = _TABLE[gpu][key.kernel]
    if key.dtype == "float32" and for_float32:
        return for_float32
    return next(tile for most, tile in by_tokens.items() if key.tokens <= most)


def target_of(backend: Backend) -> str:
    return backend.target or "h100"


def cores_of(backend: Backend) -> int:
    return _INTERPRETER_CORES if _is_for_no_gpu(backend) else GPUS[target_of(backend)].cores


def shared_bytes_of(backend: Backend) -> int:
    return 1024 * GPUS[target_of(backend)].shared_kibibytes


def _is_for_no_gpu(backend: Backend) -> bool:
    return backend.on_cpu and not backend.target


def choose_split_k(backend: Backend, tile: Tile, programs: int, steps: int) -> tuple[int, int]:
    """Split a reduction loop between programs: the number of parts, and the steps in each.

    Every core gets a program, and if the loop is long, enough warps to hide its reads.
    """
    cores = cores_of(backend)
    to_fill = _WARPS_A_CORE * cores // (programs * tile.warps)
    for_warps = min(to_fill, steps * tile.inner // _LONG_LOOP)
    per_part = max(steps // max(math.ceil(cores / programs), for_warps), 1)
    return math.ceil(steps / per_part), per_part
