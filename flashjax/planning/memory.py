"""The engine's limits, from the options, the model and the memory that is left."""

import dataclasses
import math

import jax

from flashjax.cache.layout import CacheLayout, size_in_bytes
from flashjax.config import ModelConfig
from flashjax.errors import FlashjaxError, require
from flashjax.model.transformer import Transformer
from flashjax.options import Options
from flashjax.planning import experts
from flashjax.planning.limits import (
    ALL_TO_ALL_FROM,
    CONTEXT_PARALLEL_FROM,
    SAMPLER_CHUNK,
    SchedulerConfig,
)
from flashjax.planning.placement import bytes_held_twice
from flashjax.utils.log import logger, size_text
from sharding.parallel_config import ParallelConfig

TABLE_SHARE = 0.8  # The largest share of the free memory that `auto` gives to tables or experts.
_SCRATCH_MARGIN = 1.25  # For fragmentation.
_BLOCK_SIZE = 64
_CPU_POOL_BYTES = 256 * 2**20
_CPU_HOT_SHARE = 0.5  # Of what is left. The rest of a CPU's memory is the page cache.
_LEAST_SNAPSHOTS = 32
_COPIES_SHARE = 0.25  # The most of the KV cache's memory that weights' copies take by default.
_PENALTY_BYTES = 9  # For each slot and token of the vocabulary. Grammar masks add a bit a row.
_SAMPLER_TEMPORARIES = 4  # Arrays of the size of the logits that the sampler works on at once.


def _limits_without_pages(model: Transformer, options: Options) -> SchedulerConfig:
    config, on_cpu = model.config, model.execution.backend.on_cpu
    group, trained = config.whole_groups, config.max_position_embeddings
    block_size = options.block_size or math.ceil(_BLOCK_SIZE / group) * group
    length = options.max_model_len or trained
    require(block_size % group == 0, "block_size", block_size, f"a multiple of {group}")
    largest_block = max(trained, _BLOCK_SIZE * group)
    require(block_size <= largest_block, "block_size", block_size, f"at most {trained}")
    require(2 <= length <= trained, "max_model_len", length, f"from 2 to the model's {trained}")
    has_host = model.execution.host_backend is not None
    seqs = options.max_num_seqs or (32 if on_cpu or has_host else 256)
    tokens, layout = options.max_num_batched_tokens or (512 if on_cpu else 4096), options.layout

    def large_from(default: int, applies: bool) -> int:
        least = default if options.context_parallel_from is None else options.context_parallel_from
        return least if applies and least <= tokens else 0

    # Until it is measured. A CPU device has only the host's own cores, so streaming gains nothing.
    streams_from = options.stream_experts_from
    if streams_from is None:
        streams_from = 0 if on_cpu else experts.FEWEST_STREAMED
    # Experts on the host bound a prefill, so the copies for split steps would be wasted.
    split_from = 0 if has_host else CONTEXT_PARALLEL_FROM
    sends_tokens = layout.data > 1 and layout.expert_parallel and not has_host

    return SchedulerConfig(
        max_model_len=length,
        max_num_seqs=seqs,
        max_num_batched_tokens=tokens,
        long_prefill_token_threshold=options.long_prefill_token_threshold,
        block_size=block_size,
        num_pages=1,
        num_snapshots=max(2 * seqs, _LEAST_SNAPSHOTS) if options.enable_prefix_caching else 0,
        num_drafts=_drafts_per_step(config, options),
        ranks=options.data_parallel_size,
        bucket_ratio=options.batch_bucket_ratio,
        context_parallel_from=large_from(split_from, layout.tensor > 1),
        all_to_all_from=large_from(ALL_TO_ALL_FROM, sends_tokens),
        device_expert_share=float(options.device_expert_share or 0) if has_host else 0,
        stream_experts_from=streams_from if has_host else 0,
    )


def tables_fit_on_device(model: Transformer, options: Options, shards: int, free: int) -> bool:
    """Whether the Engram tables would leave the engine its slots, a step and a whole context.

    Nor may they take the room of the copies that split steps need.
    """
    limits = _limits_without_pages(model, options)
    if not _splits_tokens(model, options, limits, free):
        limits = limits._replace(context_parallel_from=0)
    elif not _splits_tokens(model, options, limits, free - shards):
        return False
    layout = cache_layout(model, limits)
    needed = _bytes_beside_pages(model, limits, options.layout)
    needed += layout.bytes_per_page * layout.pages_per_sequence
    return shards <= (free - needed) * TABLE_SHARE


def least_engine_bytes(model: Transformer, options: Options) -> int:
    """What a device needs beside the weights, with one page and no split steps."""
    limits = _limits_without_pages(model, options)._replace(context_parallel_from=0)
    page = cache_layout(model, limits._replace(ranks=1)).bytes_per_page
    return page + _bytes_beside_pages(model, limits, options.layout)


