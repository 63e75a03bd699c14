"""The memory that an engine would take on each GPU, from shapes alone."""

import dataclasses
from typing import Self

from flashjax.cache.layout import size_in_bytes
from flashjax.checkpoint.weights import Place
from flashjax.config import ModelConfig
from flashjax.errors import FlashjaxError
from flashjax.model.transformer import ExecutionConfig, Transformer
from flashjax.options import Options
from flashjax.planning import memory
from flashjax.planning.limits import SchedulerConfig
from flashjax.planning.machines import ANY_HOST, Gpu, Host
from flashjax.planning.placement import footprint
from flashjax.planning.weight_placement import Memory, place_engram
from flashjax.runtime.device import DEFAULT_SHARE
from pallas_kernels.backend import Backend
from sharding.parallel_config import ParallelConfig


@dataclasses.dataclass(frozen=True)
class Plan:
    """The memory that one parallel layout needs. Sizes are in bytes, for each device."""

    layout: ParallelConfig
    limits: SchedulerConfig
    engram: Place
    weights: int
    copies: int  # Of the weights that large steps need whole.
    hot_experts: int  # If the host has the routed experts.
    tables: int  # The Engram tables; 0 if they are off the device.
    host_tables: int
    slots: int
    pages: int
    scratch: int

    @classmethod
    def of(
        cls, model: Transformer, layout: ParallelConfig, limits: SchedulerConfig, engram: Place
    ) -> Self:
        sizes = footprint(model, layout)
        return cls(
            *(layout, limits, engram),
            weights=sizes.without_experts if model.execution.host_backend else sizes.weights,
            copies=memory.copy_bytes(model, limits, layout),
            hot_experts=memory.hot_expert_bytes(model, limits, layout),
            tables=sizes.table_shards if engram == "device" else 0,
            host_tables=0 if engram == "device" else sizes.tables,
            slots=memory.slot_bytes(model, limits, layout),
            pages=size_in_bytes(memory.cache_layout(model, limits).abstract().pages)
            // limits.ranks,
            scratch=memory.scratch_estimate(model, limits, layout),
        )

    @property
    def total(self) -> int:
        weights = self.weights + self.copies + self.hot_experts + self.tables
        return weights + self.slots + self.pages + self.scratch


def gpu_model(config: ModelConfig, has_experts: bool = True) -> Transformer:
    host = None if has_experts else Backend("cpp", "cpu")
    execution = ExecutionConfig("bfloat16", True, Backend("pallas", "gpu"), host_backend=host)
    return Transformer(config, execution)


def pool_bytes(gpu: Gpu) -> int:
    """JAX's share of a GPU, by default."""
    return int(gpu.gibibytes * 2**30 * DEFAULT_SHARE)


def plan_for(
    model: Transformer, gpu: Gpu, layout: ParallelConfig, host: Host = ANY_HOST
) -> Plan | None:
    """What the engine would choose by default, or None if the GPUs cannot hold the experts."""
    options = Options(
        tensor_parallel_size=layout.tensor,
        data_parallel_size=layout.data,
        enable_expert_parallel=layout.expert_parallel,
    )
    free = Memory(pool_bytes(gpu), 0 if gpu.shares_host_memory else host.memory_bytes)
    try:
        engram, left = place_engram(model, options, free, "device")
        limits = memory.choose_limits(model, options, left, warn=False)
    except FlashjaxError:
        return None
    return Plan.of(model, layout, limits, engram)
