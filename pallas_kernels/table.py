"""Which module implements each operation, for each choice of kernels.

A module is imported when it is first chosen, so a CPU needs nothing of Pallas's Triton back end.
The modules of one operation have the same functions, with the same arguments.
"""

from typing import Literal

type Operation = Literal[
    "matmul", "experts", "attention", "hyper_connection", "norm_rope_store", "router", "indexer"
]

REFERENCE = "reference"

# The operation's folder, and the module there for xla, pallas and cpp.
# fmt: off
_TABLE: dict[Operation, tuple[str, dict[str, str]]] = {
    "matmul":           ("dense",     {"xla": "xla",     "pallas": "gpu", "cpp": "cpp"}),
    "experts":          ("experts",   {"xla": REFERENCE, "pallas": "gpu", "cpp": "cpp"}),
    "attention":        ("attention", {"xla": REFERENCE, "pallas": "gpu", "cpp": "cpp"}),
    "hyper_connection": ("hyper",     {"xla": REFERENCE, "pallas": "gpu", "cpp": "cpp"}),
    "norm_rope_store":  ("rows",      {"xla": REFERENCE, "pallas": "gpu", "cpp": REFERENCE}),
    "router":           ("router",    {"xla": REFERENCE, "pallas": "gpu", "cpp": REFERENCE}),
    "indexer":          ("indexer",   {"xla": REFERENCE, "pallas": "gpu", "cpp": "cpp"}),
}
# fmt: on
OPERATIONS = tuple(_TABLE)


def module_name(operation: Operation, kernels: str) -> str:
    """`kernels` may also be REFERENCE."""
    folder, modules = _TABLE[operation]
    return f"pallas_kernels.{folder}.{REFERENCE if kernels == REFERENCE else modules[kernels]}"
