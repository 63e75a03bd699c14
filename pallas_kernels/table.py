"""Which module implements each operation, for each choice of kernels.

A module is imported when it is first chosen, so a CPU needs nothing of Pallas's Triton back end.
The modules of one operation have the same functions, with the same arguments.
"""

from typing import Literal

type Operation = Literal[
    "matmul", "experts", "attention", "hyper_connection", "norm_rope_store", "router", "indexer"
]

REFERENCE, _GPU = "reference", "pallas_triton"

# The operation's folder, and the module there for xla, pallas and cpp.
# fmt: off
_TABLE: dict[Operation, tuple[str, dict[str, str]]] = {
    "matmul":           ("matmul",           {"xla": "xla",     "pallas": _GPU, "cpp": "cpp"}),
    "experts":          ("moe",              {"xla": REFERENCE, "pallas": _GPU, "cpp": "cpp"}),
    "attention":        ("attention",        {"xla": REFERENCE, "pallas": _GPU, "cpp": "cpp"}),
    "hyper_connection": ("hyper_connection", {"xla": REFERENCE, "pallas": _GPU, "cpp": "cpp"}),
    "norm_rope_store":  ("norm_rope_store",  {"xla": REFERENCE, "pallas": _GPU, "cpp": REFERENCE}),
    "router":           ("router",           {"xla": REFERENCE, "pallas": _GPU, "cpp": REFERENCE}),
    "indexer":          ("indexer",          {"xla": REFERENCE, "pallas": _GPU, "cpp": "cpp"}),
}
# fmt: on
OPERATIONS = tuple(_TABLE)


def module_name(operation: Operation, kernels: str) -> str:
    """The module that implements an operation. `kernels` may also be REFERENCE."""
    folder, modules = _TABLE[operation]
    return f"pallas_kernels.{folder}.{REFERENCE if kernels == REFERENCE else modules[kernels]}"
