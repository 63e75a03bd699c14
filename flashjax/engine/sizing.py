"""The engine's limits, from the options, the model and the memory that is left."""

import math

from flashjax.cache.layout import CacheLayout, size_in_bytes
from flashjax.config import ModelConfig
from flashjax.engine.scheduler import Limits
from flashjax.errors import FlashjaxError, require
from flashjax.model.transformer import Transformer
from flashjax.options import Options
from flashjax.report import logger, size_text

_BLOCK_SIZE = 64
_CPU_POOL_BYTES = 256 * 2**20
_LEAST_SNAPSHOTS = 32
_SAMPLER_BYTES = 9  # Kept for each slot and token of the vocabulary.


def choose_limits(model: Transformer, options: Options, free: int) -> Limits:
    """`free` is the device's memory once the weights are loaded."""
    config, numerics = model.config, model.numerics
    on_cpu, group, trained = (
        numerics.backend.on_cpu,
        config.whole_groups,
        config.max_position_embeddings,
    )
    block_size = options.block_size or math.ceil(_BLOCK_SIZE / group) * group
    length = options.max_model_len or trained
    require(block_size % group == 0, "block_size", block_size, f"a multiple of {group}")
    require(
        block_size <= max(trained, _BLOCK_SIZE * group),
        "block_size",
        block_size,
        f"at most {trained}",
    )
    require(2 <= length <= trained, "max_model_len", length, f"from 2 to the model's {trained}")
    seqs = options.max_num_seqs or (32 if on_cpu else 256)
    limits = Limits(
        max_model_len=length,
        max_num_seqs=seqs,
        max_num_batched_tokens=options.max_num_batched_tokens or (512 if on_cpu else 4096),
        long_prefill_token_threshold=options.long_prefill_token_threshold,
        block_size=block_size,
        num_pages=1,
        num_snapshots=max(2 * seqs, _LEAST_SNAPSHOTS) if options.enable_prefix_caching else 0,
        num_drafts=_drafts_per_step(config, options),
    )
    layout = cache_layout(model, limits)
    page, one_context = max(layout.bytes_per_page, 1), layout.pages_per_sequence
    fixed = (
        size_in_bytes(layout.abstract()) + limits.max_num_seqs * config.vocab_size * _SAMPLER_BYTES
    )
    fixed += size_in_bytes(layout.abstract_snapshots()) + scratch_estimate(config, limits)
    if (room := (free - fixed) // page) < 1:
        raise FlashjaxError(
            f"the slots and a step need about {size_text(fixed)} of memory, but the weights leave "
            f"{size_text(free)}; lower max_num_seqs or max_num_batched_tokens"
        )
    if options.num_pages and options.num_pages > room:
        raise FlashjaxError(
            f"num_pages is {options.num_pages}, which takes {size_text(options.num_pages * page)} "
            f"of memory, but {size_text(room * page)} is left; lower it to {room} or less"
        )
    wanted = max(_CPU_POOL_BYTES // page, one_context) if on_cpu else room
    pages = options.num_pages or min(wanted, room, 2**31 - 1)

    if pages < one_context:
        held = f"the cache's {pages} pages hold {pages * block_size} tokens"
        if options.max_model_len:
            raise FlashjaxError(
                f"max_model_len is {length}, but {held}; lower it or raise num_pages"
            )
        logger.warning("%s, so max_model_len is that and not the model's %d", held, length)
    return limits._replace(num_pages=pages, max_model_len=min(length, pages * block_size))


def _drafts_per_step(config: ModelConfig, options: Options) -> int:
    count, most = options.num_speculative_tokens, config.max_drafts
    if options.speculative_method == "dspark" and not config.draft_layers:
        cure = '0, as this checkpoint has no drafter; or set speculative_method to "ngram"'
        require(not count, "num_speculative_tokens", count, cure)
        return 0
    require(count is None or count <= most, "num_speculative_tokens", count, f"at most {most}")
    return most if count is None else count


def cache_layout(model: Transformer, limits: Limits) -> CacheLayout:
    return CacheLayout(
        model.config,
        packed=model.numerics.packed_cache,
        block_size=limits.block_size,
        num_pages=limits.num_pages,
        num_slots=limits.max_num_seqs,
        max_model_len=limits.max_model_len,
        num_snapshots=limits.num_snapshots,
        drafts=hasattr(model, "drafter"),
    )


def scratch_estimate(config: ModelConfig, limits: Limits) -> int:
    """Bytes to leave for the largest step: a few float32 copies of each of its widest values."""
    stream = config.hc_mult * config.hidden_size
    queries = config.num_attention_heads * config.head_dim
    experts = config.num_experts_per_tok * (config.hidden_size + config.moe_intermediate_size)
    activations = limits.max_num_batched_tokens * 2 * (stream + queries + experts)
    gathered_rows = 256 * (config.sliding_window + config.index_topk) * config.head_dim
    expanded_weight = (
        (stream + config.hidden_size) * config.engram_rows_per_token * config.engram_head_dim
    )
    logits = limits.sampled_rows * 6 * config.vocab_size
    return 4 * (activations + gathered_rows + expanded_weight + logits)
