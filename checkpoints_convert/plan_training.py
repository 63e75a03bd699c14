"""`flashjax plan --lora-rank`: how large a micro-batch fits in each layout."""

from checkpoints_convert.plan_memory import gpu_model, plan_for, pool_bytes
from flashjax.config import ModelConfig
from flashjax.errors import FlashjaxError
from flashjax.model.adapters import check_rank
from flashjax.planning.machines import GPUS, Host
from flashjax.planning.placement import workable_layouts
from flashjax.planning.training import TrainingMemory
from flashjax.utils.table import text_table
from flashjax.utils.terminal import printable

_NOTES = """\
These are estimates, for Adam and the default targets. A micro-batch's tokens include its padding,
and are those of all the ranks. For a larger batch, accumulate gradients. An LLM in the same process
shares the weights, and its KV cache, slots and copies come out of the room for tokens."""


def training_report(
    config: ModelConfig, name: str, gpu_name: str, count: int, host: Host, rank: int
) -> str:
    check_rank("--lora-rank", rank)
    model, gpu, title = gpu_model(config), GPUS[gpu_name], f"{count} x {gpu_name.upper()}"
    if count > gpu.per_host:
        raise FlashjaxError(f"training is for one host, which has {gpu.per_host}; lower --count")
    rows = [["GB on each GPU", "Weights", "Engram", "Adapter", "For 1,024 tokens", "Most tokens"]]
    for layout in workable_layouts(model, count):
        if plan := plan_for(model, gpu, layout, host):
            memory = TrainingMemory.of(model, layout, rank, tables=bool(plan.tables))
            sizes = plan.weights, plan.tables, memory.adapter, 1024 * memory.scratch_per_token
            weights, tables, *others = (f"{size / 1e9:.1f}" for size in sizes)
            most = f"{memory.most_tokens(pool_bytes(gpu)):,}"
            rows.append(
                [layout.flags, weights, plan.engram if plan.host_tables else tables, *others, most]
            )
    if len(rows) == 1:
        raise FlashjaxError(
            f"training needs every expert on a GPU, and {title} cannot hold them; use more GPUs"
        )
    heading = printable(f"A LoRA step of rank {rank} for {name} on {title}")
    return "\n\n".join([heading, text_table(rows), _NOTES])
