"""An estimate of a step's time on GPUs, from shapes, counted instructions and nominal rates.

Each kernel takes the longest of its times for memory, matrix instructions and issuing instructions.
Nothing overlaps, routing is even, and the host keeps up. The sampler, the lookups in the embedding
and in Engram, and padding to a batch bucket are left out. None of it has been checked on a GPU.
"""

import collections
import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from flax import nnx

from flashjax.cache.replay import PrefixHit, Replay
from flashjax.model.block import Block
from flashjax.model.layers import Linear
from flashjax.model.transformer import Transformer
from flashjax.planning.limits import SchedulerConfig
from flashjax.planning.machines import Gpu
from pallas_kernels import gpus
from pallas_kernels.defaults import backend_for
from pallas_kernels.formats import BLOCK
from pallas_kernels.indexer import FIRST_GPU_SPAN
from pallas_kernels.instruction_counts import COUNTS
from pallas_kernels.moe.layout import FEW_PAIRS
from pallas_kernels.table import Operation
from pallas_kernels.tile_configs import default_tile
from pallas_kernels.tuning import TuningKey
from sharding.expert_parallel import capacities
from sharding.parallel_config import ParallelConfig

# These are assumptions: the shares of the nominal rates that are reached, and some fixed costs.
_TRANSFER_SHARE, _COMPUTE_SHARE = 0.9, 0.7
_LAUNCH_SECONDS, _LINK_SECONDS, _NETWORK_SECONDS = 3e-6, 5e-6, 20e-6
_HOST_WAIT_SECONDS = 30e-6  # While the host learns which of an all-to-all's sizes to launch.
# A layer's launches, as `benchmarks/aot/launches.py` counts them.
_LAUNCHES, _TO_SORT, _TO_SPLIT = 20, 17, 4
_COLLECTIVES = 2, 3  # On each axis, in a small step and in a large one.
_SMALL_TILE, _FEW_HEADS = 16, 8  # What the first of each pair in `Counts` is for.
_BFLOAT16, _FLOAT32, _MXFP4 = 2, 4, 1 / 2 + 1 / BLOCK  # Bytes.

type Seconds = dict[str, float]
"""By the part of the model that takes them."""
type _Parts = Iterator[tuple[str, float]]


class Rows(NamedTuple):
    """A step's rows on each rank."""

    tokens: int
    context: float  # Their mean position.
    busy_ranks: int  # The others run padding.
    decodes: bool = False


class _Weight(NamedTuple):
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    itemsize: int


