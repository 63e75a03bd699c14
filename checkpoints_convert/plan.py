"""`flashjax plan`: a model's memory on some GPUs in each parallel layout, from shapes alone."""

import dataclasses
import shlex
from typing import NamedTuple

from flashjax.cache.layout import size_in_bytes
from flashjax.checkpoint.manifest import weights_of
from flashjax.config import ModelConfig
from flashjax.errors import FlashjaxError
from flashjax.model.transformer import ExecutionConfig, Transformer
from flashjax.options import Options
from flashjax.planning import memory
from flashjax.planning.flops import active
from flashjax.planning.limits import SchedulerConfig
from flashjax.planning.placement import footprint, workable_layouts
from flashjax.runtime.device import DEFAULT_SHARE
from flashjax.utils.log import size_text
from flashjax.utils.table import text_table
from flashjax.utils.terminal import printable
from pallas_kernels import gpus
from pallas_kernels.backend import Backend
from sharding.parallel_config import ParallelConfig


class Gpu(NamedTuple):
    """A GPU's nominal figures; none was measured."""

    gibibytes: float
    terabytes_per_s: float
    teraflops: float  # Dense, in bfloat16.
    per_host: int
    shares_host_memory: bool = False


def _like(target: str, gibibytes: float, per_host: int = 8) -> Gpu:
    rates = gpus.GPUS[target]
    return Gpu(gibibytes, rates.terabytes_per_s, rates.teraflops, per_host)


GPUS = {
    "h100": _like("h100", 79.6),
    "h200": _like("h100", 140.4)._replace(terabytes_per_s=4.8),
    "b200": _like("b200", 179),
    "gb200": _like("b200", 185, 4)._replace(teraflops=2500),
    "mi300x": _like("mi300x", 192),
    "mi325x": _like("mi300x", 256)._replace(terabytes_per_s=6),
    "mi355x": _like("mi355x", 288),
    "a100": _like("a100", 79.2),
    "rtx3090": _like("rtx3090", 23.5),
    "rtx4090": _like("rtx4090", 23.5),
    "rtx6000": _like("rtx6000", 95),
    "gb10": _like("gb10", 112, 1)._replace(shares_host_memory=True),  # Of 119.7 in all.
}


@dataclasses.dataclass(frozen=True)
class Plan:
    """The memory that one parallel layout needs. Sizes are in bytes, for each device."""

    layout: ParallelConfig
    limits: SchedulerConfig
    weights: int
    tables: int  # The Engram tables; 0 if the host has them.
    host_tables: int
    slots: int
    pages: int
    scratch: int

    @property
    def total(self) -> int:
        return self.weights + self.tables + self.slots + self.pages + self.scratch


def gpu_model(config: ModelConfig) -> Transformer:
    return Transformer(config, ExecutionConfig("bfloat16", True, Backend("pallas", "gpu")))


def plan_for(model: Transformer, gpu: Gpu, layout: ParallelConfig) -> Plan | None:
    """Work out what the engine would choose by default, or None if the model does not fit."""
    weights, shards, tables = footprint(model, layout)
    free = int(gpu.gibibytes * 2**30 * DEFAULT_SHARE) - weights
    options = Options(
        tensor_parallel_size=layout.tensor,
        data_parallel_size=layout.data,
        enable_expert_parallel=layout.expert_parallel,
    )
    on_device = shards if memory.tables_fit_on_device(model, options, shards, free) else 0
    try:
        limits = memory.choose_limits(model, options, free - on_device, warn=False)
    except FlashjaxError:
        return None
    pages = size_in_bytes(memory.cache_layout(model, limits).abstract().pages) // limits.ranks
    slots = memory.slot_bytes(model, limits, layout)
    scratch = memory.scratch_estimate(model, limits, layout)
    on_host = 0 if on_device else tables
    return Plan(layout, limits, weights, on_device, on_host, slots, pages, scratch)


