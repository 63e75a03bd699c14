"""Fitting an engine to the measured rates of a host that has its experts, and saying so."""

from collections.abc import Callable
from typing import NamedTuple

from flashjax.engine.runner.host_experts.rates import measure_rates
from flashjax.model.transformer import Transformer
from flashjax.options import Options
from flashjax.planning.experts import hot_slots
from flashjax.planning.host_speed import DecodeEstimate
from flashjax.planning.limits import SchedulerConfig
from flashjax.utils.log import logger
from pallas_kernels.matmul.cpp import rounded_types


class Tuned(NamedTuple):
    limits: SchedulerConfig
    step_seconds: Callable[[int], float] | None = None  # What is expected, for a number of rows.


def tune_for_host(model: Transformer, options: Options, limits: SchedulerConfig) -> Tuned:
    """Measure the host, and choose the steps that stream. Experts on the device need nothing."""
    if (host := model.expert_host) is None:
        return Tuned(limits)
    config, rates = model.config, measure_rates(model)
    if limits.stream_experts_from and options.stream_experts_from is None:
        most = limits.max_num_batched_tokens * limits.ranks
        limits = limits._replace(stream_experts_from=rates.stream_from(config, most))
    estimate = DecodeEstimate(model, limits, rates)
    nodes = f" on {host.experts.num_nodes} NUMA nodes" * (host.experts.num_nodes > 1)
    disk = f" ({rates.read_seconds(1e9) ** -1:.1f} with the disk)" * (host.cached_share < 1)
    logger.info(
        f"{host.experts.num_threads} threads{nodes} read experts at {rates.memory_bytes / 1e9:.1f} "
        f"GB/s{disk}, and the link takes {rates.link_bytes / 1e9:.1f} GB/s; the device also holds "
        f"{hot_slots(config, limits.device_expert_share)} of each layer's "
        f"{config.n_routed_experts}; expect roughly {1 / estimate.seconds(1):,.1f} tokens/s for "
        "one sequence, before accepted drafts"
    )
    return Tuned(limits, estimate.seconds)


def expert_facts(model: Transformer, limits: SchedulerConfig) -> dict[str, object]:
    """For the start-up line."""
    if (backend := model.execution.host_backend) is None:
        return {}
    rounds = backend.rounds(model.config.hidden_size * model.config.moe_intermediate_size)
    return {
        "host_kernels": backend,
        "host_activations": rounded_types(backend) if rounds else "full",
        "device_expert_share": round(limits.device_expert_share, 3),
        "stream_experts_from": limits.stream_experts_from,
    }
