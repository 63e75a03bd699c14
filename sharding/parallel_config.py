"""The mesh's shape, and the one table from a weight's logical axes to its axes. No JAX."""

import dataclasses
import math
from collections.abc import Iterator

DATA, TENSOR = "data", "tensor"
EVERY = (DATA, TENSOR)

type Axes = tuple[str | None, ...]
PADDED = "engram_rows"
"""This axis is a sum of primes, so it is padded to a multiple of its number of shards."""


@dataclasses.dataclass(frozen=True)
class ParallelConfig:
    """`data` ranks, each with its own requests and KV cache, of `tensor` devices each."""

    data: int = 1
    tensor: int = 1
    expert_parallel: bool = False
    # The forward pass sets these two for itself, from `context_parallel_from`.
    large_step: bool = False  # The tokens are split over a rank's devices.
    all_to_all_from: int = 0  # A rank's tokens; 0 for never.

    @property
    def size(self) -> int:
        return self.data * self.tensor

    @property
    def for_large_steps(self) -> "ParallelConfig":
        return dataclasses.replace(self, large_step=self.tensor > 1)

    def uses_all_to_all(self, tokens: int) -> bool:
        return 0 < self.all_to_all_from <= tokens

    def mesh_axes(self, logical: str | None) -> tuple[str, ...]:
        """The mesh axes that shard a logical axis. Whatever is not in this table is replicated.

        That includes the indexer and the router, so every device makes the same top-k choices.
        A large step splits a rank's tokens in place of attention's heads.
        """
        table: dict[str | None, tuple[str, ...]] = {
            **dict.fromkeys(["tokens"] if self.large_step else ["heads", "groups"], (TENSOR,)),
            "shared_width": (TENSOR,),
            "slot_width": (TENSOR,),  # Of the experts that each rank copies from the host.
            "vocab": (TENSOR,),
            "experts" if self.expert_parallel else "expert_width": EVERY,
            "engram_rows": EVERY,
        }
        return tuple(axis for axis in table.get(logical, ()) if getattr(self, axis) > 1)

    def parts(self, logical: str | None) -> int:
        return math.prod(getattr(self, axis) for axis in self.mesh_axes(logical))

    def shard_shape(self, shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
        return tuple(-(-size // self.parts(axis)) for size, axis in zip(shape, axes, strict=True))

    def padded_shape(self, shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
        shard = self.shard_shape(shape, axes)
        return tuple(size * self.parts(axis) for size, axis in zip(shard, axes, strict=True))

    @property
    def flags(self) -> str:
        sizes = (f"-{name} {n}" for name, n in (("tp", self.tensor), ("dp", self.data)) if n > 1)
        return " ".join([*sizes, *["--enable-expert-parallel"] * self.expert_parallel]) or "-tp 1"


def layouts_of(devices: int) -> Iterator[ParallelConfig]:
    """Every parallel configuration of this many devices, the most tensor-parallel first."""
    for tensor in range(devices, 0, -1):
        if devices % tensor == 0:
            for expert_parallel in (False, True) if devices > 1 else (False,):
                yield ParallelConfig(devices // tensor, tensor, expert_parallel)
