"""Estimates of speed with the routed experts on the host, from its rates. Routing is even."""

import math
from typing import NamedTuple

from flashjax.config import ModelConfig
from flashjax.model.block import Block
from flashjax.model.transformer import Transformer
from flashjax.planning.experts import (
    FEWEST_STREAMED,
    bytes_per_expert,
    hot_slots,
    weights_per_expert,
)
from flashjax.planning.flops import dense_bytes, distinct_experts
from flashjax.planning.limits import SchedulerConfig
from flashjax.planning.machines import Gpu
from flashjax.planning.speed import Rows, SpeedEstimate
from pallas_kernels import gpus
from sharding.parallel_config import ParallelConfig

# These are assumptions. The first is a layer's two transfers, and the launches around them.
_HAND_OFF_SECONDS, _GPU_READ_SHARE = 150e-6, 0.7


class HostRates(NamedTuple):
    """What a host does in a second. An engine measures them, and `flashjax plan` assumes them."""

    memory_bytes: float  # Of experts that are multiplied by one token.
    flops: float  # With many tokens for each expert.
    link_bytes: float  # Of experts that are gathered and uploaded.
    disk_bytes: float = math.inf
    cached_share: float = 1  # Of the experts, in memory.

    def read_seconds(self, size: float) -> float:
        return size / self.memory_bytes + size * (1 - self.cached_share) / self.disk_bytes

    def host_seconds(self, config: ModelConfig, tokens: float, share: float) -> float:
        """For a layer's experts on the host, if the device has `share` of them."""
        weights = weights_per_expert(config)
        flops = 2 * tokens * config.num_experts_per_tok * weights * _cold(config, share)
        return max(self.read_seconds(_cold_bytes(config, tokens, share)), flops / self.flops)

    def stream_seconds(self, config: ModelConfig, tokens: float, share: float) -> float:
        """For the same experts to reach the device."""
        size = _cold_bytes(config, tokens, share)
        return max(self.read_seconds(size), size / self.link_bytes)

    def stream_from(self, config: ModelConfig, most: int) -> int:
        """The fewest tokens for which streaming beats the host; 0 if that is over `most`."""
        sizes = range(FEWEST_STREAMED, most + 1)
        gains = (self.host_seconds(config, n, 0) - self.stream_seconds(config, n, 0) for n in sizes)
        return next((size for size, gain in zip(sizes, gains, strict=True) if gain > 0), 0)


class DecodeEstimate:
    """A small step on the engine's own device, whose dense part is bound by reading its weights."""

    def __init__(self, model: Transformer, limits: SchedulerConfig, rates: HostRates) -> None:
        self._model, self._share, self._rates = model, limits.device_expert_share, rates
        backend, self._device_bytes = model.execution.backend, rates.memory_bytes
        if not backend.on_cpu:
            each = gpus.GPUS[backend.target].terabytes_per_s * 1e12 * _GPU_READ_SHARE
            self._device_bytes = each * model.execution.mesh.parallel.tensor
        self._dense = dense_bytes(model) / self._device_bytes

    def seconds(self, rows: int) -> float:
        """With the drafter's experts for one sequence, if there is a drafter."""
        total, config = self._dense, self._model.config
        for layer, moe in self._model.moe_layers().items():
            own, tokens = moe.gate.config, rows
            if layer >= config.num_hidden_layers:
                tokens = config.dspark_block_size
            hot = _cold_bytes(own, tokens, 0) - _cold_bytes(own, tokens, self._share)
            parts = self._rates.host_seconds(own, tokens, self._share), hot / self._device_bytes
            both = sum if self._model.execution.backend.on_cpu else max  # A CPU shares its cores.
            total += both(parts) + _HAND_OFF_SECONDS
        return total


class HostSpeedEstimate(SpeedEstimate):
    """`SpeedEstimate`, with the experts that the device lacks on a host that has these rates."""

    def __init__(
        self,
        model: Transformer,
        gpu: Gpu,
        layout: ParallelConfig,
        limits: SchedulerConfig,
        rates: HostRates,
    ) -> None:
        super().__init__(model, gpu, layout, limits)
        self._rates = rates

    def _experts(self, block: Block, rows: Rows, parallel: ParallelConfig) -> float:
        config, share = block.ffn.gate.config, self._limits.device_expert_share
        on_device = super()._experts(block, rows, parallel)
        if self._limits.streams_experts(rows.tokens):
            return max(self._rates.stream_seconds(config, rows.tokens, share), on_device)
        on_host = self._rates.host_seconds(config, rows.tokens, share)
        return max(on_host, on_device * (1 - _cold(config, share))) + _HAND_OFF_SECONDS


def _cold(config: ModelConfig, share: float) -> float:
    return 1 - hot_slots(config, share) / config.n_routed_experts


def _cold_bytes(config: ModelConfig, tokens: float, share: float) -> float:
    used = distinct_experts(config.n_routed_experts, config.num_experts_per_tok, tokens)
    return used * _cold(config, share) * bytes_per_expert(config)
