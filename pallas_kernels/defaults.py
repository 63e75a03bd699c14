"""Which back end runs each operation on each GPU."""

from pallas_kernels.backend import Backend
from pallas_kernels.gpus import GPUS
from pallas_kernels.table import Operation

_MATMULS: tuple[Operation, ...] = "matmul", "experts"
# Native Triton is the default only where Pallas's instructions would hold it under the roofline.
# For each GPU, those operations if their inputs may be rounded to MXFP8, and if they may not.
_TRITON_FOR: dict[str, tuple[tuple[Operation, ...], tuple[Operation, ...]]] = {
    "b200": (("experts", "indexer"), ("indexer",)),
    "mi300x": (("experts", "indexer"), ("experts", "indexer")),
    "mi355x": (("matmul", "experts", "indexer"), ("experts", "indexer")),
}


def backend_for(target: str, kernels: str = "auto", may_round: bool = True) -> Backend:
    """`kernels` is auto, pallas or triton."""
    rounds = may_round and GPUS[target].has_block_scaling
    if kernels == "triton":
        return Backend("triton", "gpu", target, mxfp8_for=_MATMULS if rounds else ())
    native = _TRITON_FOR.get(target, ((), ()))[not may_round] if kernels == "auto" else ()
    rounded = tuple(name for name in native if rounds and name in _MATMULS)
    return Backend("pallas", "gpu", target, triton_for=native, mxfp8_for=rounded)
