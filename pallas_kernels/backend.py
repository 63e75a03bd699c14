"""Which implementation of each operation runs, and on what."""

import dataclasses
import importlib
from collections.abc import Callable, Collection
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.formats import BLOCK
from pallas_kernels.gpus import GPUS
from pallas_kernels.launches import Launch
from pallas_kernels.table import (
    OPERATIONS,
    REFERENCE,
    TRITON_OPERATIONS,
    Kernels,
    Operation,
    module_name,
)
from pallas_kernels.tuning import Tile, TuningKey

_SMALL_OPERATIONS: tuple[Operation, ...] = "norm_rope_store", "router"


@dataclasses.dataclass(frozen=True)
class Backend:
    """The choice of kernels, which every operation takes as a static argument.

    It is immutable, so any thread may use it. It names its platform so that code can be compiled
    for a device that is absent.
    """

    kernels: Kernels
    platform: Literal["cpu", "gpu"]
    # For cpp, the instructions to use. Otherwise the GPU, whose tiles the kernels take.
    target: str = ""
    tuned: tuple[tuple[TuningKey, Tile], ...] = ()
    replaced: tuple[Operation, ...] = ()  # These run on their reference implementations.
    # For cpp: a matmul with this many weights may round its inputs. With None, none does.
    rounds_from: int | None = None
    triton_for: tuple[Operation, ...] = ()  # With pallas, these run on native Triton.
    # These round the inputs of quantised weights to MXFP8. Only triton and the references can.
    mxfp8_for: tuple[Operation, ...] = ()
    differentiable: bool = dataclasses.field(default=False, repr=False)  # See `for_gradients`.
    # Called for each tile that a kernel looks up, which is how the autotuner finds them.
    record_key: Callable[[TuningKey], None] | None = dataclasses.field(default=None, repr=False)
    # Called in place of each launch, which is how the offline compiler finds them.
    record_launch: Callable[[Launch], None] | None = dataclasses.field(default=None, repr=False)

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def on_amd(self) -> bool:
        return self.target in GPUS and GPUS[self.target].is_amd

    @property
    def has_fp8(self) -> bool:
        return self.target not in GPUS or GPUS[self.target].has_fp8

    @property
    def has_block_scaling(self) -> bool:
        return self.target in GPUS and GPUS[self.target].has_block_scaling

    @property
    def has_gpu_kernels(self) -> bool:
        """On a CPU they are interpreted."""
        return self.kernels in ("pallas", "triton")

    @property
    def xla(self) -> "Backend":
        """XLA's kernels, on the same device."""
        return Backend("xla", self.platform, "" if self.on_cpu else self.target)

    @property
    def reference(self) -> "Backend":
        """The references, with inputs rounded as these kernels round them to MXFP8."""
        return dataclasses.replace(self.xla, replaced=OPERATIONS, mxfp8_for=self.mxfp8_for)

    @property
    def for_gradients(self) -> "Backend":
        """The large operations get their references' derivatives. The small ones run on those."""
        replaced = tuple(dict.fromkeys((*self.replaced, *_SMALL_OPERATIONS)))
        return dataclasses.replace(self, differentiable=True, replaced=replaced)

    @property
    def oracle(self) -> "Backend":
        """The quickest kernels whose results these must match."""
        return self.reference if self.mxfp8_for else self.xla

    def rounds(self, weights: int) -> bool:
        return self.rounds_from is not None and weights >= self.rounds_from

    def rounds_to_mxfp8(self, operation: Operation, dtype: DTypeLike, inner: int) -> bool:
        return (
            operation in self.mxfp8_for and jnp.dtype(dtype) == jnp.bfloat16 and inner % BLOCK == 0
        )

    def without_triton_for(self, operations: Collection[Operation]) -> "Backend":
        triton_for, mxfp8_for = (
            tuple(name for name in own if name not in operations)
            for own in (self.triton_for, self.mxfp8_for)
        )
        return dataclasses.replace(self, triton_for=triton_for, mxfp8_for=mxfp8_for)

    def is_reference(self, operation: Operation) -> bool:
        return self._module_name(operation) == module_name(operation, REFERENCE)

    def implementation(self, operation: Operation) -> Any:
        return importlib.import_module(self._module_name(operation))

    def kernels_for(self, operation: Operation) -> str:
        if operation in self.replaced:
            return REFERENCE
        if self.kernels == "triton" and operation not in TRITON_OPERATIONS:
            return "pallas"
        return "triton" if operation in self.triton_for else self.kernels

    def tile_suffix(self, operation: Operation) -> str:
        """The two GPU back ends have tiles of their own."""
        return "_triton" if self.kernels_for(operation) == "triton" else ""

    def run(self, launch: Launch) -> Any:
        """Call the kernel, or only record it. Tracing its body is most of the time to trace."""
        if not self.record_launch:
            return launch.function(*launch.operands)
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), launch.operands)
        self.record_launch(launch._replace(operands=shapes))
        return jax.tree.map(jnp.zeros_like, launch.results)

    def _module_name(self, operation: Operation) -> str:
        return module_name(operation, self.kernels_for(operation))

    def __str__(self) -> str:
        notes = [self.target] if self.kernels == "cpp" else []
        notes += ["interpreted"] if self.has_gpu_kernels and self.on_cpu else []
        notes += [f"triton for {' and '.join(self.triton_for)}"] if self.triton_for else []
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