def choose_limits(
    model: Transformer, options: Options, free: int, warn: bool = True
) -> SchedulerConfig:
    """Size the KV cache and the steps for `free`, each device's memory beside the weights."""
    on_cpu = model.execution.backend.on_cpu
    limits = _limits_without_pages(model, options)
    length, block_size = limits.max_model_len, limits.block_size
    layout = cache_layout(model, limits._replace(ranks=1))
    page, one_context = max(layout.bytes_per_page, 1), layout.pages_per_sequence
    if (size := options.kv_cache_memory_bytes) and not options.num_pages:
        require(size >= page, "kv_cache_memory_bytes", size, f"at least one page, {page}")
        options = dataclasses.replace(options, num_pages=size // page)
    else:
        size = None
    if limits.context_parallel_from and not _splits_tokens(model, options, limits, free):
        if warn:
            logger.warning(
                "long prompts will be slow, as splitting a step's tokens would take %s from the KV "
                "cache on each device; set context_parallel_from to %d to split them, or to 0",
                size_text(copy_bytes(model, limits, options.layout)),
                limits.context_parallel_from,
            )
        limits = limits._replace(context_parallel_from=0)
    fixed = _bytes_beside_pages(model, limits, options.layout)
    hot, has_host = hot_expert_bytes(model, limits, options.layout), model.execution.host_backend
    if hot and fixed - hot + page <= free < fixed + page:
        most = experts.share_that_fits(model, (free - fixed + hot - page) * options.layout.tensor)
        raise FlashjaxError(
            f"device_expert_share is {options.device_expert_share}, which takes {size_text(hot)} "
            f"of memory, but {size_text(free - fixed + hot)} is left for that and the KV cache; "
            f"lower it to {math.floor(most * 1000) / 1000:g}, or leave it unset"
        )
    if (room := (free - fixed) // page) < 1:
        or_unsplit = ", or set context_parallel_from to 0" if limits.context_parallel_from else ""
        raise FlashjaxError(
            f"the slots and a step need about {size_text(fixed)} of memory, but the weights leave "
            f"{size_text(free)}; lower max_num_seqs or max_num_batched_tokens{or_unsplit}"
        )
    if size:
        fitting = f"at most {room * page}, which is what the weights and a step leave"
        require(size // page <= room, "kv_cache_memory_bytes", size, fitting)
    if options.num_pages and options.num_pages > room:
        raise FlashjaxError(
            f"num_pages is {options.num_pages}, which takes {size_text(options.num_pages * page)} "
            f"of memory, but {size_text(room * page)} is left; lower it to {room} or less"
        )
    wanted = max(_CPU_POOL_BYTES // page, one_context) if on_cpu or has_host else room
    pages = options.num_pages or min(wanted, room, 2**31 - 1)

    if not on_cpu and model.execution.backend.has_gpu_kernels:
        wanted, pages = pages, addressable_pages(layout, pages)
        if warn and pages < wanted:
            logger.warning("the kernels can address %d pages, and not %d", pages, wanted)

    if pages < one_context:
        held = f"the KV cache's {pages} pages hold {pages * block_size} tokens"
        if options.max_model_len:
            raise FlashjaxError(
                f"max_model_len is {length}, but {held}; lower it or raise "
                f"{'kv_cache_memory_bytes' if size else 'num_pages'}"
            )
        if warn:
            logger.warning("%s, so max_model_len is that and not the model's %d", held, length)
    # Where `auto` finds that a CPU has no room for the experts, copies would only crowd it.
    if (
        has_host
        and options.device_expert_share is None
        and not (on_cpu and options.experts == "auto")
    ):
        left = (free - fixed - pages * page) * (_CPU_HOT_SHARE if on_cpu else 1)
        share = experts.share_that_fits(model, left * options.layout.tensor)
        limits = limits._replace(device_expert_share=share)
    return limits._replace(num_pages=pages, max_model_len=min(length, pages * block_size))


def _splits_tokens(
    model: Transformer, options: Options, limits: SchedulerConfig, free: int
) -> bool:
    """By default, the copies that it needs never take the room of a context or of `num_pages`."""
    if options.context_parallel_from or not limits.context_parallel_from:
        return bool(limits.context_parallel_from)
    layout = cache_layout(model, limits._replace(ranks=1))
    needed = layout.bytes_per_page * (options.num_pages or layout.pages_per_sequence)
    left = free - _bytes_beside_pages(model, limits, options.layout)
    copies = copy_bytes(model, limits, options.layout)
    return left >= needed and copies <= _COPIES_SHARE * (left + copies)


def copy_bytes(model: Transformer, limits: SchedulerConfig, parallel: ParallelConfig) -> int:
    """The bytes on each device of the weights that are held a second time, for large steps."""
    return bytes_held_twice(model, parallel) if limits.context_parallel_from else 0


def hot_expert_bytes(model: Transformer, limits: SchedulerConfig, parallel: ParallelConfig) -> int:
    """The bytes on each device of its copies of experts that are on the host."""
    return experts.expert_bytes(model, limits.device_expert_share) // parallel.tensor


def _bytes_beside_pages(
    model: Transformer, limits: SchedulerConfig, parallel: ParallelConfig
) -> int:
    parts = copy_bytes, hot_expert_bytes, slot_bytes, scratch_estimate
    return sum(part(model, limits, parallel) for part in parts)


def engine_bytes(model: Transformer, limits: SchedulerConfig) -> int:
    """The bytes that a device needs beside its weights: copies, KV cache, slots and scratch."""
    pages = cache_layout(model, limits._replace(ranks=1)).bytes_per_page * limits.num_pages
    return pages + _bytes_beside_pages(model, limits, model.execution.mesh.parallel)


def addressable_pages(layout: CacheLayout, pages: int) -> int:
    """Lower `pages` if need be, as a kernel cannot address a byte pool of 2 to 4 GiB."""
    arrays = jax.tree.leaves(dataclasses.replace(layout, num_pages=1).abstract().pages)
    for size in sorted(array.size for array in arrays if array.dtype.itemsize == 1):
        if 2**31 < pages * size <= 2**32:
            return addressable_pages(layout, 2**31 // size)
    return pages


def _drafts_per_step(config: ModelConfig, options: Options) -> int:
    count, most = options.num_speculative_tokens, config.max_drafts
    if options.speculative_method == "dspark" and not config.draft_layers:
        fix = '0, as this checkpoint has no drafter; or set speculative_method to "ngram"'
        require(not count, "num_speculative_tokens", count, fix)
        return 0
    require(count is None or count <= most, "num_speculative_tokens", count, f"at most {most}")
    return most if count is None else count


def cache_layout(model: Transformer, limits: SchedulerConfig) -> CacheLayout:
    return CacheLayout(
        model.config,
        packed=model.execution.packed_cache,
        block_size=limits.block_size,
        num_pages=limits.num_pages,
        num_slots=limits.max_num_seqs,
        max_model_len=limits.max_model_len,
        num_snapshots=limits.num_snapshots,
        drafts=model.drafter is not None,
        ranks=limits.ranks,
    )


def slot_bytes(model: Transformer, limits: SchedulerConfig, parallel: ParallelConfig) -> int:
    """The bytes of per-slot state on a device: windows, snapshots, page table and sampling."""
    layout = cache_layout(model, limits._replace(ranks=1))
    entries = limits.max_num_seqs * model.config.vocab_size
    sampling = entries * _PENALTY_BYTES // parallel.tensor + entries * (1 + limits.num_drafts) // 8
    without_pages = layout.abstract()._replace(pages={})
    return size_in_bytes((without_pages, layout.abstract_snapshots())) + sampling


def scratch_estimate(model: Transformer, limits: SchedulerConfig, parallel: ParallelConfig) -> int:
    """Estimate the largest step's scratch bytes. Its parts run in sequence, so the peak counts."""
    config, tokens = model.config, limits.max_num_batched_tokens
    hidden, size = config.hidden_size, 2 if model.execution.dtype == "bfloat16" else 4
    vectors = config.hc_mult + 1 + len(config.dspark_target_layer_ids)
    indices = config.index_topk + config.candidate_topk_blocks
    carry = (vectors + 1) * hidden * size + 4 * indices
    # There is the encoder's carry, and two more as the decoder takes its rows. One may be whole.
    least = limits.context_parallel_from or tokens
    carried = tokens + 2 * max(math.ceil(tokens / parallel.tensor), least)

    queries = tokens * config.num_attention_heads // parallel.tensor * (2 * size + 4)
    attention = (queries + 256 * 4 * (config.sliding_window + config.index_topk)) * config.head_dim
    width = config.moe_intermediate_size // parallel.parts("expert_width")
    # A device's experts see every rank's tokens.
    routed = parallel.data * tokens * _moe_scratch(config, width, size)
    uploads = 0
    if model.execution.host_backend:  # They see only its own, and it holds their rows and two sums.
        width = config.moe_intermediate_size // parallel.tensor
        routed = tokens * (_moe_scratch(config, width, size) + 3 * 4 * hidden)
        group = experts.group_slots(config) if limits.stream_experts_from else 1
        uploads = (experts.GROUPS_AHEAD + 1) * group * experts.bytes_per_expert(config)
    engram = (config.hc_mult + 1) * hidden * config.engram_rows_per_token * config.engram_head_dim
    layers = max(attention, routed) + 4 * engram + uploads // parallel.tensor
    # The logits and logprobs of two steps, since one is launched before the other is read.
    at_once = (
        limits.sampled_rows if parallel.tensor > 1 else min(limits.sampled_rows, SAMPLER_CHUNK)
    )
    rows = 4 * limits.sampled_rows + _SAMPLER_TEMPORARIES * at_once
    sampler = rows * 4 * config.vocab_size // parallel.tensor
    return int(_SCRATCH_MARGIN * (carried * carry + max(layers, sampler)))


def _moe_scratch(config: ModelConfig, width: int, size: int) -> int:
    """For a token, with activations of `size` bytes."""
    hidden = config.hidden_size
    return config.num_experts_per_tok * (hidden + width) * size + hidden * (size + 4)
