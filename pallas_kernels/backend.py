"""Which implementation of each operation runs, and on what."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.table import OPERATIONS, REFERENCE, Operation, module_name
from pallas_kernels.tuning import Tile, TuningKey


@dataclasses.dataclass(frozen=True)
class Backend:
    """The choice of kernels, which every operation takes as a static argument.

    It is immutable, so any thread may use it. It names its platform so that code can be compiled
    for a device that is absent.
    """

    kernels: Literal["xla", "pallas", "cpp"]
    platform: Literal["cpu", "gpu"]
    # For cpp, the instructions to use. Otherwise the GPU, whose tiles pallas takes.
    target: str = ""
    tuned: tuple[tuple[TuningKey, Tile], ...] = ()
    replaced: tuple[Operation, ...] = ()  # These run on their reference implementations.
    # For cpp: a matmul with this many weights may round its inputs. With None, none does.
    rounds_from: int | None = None
    # Called for each tile that a kernel looks up, which is how the autotuner finds them.
    record_key: Callable[[TuningKey], None] | None = dataclasses.field(default=None, repr=False)

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def on_amd(self) -> bool:
        return self.target.startswith("mi")

    @property
    def xla(self) -> "Backend":
        """XLA's kernels, on the same device."""
        return Backend("xla", self.platform, "" if self.on_cpu else self.target)

    @property
    def reference(self) -> "Backend":
        return dataclasses.replace(self.xla, replaced=OPERATIONS)

    def rounds(self, weights: int) -> bool:
        return self.rounds_from is not None and weights >= self.rounds_from

    def is_reference(self, operation: Operation) -> bool:
        return self._module_name(operation) == module_name(operation, REFERENCE)

    def implementation(self, operation: Operation) -> Any:
        return importlib.import_module(self._module_name(operation))

    def _module_name(self, operation: Operation) -> str:
        return module_name(operation, REFERENCE if operation in self.replaced else self.kernels)

    def __str__(self) -> str:
        notes = [self.target] if self.kernels == "cpp" else []
        notes += ["interpreted"] if self.kernels == "pallas" and self.on_cpu else []
        notes += [f"the reference for {' and '.join(self.replaced)}"] if self.replaced else []
        return f"{self.kernels} ({'; '.join(notes)})" if notes else self.kernels


def einsum_f32(
    subscripts: str, a: Float[Array, "..."], b: Float[Array, "..."]
) -> Float[Array, "..."]:
    """An einsum summed in float32. Float32 operands keep every bit; a GPU's default is TF32."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


def largest_divisor(size: int, limit: int, multiple_of: int = 1) -> int:
    """The largest block of at most `limit` that tiles `size`; the smallest, if none is so small."""
    blocks = [n for n in range(multiple_of, size + 1, multiple_of) if size % n == 0] or [size]
    return max((n for n in blocks if n <= limit), default=blocks[0])


def quotient(x: Array, size: int) -> Array:
    """`//` without its corrections for negative numbers."""
    return lax.div(x, x.dtype.type(size))