class SpeedEstimate:
    """For an engine with these limits, in bfloat16 and with a packed KV cache."""

    def __init__(
        self, model: Transformer, gpu: Gpu, layout: ParallelConfig, limits: SchedulerConfig
    ) -> None:
        self._model, self._config, self._layout, self._limits = model, model.config, layout, limits
        self._gpu, self._counts, self._backend = gpu, COUNTS[gpu.target], backend_for(gpu.target)
        self._weights_in = functools.cache(_weights_in)
        self._matmuls = functools.cache(self._matmul_seconds)

    def decode(self, sequences: int, context: int) -> Seconds:
        """A step in which the ranks share these sequences, and draft and verify for each."""
        model, drafts = self._model, self._limits.num_drafts
        ranks = min(sequences, self._layout.data)
        own = math.ceil(sequences / ranks)
        verified = Rows(own * (1 + drafts), context, ranks, decodes=True)
        parts = [*self._layers(model.layers, verified), self._head(verified.tokens)]
        if model.drafter and drafts:
            block = verified._replace(tokens=own * self._config.dspark_block_size)
            parts += [*self._layers(model.drafter.blocks, block, True), self._head(block.tokens)]
        return _totals(parts)

    def prefill(self, length: int, busy_ranks: int = 1) -> Seconds:
        """A prompt on each busy rank, in chunks, with half-model prefill."""
        layers, half = list(self._model.layers), self._config.first_decoder_layer
        decoder_from = Replay(self._config, "exact").plan(length, length, PrefixHit()).decoder_from
        chunk, parts = self._limits.max_num_batched_tokens, [self._head(1)]
        for start in range(0, length, chunk):
            end = min(start + chunk, length)
            for blocks, first in (layers[:half], start), (layers[half:], max(start, decoder_from)):
                if first < end:
                    parts += self._layers(blocks, Rows(end - first, (first + end) / 2, busy_ranks))
        return _totals(parts)

    def _layers(self, blocks: Iterable[Block], rows: Rows, is_drafter: bool = False) -> _Parts:
        parallel = self._layout if is_drafter else self._limits.applied_to(self._layout)
        if is_large := not is_drafter and self._limits.is_large(rows.tokens):
            parallel = parallel.for_large_steps
        own = math.ceil(rows.tokens / parallel.parts("tokens"))
        for block in blocks:
            shared = block.ffn.shared_experts
            dense = self._matmuls(block, own, parallel) - self._matmuls(shared, own, parallel)
            yield "dense matmuls", dense + self._matmuls(shared, rows.tokens, parallel)
            yield "experts", self._experts(block, rows, parallel)
            yield "attention", self._attention(block, own, rows.context, parallel)
            yield "indexer", self._indexer(block, own, rows) if block.role.selects else 0
            yield "hyper-connections", 2 * self._hyper_connection(own)
            yield "collectives", self._collectives(block, rows.tokens, parallel)
            pairs = rows.tokens * parallel.data * block.ffn.gate.config.num_experts_per_tok
            launches = _LAUNCHES + _TO_SORT * (pairs > FEW_PAIRS) + _TO_SPLIT * is_large
            yield "launches", launches * _LAUNCH_SECONDS

    def _head(self, tokens: int) -> tuple[str, float]:
        return "dense matmuls", self._matmuls(self._model.head, tokens, self._layout)

    def _matmul_seconds(self, module: nnx.Module, tokens: int, parallel: ParallelConfig) -> float:
        tile, total = self._tile_tokens("fp8", "matmul", tokens), 0.0
        per_weight = self._counts.dense[tile > _SMALL_TILE] * math.ceil(tokens / tile)
        for shape, axes, itemsize in self._weights_in(module):
            out, inner = parallel.shard_shape(shape, axes)
            moved = out * inner * itemsize + tokens * (out + inner) * _BFLOAT16
            instructions = out * inner * per_weight if itemsize == 1 else 0  # The rest are XLA's.
            total += self._kernel(moved, 2 * tokens * out * inner, instructions)
        return total

    def _experts(self, block: Block, rows: Rows, parallel: ParallelConfig) -> float:
        """On the device that has the most to do."""
        config, devices = block.ffn.gate.config, parallel.parts("experts")
        hidden = config.hidden_size
        width = config.moe_intermediate_size // parallel.parts("expert_width")
        held, top_k = config.n_routed_experts // devices, config.num_experts_per_tok
        tokens, padded = rows.tokens * rows.busy_ranks, rows.tokens * parallel.data
        chance = 1 - (1 - top_k / config.n_routed_experts) ** tokens
        # The largest of some normal variables is about this far above their mean.
        excess = math.sqrt(2 * math.log(devices) * held * chance * (1 - chance))
        used, each = min(held * chance + excess, held), tokens * top_k / (held * devices * chance)
        tile = self._tile_tokens("experts_swiglu", "experts", math.ceil(padded * top_k / held))
        weights = 3 * hidden * width * used
        decoded = weights * max(each / tile + 0.5, 1)  # An expert's last tile is half full.
        instructions = decoded * self._counts.experts[tile > _SMALL_TILE]
        activations = used * each * (3 * hidden + 2 * width) * _BFLOAT16
        activations += 2 * padded * hidden * _FLOAT32
        matmuls = self._kernel(weights * _MXFP4, 2 * decoded * tile, instructions)
        return matmuls + self._kernel(activations)

    def _attention(
        self, block: Block, tokens: int, context: float, parallel: ParallelConfig
    ) -> float:
        config, ratio = self._config, block.role.ratio
        heads, width = config.num_attention_heads // parallel.parts("heads"), config.head_dim
        selected = min(context / ratio, config.index_topk) if ratio else 0
        seen = min(context, config.sliding_window) + selected
        moved = tokens * (seen + 2 * heads * _BFLOAT16) * width
        with_few, with_all = self._counts.attention
        # Until a program is full, a row costs the same however few heads read it.
        per_row = max(with_few * _FEW_HEADS, with_all * heads)
        return self._kernel(moved, 4 * tokens * seen * heads * width, tokens * seen * per_row)

    def _indexer(self, block: Block, tokens: int, rows: Rows) -> float:
        config, counts, keys = self._config, self._counts, rows.context / block.role.ratio
        if block.role.uses_candidates:
            keys = min(keys, config.candidate_topk_blocks * config.candidate_block_size)
        moved = 2 * _FLOAT32 * keys  # A score is written, and read.
        first = min(keys, FIRST_GPU_SPAN)
        instructions = first * counts.first_keys + (keys - first) * counts.later_keys
        if rows.decodes or block.role.uses_candidates:
            moved += keys * config.index_head_dim * _MXFP4
            instructions = keys * counts.own_keys
        flops = 2 * keys * config.index_n_heads * config.index_head_dim
        return tokens * self._kernel(moved, flops, instructions)

    def _hyper_connection(self, tokens: int) -> float:
        copies, size = self._config.hc_mult, tokens * self._config.hidden_size
        moved = (3 * copies + 2) * size * _BFLOAT16
        return self._kernel(moved, 0, copies * size * self._counts.hyper_connection)

    def _collectives(self, block: Block, tokens: int, parallel: ParallelConfig) -> float:
        total, gpu = 2 * _HOST_WAIT_SECONDS * parallel.uses_all_to_all(tokens), self._gpu
        spans, count = (parallel.tensor, parallel.size), _COLLECTIVES[parallel.large_step]
        for sent, span in zip(bytes_sent(block, tokens, parallel), spans, strict=True):
            rate, wait = gpu.link_gigabytes_per_s, _LINK_SECONDS
            if span > gpu.per_host:
                rate, wait = gpu.network_gigabytes_per_s, _NETWORK_SECONDS
            total += sent / (rate * 1e9 * _TRANSFER_SHARE) + count * wait if sent else 0
        return total

    def _kernel(self, moved: float, flops: float = 0, instructions: float = 0) -> float:
        gpu = self._gpu
        issuing = instructions / gpus.GPUS[gpu.target].instructions_per_s
        computing = max(flops / (gpu.teraflops * 1e12), issuing) / _COMPUTE_SHARE
        return max(moved / (gpu.terabytes_per_s * 1e12 * _TRANSFER_SHARE), computing)

    def _tile_tokens(self, kernel: str, operation: Operation, tokens: int) -> int:
        is_scaled = operation in self._backend.mxfp8_for
        name = kernel + ("_scaled" if is_scaled else self._backend.tile_suffix(operation))
        return default_tile(self._gpu.target, TuningKey(name, tokens, (), "bfloat16")).tokens


