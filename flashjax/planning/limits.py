"""The sizes that an engine is built for. The scheduler imports this, so it has no JAX."""

import dataclasses
from typing import NamedTuple

from sharding.parallel_config import ParallelConfig

SAMPLER_CHUNK = 128  # The most rows of a whole vocabulary that the sampler works on at once.
# The defaults. By `flashjax plan`'s estimate, splitting a step's tokens pays from about 128. An
# all-to-all pays later, since the host must wait to learn how many rows it sends.
CONTEXT_PARALLEL_FROM, ALL_TO_ALL_FROM = 256, 1024


class SchedulerConfig(NamedTuple):
    """The limits that the scheduler and the model runner share. `choose_limits` sets them."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    long_prefill_token_threshold: int
    block_size: int
    num_pages: int
    num_snapshots: int = 0
    num_drafts: int = 0
    ranks: int = 1  # Data-parallel ranks. The limits are for each.
    bucket_ratio: int = 2
    context_parallel_from: int = 0  # 0 if no step's tokens are split.
    all_to_all_from: int = 0
    # These two are for experts on the host.
    device_expert_share: float = 0
    stream_experts_from: int = 0  # All the ranks' rows together; 0 for never.

    def applied_to(self, parallel: ParallelConfig) -> ParallelConfig:
        """The layout as the forward pass uses it."""
        return dataclasses.replace(parallel, all_to_all_from=self.all_to_all_from)

    def is_large(self, bucket: int) -> bool:
        """Whether a step of this batch bucket is sharded as `ParallelConfig.for_large_steps`."""
        return 0 < self.context_parallel_from <= bucket

    def streams_experts(self, rows: int) -> bool:
        return 0 < self.stream_experts_from <= rows

    @property
    def sampled_rows(self) -> int:
        """The most rows of logits that a step can sample from."""
        return min(self.max_num_seqs * (1 + self.num_drafts), self.max_num_batched_tokens)
