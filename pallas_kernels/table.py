"""Which module implements each operation, for each choice of kernels.

A module is imported when it is first chosen, so a CPU needs nothing of Pallas's Triton back end.
The modules of one operation have the same functions, with the same arguments.
"""

from typing import Literal

type Operation = Literal[
    "matmul", "experts", "attention", "hyper_connection", "norm_rope_store", "router", "indexer"
]
type Kernels = Literal["xla", "pallas", "triton", "cpp"]

REFERENCE, _PALLAS, _TRITON = "reference", "pallas_triton", "native_triton"

_COLUMNS = "xla", "pallas", "triton", "cpp"
# The operation's folder, and the module there for each of those columns.
# fmt: off
_TABLE: dict[Operation, tuple[str, ...]] = {
    "matmul":           ("matmul",           "xla",     _PALLAS, _TRITON, "cpp"),
    "experts":          ("moe",              REFERENCE, _PALLAS, _TRITON, "cpp"),
    "attention":        ("attention",        REFERENCE, _PALLAS, _PALLAS, "cpp"),
    "hyper_connection": ("hyper_connection", REFERENCE, _PALLAS, _PALLAS, "cpp"),
    "norm_rope_store":  ("norm_rope_store",  REFERENCE, _PALLAS, _PALLAS, REFERENCE),
    "router":           ("router",           REFERENCE, _PALLAS, _PALLAS, REFERENCE),
    "indexer":          ("indexer",          REFERENCE, _PALLAS, _TRITON, "cpp"),
}
# fmt: on
OPERATIONS = tuple(_TABLE)
TRITON_OPERATIONS = tuple(name for name, row in _TABLE.items() if _TRITON in row)


def module_name(operation: Operation, kernels: str) -> str:
    """The module that implements an operation. `kernels` may also be REFERENCE."""
    folder, *modules = _TABLE[operation]
    module = REFERENCE if kernels == REFERENCE else modules[_COLUMNS.index(kernels)]
    return f"pallas_kernels.{folder}.{module}"