def report(
    config: ModelConfig, name: str, gpu_name: str, count: int, revision: str | None = None
) -> str:
    model, gpu = gpu_model(config), GPUS[gpu_name]
    plans = {layout: plan_for(model, gpu, layout) for layout in workable_layouts(model, count)}
    title = f"{count} x {gpu_name.upper()}"
    if not (fitting := [plan for plan in plans.values() if plan]):
        counts = (
            n
            for n in (1, 2, 4, 8, 16, 32, 64)
            if any(plan_for(model, gpu, each) for each in workable_layouts(model, n))
        )
        cause = "does not fit in" if plans else "cannot be divided among"
        fix = f"use --count {least}" if (least := next(counts, None)) else "use a larger GPU"
        raise FlashjaxError(f"the model {cause} {title}; {fix}")

    rows = [["GB on each GPU", "Weights", "Engram", "Slots", "Scratch", "Pages", "Cached tokens"]]
    rows += [_table_row(model, gpu, layout, plan) for layout, plan in plans.items()]
    # More tensor parallelism reads less per token, and expert parallelism makes wider matmuls.
    best = max(fitting, key=lambda plan: (plan.layout.tensor, plan.layout.expert_parallel))
    hosts = next(n for n in range(1, count + 1) if count % n == 0 and count // n <= gpu.per_host)
    command = f"flashjax serve {shlex.quote(name)} {best.layout.flags}"
    if best.host_tables and gpu.shares_host_memory:
        command += " --engram disk"
    if revision:
        command += f" --revision {shlex.quote(revision)}"
    if hosts > 1:
        command += f" --nnodes {hosts} --node-rank RANK --master-addr FIRST_HOST"
    heading = f"{name} on {title}, using {DEFAULT_SHARE:.0%} of {gpu.gibibytes:g} GiB each"
    parts = printable(heading), text_table(rows), _details(model, gpu, best), printable(command)
    return "\n\n".join(parts)


def _table_row(
    model: Transformer, gpu: Gpu, layout: ParallelConfig, plan: Plan | None
) -> list[str]:
    weights = f"{footprint(model, layout).weights / 1e9:.1f}"
    if plan is None:
        return [layout.flags, weights, "", "", "", "", "does not fit"]
    elsewhere = "disk" if gpu.shares_host_memory else "host"
    engram = elsewhere if plan.host_tables else f"{plan.tables / 1e9:.1f}"
    sizes = (f"{size / 1e9:.1f}" for size in (plan.slots, plan.scratch, plan.pages))
    tokens = plan.limits.num_pages * plan.limits.block_size * layout.data
    return [layout.flags, weights, engram, *sizes, f"{tokens:,}"]


def _details(model: Transformer, gpu: Gpu, plan: Plan) -> str:
    """Describe a plan's host memory, longest context and roofline."""
    used, layout = active(model), plan.layout
    uploaded = (w for w in weights_of(model) if plan.tables or ".embed." not in w.names[0])
    shard = max(weight.size for weight in uploaded) // layout.size
    tables = f"{size_text(plan.host_tables)} for Engram (none with --engram disk), and "
    holds_tables = bool(plan.host_tables) and not gpu.shares_host_memory
    decode = layout.tensor * gpu.terabytes_per_s * 1e12 / used.output_bytes
    prefill = layout.size * gpu.teraflops * 1e12 / (2 * max(used.prompt_parameters, 1))
    return (
        f"For {layout.flags}:\n"
        f"  Each host: {tables * holds_tables}{size_text(shard)} while loading\n"
        f"  The longest context: {plan.limits.max_model_len:,} tokens\n"
        "  Roofline estimate, not measured; an upper bound that counts only the weights' matmuls:\n"
        f"    one sequence decodes at most {decode:,.0f} tokens/s without speculative decoding\n"
        f"    a long prefill takes in at most {prefill:,.0f} tokens/s"
    )
