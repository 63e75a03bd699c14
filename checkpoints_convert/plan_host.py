"""`flashjax plan` for GPUs that the routed experts do not fit: the host's part, and the speed."""

import math
from typing import NamedTuple

from checkpoints_convert.plan_memory import Plan, gpu_model, pool_bytes
from checkpoints_convert.plan_speed import PROMPTS
from flashjax.config import ModelConfig
from flashjax.errors import FlashjaxError
from flashjax.model.transformer import Transformer
from flashjax.options import Options
from flashjax.planning import memory
from flashjax.planning.experts import expert_bytes, hot_slots
from flashjax.planning.host_speed import HostRates, HostSpeedEstimate
from flashjax.planning.machines import Gpu, Host
from flashjax.planning.placement import workable_layouts
from flashjax.planning.weight_placement import (
    ExpertPlacement,
    Memory,
    place_engram,
    place_experts,
    why_not_on_host,
)
from flashjax.utils.table import text_table

_REACHED = 0.7  # An assumption: the share of the memory's, the link's and the disk's nominal rates.
_PASSES_TO_UPLOAD = 4  # Over the host's memory: to gather, and through the driver's own buffer.
_SEQUENCES = 1, 8, 32


class HostPlan(NamedTuple):
    model: Transformer
    device: Plan
    experts: ExpertPlacement
    rates: HostRates


def host_plan_for(config: ModelConfig, gpu: Gpu, count: int, host: Host) -> HostPlan | None:
    """What the engine would choose by default under `-tp`, or None if that is not the host."""
    model, options = gpu_model(config), Options(tensor_parallel_size=count)
    divides = options.layout in workable_layouts(model, count)
    if count > gpu.per_host or not divides or why_not_on_host(model, options):
        return None
    pool = pool_bytes(gpu)
    rest = int(gpu.gibibytes * 2**30) - pool
    free = Memory(pool, rest if gpu.shares_host_memory else host.memory_bytes)
    experts, model = place_experts(model, options, free), gpu_model(config, has_experts=False)
    if experts.place == "device":
        return None
    try:
        engram, left = place_engram(model, options, free, experts.place)
        limits = memory.choose_limits(model, options, left, warn=False)
    except FlashjaxError:
        return None
    reads = host.memory_gigabytes_per_s * 1e9 * _REACHED
    link = min(count * gpu.host_link_gigabytes_per_s * 1e9 * _REACHED, reads / _PASSES_TO_UPLOAD)
    disk = host.disk_gigabytes_per_s * 1e9 * _REACHED
    rates = HostRates(reads, host.teraflops * 1e12, link, disk, experts.cached_share)
    stream_from = rates.stream_from(config, limits.max_num_batched_tokens)
    limits = limits._replace(stream_experts_from=stream_from)
    return HostPlan(model, Plan.of(model, options.layout, limits, engram), experts, rates)


def host_report(plan: HostPlan, gpu: Gpu, host: Host) -> list[str]:
    """Its paragraphs."""
    model, device, experts, _ = plan
    config, limits = model.config, device.limits
    sizes = device.weights, device.hot_experts, device.slots, device.scratch, device.pages
    table = [
        ["GB on each GPU", "Weights", "Hot experts", "Slots", "Scratch", "Pages", "Cached tokens"],
        [
            device.layout.flags,
            *(f"{size / 1e9:.1f}" for size in sizes),
            f"{limits.num_pages * limits.block_size:,}",
        ],
    ]
    size, tables = expert_bytes(model), device.host_tables
    needs = size / memory.TABLE_SHARE, size + tables / memory.TABLE_SHARE
    least, most = (math.ceil(each / 2**30) for each in needs)
    lines = [
        f"The routed experts stay on the {experts.place}, as {experts.reason}.",
        f"  On the GPU too: the {hot_slots(config, limits.device_expert_share)} most used of each "
        f"layer's {config.n_routed_experts}",
        *[f"  Free host memory: {least} GiB holds the experts, and {most} GiB Engram too"]
        * (not gpu.shares_host_memory),
        f"  Engram: on the {device.engram}",
        f"  The longest context: {limits.max_model_len:,} tokens",
        f"  Steps of {limits.stream_experts_from:,} tokens or more stream experts through the GPU"
        if limits.stream_experts_from
        else "  No step is large enough to gain by streaming the experts through the GPU",
    ]
    return [text_table(table), "\n".join(lines), _speeds(plan, gpu, host)]


def _speeds(plan: HostPlan, gpu: Gpu, host: Host) -> str:
    limits = plan.device.limits._replace(num_drafts=0)
    estimate = HostSpeedEstimate(plan.model, gpu, plan.device.layout, limits, plan.rates)
    context = min(PROMPTS["8K"], limits.max_model_len)
    columns = {
        f"Tokens/s of {count}": count / sum(estimate.decode(count, context).values())
        for count in _SEQUENCES
    } | {
        f"Prefill {name}, s": sum(estimate.prefill(length).values())
        for name, length in PROMPTS.items()
        if length <= limits.max_model_len
    }
    values = (f"{value:,.1f}" for value in columns.values())
    table = [["An estimate, not measured", *columns], [plan.device.layout.flags, *values]]
    disk = f", its disk {host.disk_gigabytes_per_s:g} GB/s" * (plan.experts.place == "disk")
    return (
        f"{text_table(table)}\n"
        "The rates are of that many sequences together, with no drafts and with even routing.\n"
        f"The host's memory is taken to read {host.memory_gigabytes_per_s:g} GB/s{disk} and each "
        f"link {gpu.host_link_gigabytes_per_s:g} GB/s, of which {_REACHED:.0%} is reached.\n"
        f"Its cores are taken to do {host.teraflops:g} TFLOP/s. Reading Engram is not counted."
    )
