"""The sizes that an engine is built for. No JAX."""

from typing import NamedTuple


class SchedulerConfig(NamedTuple):
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    long_prefill_token_threshold: int
    block_size: int
    num_pages: int
    num_snapshots: int = 0
    num_drafts: int = 0
    ranks: int = 1  # Each has these limits to itself.
    bucket_ratio: int = 2

    @property
    def sampled_rows(self) -> int:
        """The most that a step can have."""
        return min(self.max_num_seqs * (1 + self.num_drafts), self.max_num_batched_tokens)
