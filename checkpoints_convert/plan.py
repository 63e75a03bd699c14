"""`flashjax plan`: a model's memory and speed on some GPUs in each layout, from shapes alone."""

import shlex

from checkpoints_convert.plan_host import host_plan_for, host_report
from checkpoints_convert.plan_memory import Plan, gpu_model, plan_for
from checkpoints_convert.plan_speed import Speeds, speed_table, splitting_pays
from flashjax.checkpoint.manifest import weights_of
from flashjax.config import ModelConfig
from flashjax.errors import FlashjaxError
from flashjax.model.transformer import Transformer
from flashjax.planning.machines import ANY_HOST, GPUS, Gpu, Host
from flashjax.planning.placement import footprint, workable_layouts
from flashjax.runtime.device import DEFAULT_SHARE
from flashjax.utils.log import size_text
from flashjax.utils.table import text_table
from flashjax.utils.terminal import printable
from sharding.parallel_config import ParallelConfig


def report(
    config: ModelConfig,
    name: str,
    gpu_name: str,
    count: int,
    revision: str | None = None,
    host: Host = ANY_HOST,
) -> str:
    model, gpu = gpu_model(config), GPUS[gpu_name]
    plans = {each: plan_for(model, gpu, each, host) for each in workable_layouts(model, count)}
    title = f"{count} x {gpu_name.upper()}"
    heading = printable(
        f"{name} on {title}, using {DEFAULT_SHARE:.0%} of {gpu.gibibytes:g} GiB each"
    )
    if not (fitting := [plan for plan in plans.values() if plan]):
        counts = (
            n
            for n in (1, 2, 4, 8, 16, 32, 64)
            if any(plan_for(model, gpu, each) for each in workable_layouts(model, n))
        )
        fix = f"use --count {least}" if (least := next(counts, None)) else "use a larger GPU"
        if offloaded := host_plan_for(config, gpu, count, host):
            command = printable(_command(name, revision, gpu, offloaded.device))
            faster = f"To keep all the experts on GPUs, which is far faster, {fix}."
            return "\n\n".join([heading, *host_report(offloaded, gpu, host), faster, command])
        cause = "does not fit in" if plans else "cannot be divided among"
        raise FlashjaxError(f"the model {cause} {title}; {fix}")

    sizes = "Weights", "Copies", "Engram", "Slots", "Scratch", "Pages"
    rows = [["GB on each GPU", *sizes, "Cached tokens"]]
    rows += [_table_row(model, layout, plan) for layout, plan in plans.items()]
    speeds = {plan: Speeds.of(model, gpu, plan.layout, plan.limits) for plan in fitting}
    parts = [heading, text_table(rows), speed_table(list(speeds.values()))]

    longest = max(plan.limits.max_model_len for plan in fitting)
    choices = [plan for plan in fitting if plan.limits.max_model_len == longest]
    quickest = min(choices, key=lambda plan: speeds[plan].request_alone)
    busiest = min(choices, key=lambda plan: speeds[plan].request_among_many)
    aims = {quickest: "latency", busiest: "throughput"}
    for plan, aim in aims.items():
        details = _details(model, gpu, plan, aim if len(aims) > 1 else "latency and throughput")
        parts += [details, printable(_command(name, revision, gpu, plan))]
    return "\n\n".join(parts)


def _command(name: str, revision: str | None, gpu: Gpu, plan: Plan) -> str:
    count = plan.layout.size
    hosts = next(n for n in range(1, count + 1) if count % n == 0 and count // n <= gpu.per_host)
    command = f"flashjax serve {shlex.quote(name)} {plan.layout.flags}"
    if plan.host_tables and gpu.shares_host_memory:
        command += " --engram disk"
    if revision:
        command += f" --revision {shlex.quote(revision)}"
    if hosts > 1:
        command += f" --nnodes {hosts} --node-rank RANK --master-addr FIRST_HOST"
    return command


def _table_row(model: Transformer, layout: ParallelConfig, plan: Plan | None) -> list[str]:
    weights = f"{footprint(model, layout).weights / 1e9:.1f}"
    if plan is None:
        return [layout.flags, weights, *[""] * 5, "does not fit"]
    engram = plan.engram if plan.host_tables else f"{plan.tables / 1e9:.1f}"
    sizes = (f"{size / 1e9:.1f}" for size in (plan.slots, plan.scratch, plan.pages))
    tokens = plan.limits.num_pages * plan.limits.block_size * layout.data
    return [layout.flags, weights, f"{plan.copies / 1e9:.1f}", engram, *sizes, f"{tokens:,}"]


def _details(model: Transformer, gpu: Gpu, plan: Plan, aim: str) -> str:
    """Describe a plan's host memory, its longest context, and what its copies are for."""
    layout = plan.layout
    uploaded = (w for w in weights_of(model) if plan.tables or ".embed." not in w.names[0])
    shard = max(weight.size for weight in uploaded) // layout.size
    tables = f"{size_text(plan.host_tables)} for Engram (none with --engram disk), and "
    holds_tables = plan.engram == "host"
    lines = [
        f"For {aim}, {layout.flags}:",
        f"  Each host: {tables * holds_tables}{size_text(shard)} while loading",
        f"  The longest context: {plan.limits.max_model_len:,} tokens",
    ]
    if plan.copies:
        lines.append(f"  {splitting_pays(model, gpu, layout, plan.limits)}")
    elif layout.tensor > 1:
        lines.append("  No step is split, as the copies would take too much of the KV cache")
    if plan.host_tables:
        lines.append("  The host reads Engram's rows, which may limit a prefill and is not counted")
    return "\n".join(lines)