def bytes_sent(block: Block, tokens: int, parallel: ParallelConfig) -> tuple[float, float]:
    """What a device sends in a layer to the others of its rank, and to the other ranks."""
    config = block.ffn.gate.config
    hidden, others = tokens * config.hidden_size * _BFLOAT16, 1 - 1 / parallel.tensor
    # An all-reduce sends as much as an all-gather and a reduce-scatter.
    within = 2 * hidden + (tokens * config.head_dim if parallel.large_step else 2 * hidden)
    across = 2.0 * hidden * (parallel.data - 1)
    if parallel.uses_all_to_all(tokens):
        experts, top_k = config.n_routed_experts, config.num_experts_per_tok
        across *= capacities(tokens, top_k, experts // parallel.size, experts)[0] / tokens
    return within * others, across


def _weights_in(module: nnx.Module) -> list[_Weight]:
    linears = (node.weight for _, node in nnx.iter_graph(module) if isinstance(node, Linear))
    arrays = ((each.get_value(), each.weight_spec.axes) for each in linears)
    return [_Weight(array.shape, axes, array.dtype.itemsize) for array, axes in arrays]


def _totals(parts: Iterable[tuple[str, float]]) -> Seconds:
    totals: Seconds = collections.defaultdict(float)
    for name, seconds in parts:
        totals[name] += seconds
    return dict(totals)
