"""An estimate of the memory that a LoRA step takes on each device.

Its multiples were fitted to what XLA takes for the full checkpoint: `benchmarks/aot/lora_step.py`.
"""

import math
from typing import NamedTuple, Self

from flashjax.model import adapters
from flashjax.model.sequence_pass import SCORED_AT_ONCE
from flashjax.model.transformer import Transformer
from flashjax.planning.placement import footprint
from pallas_kernels.moe.gradients import GPU_ELEMENTS
from sharding.parallel_config import ParallelConfig

_ADAPTER_COPIES = 5  # Itself, its gradient, their running sum, and Adam's two moments.
# Float32 arrays that a layer's backward pass holds at once, of each of these sizes.
_RESIDUALS, _QUERIES, _EXPERT_ROWS, _LOGITS, _EXPERT_WEIGHTS = 12, 6, 7, 4, 3
_MARGIN = 1.25  # For fragmentation.


class TrainingMemory(NamedTuple):
    """In bytes on each device. A micro-batch's tokens are counted over all the ranks."""

    weights: int
    adapter: int
    fixed_scratch: float
    scratch_per_token: float

    @classmethod
    def of(cls, model: Transformer, layout: ParallelConfig, rank: int, tables: bool) -> Self:
        """With the default targets, in bfloat16. `tables` is whether the devices hold Engram's."""
        config, sizes, hidden = model.config, footprint(model, layout), model.config.hidden_size
        weights = (
            own.weight for own in adapters.matching(model, adapters.DEFAULT_TARGETS).values()
        )
        shards = (
            layout.shard_shape(own.get_value().shape, own.weight_spec.axes) for own in weights
        )
        adapter = _ADAPTER_COPIES * 4 * rank * sum(map(sum, shards))

        kept = config.num_hidden_layers * (config.hc_mult + 2) * hidden * 2
        kept += 4 * (
            len(config.index_source_layer_ids) * config.index_topk + config.candidate_topk_blocks
        )
        queries = config.num_attention_heads // layout.tensor * config.head_dim
        of_own_rank = kept + 4 * (_RESIDUALS * config.hc_mult * hidden + _QUERIES * queries)
        # A device's experts see every rank's tokens.
        per_token = (
            of_own_rank / layout.data + 4 * _EXPERT_ROWS * config.num_experts_per_tok * hidden
        )
        logits = SCORED_AT_ONCE * config.vocab_size // layout.tensor
        fixed = 4 * (_LOGITS * logits + _EXPERT_WEIGHTS * GPU_ELEMENTS)
        held = sizes.weights + tables * sizes.table_shards
        return cls(held, adapter, _MARGIN * fixed, _MARGIN * per_token)

    def total(self, tokens: int) -> int:
        scratch = self.fixed_scratch + self.scratch_per_token * tokens
        return self.weights + self.adapter + math.ceil(scratch)

    def most_tokens(self, memory: int) -> int:
        return max(math.floor((memory - self.total(0)) / self.scratch_per_token), 0)
