"""A step's operations, as cases to time and check. Add another to `OPERATIONS`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from flashjax.cache.layout import COMPRESSED_FORMAT, INDEX_FORMAT, WINDOW_FORMAT
from flashjax.kernel_check.distances import selection_error, stored_rows_error
from flashjax.kernel_check.operands import LEAST_CALLS, Case, Operands, size_of
from flashjax.planning.flops import Work
from pallas_kernels.attention import sparse_attention
from pallas_kernels.attention.types import AttentionInput, Groups, Window
from pallas_kernels.backend import Backend
from pallas_kernels.formats import MXFP4, MaybeQuantized, QuantizedArray, RowFormat
from pallas_kernels.hyper_connection import hyper_connection
from pallas_kernels.hyper_connection.types import HyperConnectionInput, HyperSettings, HyperWeights
from pallas_kernels.indexer import Selector, select
from pallas_kernels.indexer.types import NEVER_VISIBLE, PagedKeys, Queries
from pallas_kernels.matmul import cpp, matmul, matmuls
from pallas_kernels.moe import routed_experts
from pallas_kernels.moe.reference import float_experts
from pallas_kernels.moe.types import ExpertWeights
from pallas_kernels.norm_rope_store import finish_rows, store_rows
from pallas_kernels.norm_rope_store.types import NormRopeInput, StoredRows
from pallas_kernels.router import route
from pallas_kernels.router.types import Routing
from pallas_kernels.split_k import SplitKPartials

type Operation = Callable[[Operands, int], Case | None]
"""Makes a case for some tokens, or None if the model does not have the operation."""

_PAGE_ROWS = 64


class _Matmul(NamedTuple):
    """One FP8 matmul launch of a layer."""

    heights: tuple[int, ...]  # The output size of each weight.
    inner: int
    groups: int = 1
    after: str | None = None  # The matmul whose partials it reads; with two weights, their SwiGLU.


def _layer_matmuls(make: Operands) -> dict[str, _Matmul]:
    config, hidden = make.config, make.config.hidden_size
    heads = make.share("heads", config.num_attention_heads) * config.head_dim
    groups = make.share("groups", config.o_groups)
    shared = make.share("shared_width", config.moe_intermediate_size * config.n_shared_experts)
    return {
        "latents": _Matmul((config.q_lora_rank, config.head_dim), hidden),
        "queries": _Matmul((heads,), config.q_lora_rank),
        "output": _Matmul((groups * config.o_lora_rank,), heads // groups, groups),
        "output-b": _Matmul((hidden,), groups * config.o_lora_rank, after="output"),
        "shared-expert": _Matmul((shared, shared), hidden),
        "shared-down": _Matmul((hidden,), shared, after="shared-expert"),
    }


class _Repacked(NamedTuple):
    """A weight as a checkpoint has it, which XLA reads, and as the chosen kernels do."""

    stored: MaybeQuantized
    repacked: QuantizedArray


type _Dense = MaybeQuantized | _Repacked


def _as_loaded(make: Operands, stored: MaybeQuantized) -> _Dense:
    backend = make.execution.backend
    repacks = cpp.repacks(jax.tree.leaves(stored)[0], backend)
    return _Repacked(stored, cpp.repack(stored, backend)) if repacks else stored


def _read_by(backend: Backend, weight: _Dense) -> MaybeQuantized:
    if not isinstance(weight, _Repacked):
        return weight
    return weight.repacked if backend.kernels == "cpp" else weight.stored


def _fp8(name: str, make: Operands, tokens: int) -> Case:
    launches, dtype = _layer_matmuls(make), make.execution.dtype
    heights, inner, groups, after = launches[name]

    def operands(of: _Matmul) -> tuple[SplitKPartials, list[QuantizedArray]]:
        x = make.partials(tokens, of.groups * of.inner)
        return x, [make.fp8(height, of.inner) for height in of.heights]

    # As in the model, only the shared expert's results stay in float32.
    result_type = "float32" if name.startswith("shared") else dtype

    def run(x: SplitKPartials, weights: Sequence[_Dense], backend: Backend) -> list[Array]:
        own = [_read_by(backend, weight) for weight in weights]
        return [each.value() for each in matmuls(x, own, backend, result_type)]

    x = make.partials(tokens, groups * inner)
    if after:
        earlier = functools.partial(matmuls, backend=make.execution.backend, dtype=dtype)
        shapes = [each.parts for each in jax.eval_shape(earlier, *operands(launches[after]))]
        parts_type = shapes[0].dtype if len(shapes) == 1 else "float32"
        parts, *up = (make.normal(*each.shape, dtype=parts_type) for each in shapes)
        x = SplitKPartials(parts, x.dtype, up[0] if up else None, make.config.swiglu_limit)
    copies = make.copies(lambda: [make.fp8(height, inner) for height in heights])
    shape = f"{'+'.join(map(str, heights))} x {inner}" + f" in {groups} groups" * (groups > 1)
    work = Work(size_of(copies[0]), 2 * tokens * sum(heights) * inner)
    sets = [(x, [_as_loaded(make, weight) for weight in each]) for each in copies]
    return Case(shape, run, sets, work, size_of(copies))


def _head(make: Operands, tokens: int) -> Case:
    out, inner = make.share("vocab", make.config.vocab_size), make.config.hidden_size
    x, weights = make.normal(tokens, 1, inner), make.copies(lambda: make.bf16(out, inner))
    work = Work(size_of(weights[0]), 2 * tokens * out * inner)

    def run(x: Array, weight: _Dense, backend: Backend) -> Array:
        return matmul(x, _read_by(backend, weight), backend)

    sets = [(x, _as_loaded(make, weight)) for weight in weights]
    return Case(f"{out} x {inner}", run, sets, work, size_of(weights))


def _experts(make: Operands, tokens: int) -> Case:
    """If only part of a layer's stack is held, it gets the rows that it would get of the whole."""
    config, weights = make.config, make.experts
    tokens *= make.layout.data  # A device's experts see every rank's tokens.
    (held, width, _), hidden = weights.gate.data.shape, config.hidden_size
    experts, top_k, limit = config.n_routed_experts, config.num_experts_per_tok, config.swiglu_limit

    # Numbered from 0 up, the experts in use can be moved through the stack by adding to them.
    drawn = make.rng.random((tokens, experts)).argsort(1)[:, :top_k]
    ids = np.unique(drawn, return_inverse=True)[1].reshape(drawn.shape)
    used, pairs = min(int(ids.max()) + 1, held), int((ids < held).sum())

    def topk_ids(index: int) -> Int32[Array, "tokens top_k"]:
        moved = np.where(ids < held, (ids + index * used) % held, -1)
        return jax.device_put(moved.astype(np.int32))

    def plain(x: Array, topk_ids: Array, topk_weights: Array, weights: ExpertWeights) -> Array:
        floats = ExpertWeights(*(MXFP4.dequantize(stack, jnp.float32) for stack in weights))
        return float_experts(x.astype(jnp.float32), (topk_ids, topk_weights), floats, limit)

    x, topk_weights = make.normal(tokens, hidden), make.normal(tokens, top_k, dtype="float32")
    read = used * size_of(weights) // held
    operand_sets = min(math.ceil(held / used), make.num_operand_sets(read))
    return Case(
        f"{used} of {experts}, {pairs} rows",
        functools.partial(routed_experts, limit=limit),
        [(x, topk_ids(index), topk_weights, weights) for index in range(operand_sets)],
        Work(read, 2 * pairs * 3 * hidden * width),
        min(operand_sets * read, size_of(weights)),
        plain=plain,
    )


def _attention(make: Operands, tokens: int) -> Case:
    config, width, ring = make.config, make.config.head_dim, make.config.sliding_window
    heads, pages = make.share("heads", config.num_attention_heads), _pages(make)
    topk = config.index_topk if config.kv_source_layer_ids else 0
    in_step = tokens if tokens > ring else 0  # A long chunk's rows are not in the ring yet.

    def ids(rows: int, count: int) -> Int32[np.ndarray, "tokens count"]:
        return make.rng.integers(-1, rows, (tokens, count), np.int32)

    recent = ids(ring + in_step, ring)
    if in_step:  # A prompt's windows slide, until another sequence starts.
        slid = 1 + np.add.outer(np.arange(tokens), np.arange(ring), dtype=np.int32)
        recent = np.where(np.arange(tokens)[:, None] % 64 == 63, recent, slid)
    recent, selected = jax.device_put((recent, ids(make.context, topk)))
    own = make.cache(WINDOW_FORMAT, tokens, width) if in_step else None
    window = Window(make.cache(WINDOW_FORMAT, 1, ring, width), own, recent)
    pools = _pools(make, COMPRESSED_FORMAT, width)
    queries, rope = make.partials(tokens, heads, width), make.rope(tokens)
    sink = make.normal(heads, dtype="float32", scale=4)
    gathered = size_of(pools[0]) * min(tokens * topk / (pages * _PAGE_ROWS), 1)
    moved = 2 * size_of(queries) + size_of(window)
    selections = [Groups(pool, selected) if topk else None for pool in pools]
    operand_sets = [(AttentionInput(queries, rope, sink, window, groups),) for groups in selections]
    shape = f"{heads} heads, {ring}+{topk} rows"
    work = Work(moved + gathered, 4 * tokens * heads * (ring + topk) * width)
    return Case(shape, sparse_attention, operand_sets, work, int(moved + gathered * len(pools)))


def _hyper_connection(make: Operands, tokens: int) -> Case:
    config, copies, hidden = make.config, make.config.hc_mult, make.config.hidden_size
    mixes, floats = copies * (copies + 2), functools.partial(make.normal, dtype="float32")
    settings = HyperSettings(config.rms_norm_eps, config.hc_eps, config.hc_sinkhorn_iters)

    def weights() -> HyperWeights:
        fn = floats(mixes, copies * hidden, scale=(copies * hidden) ** -0.5)
        return HyperWeights(fn, floats(mixes), floats(3))

    residual, output = make.normal(tokens, copies, hidden), make.normal(tokens, hidden)
    norm, valid = make.norm(hidden), jax.device_put(np.ones(tokens, bool))
    each = make.copies(weights, LEAST_CALLS)
    moved = (2 * copies + 1) * size_of(residual) // copies + size_of(output)
    work = Work(moved + size_of(each[0]), 2 * tokens * copies * hidden * (mixes + copies + 2))

    def run(residual: Array, others: tuple[Any, ...], backend: Backend) -> tuple[Array, ...]:
        written, pre, x = hyper_connection(HyperConnectionInput(residual, *others), backend)
        return pre, x, written

    inputs = [(residual, (output, w, settings, norm, valid)) for w in each]
    return Case(f"{copies} x {hidden}", run, inputs, work, moved + size_of(each), in_place=True)


def _normed_rows(make: Operands, tokens: int) -> Case:
    width = make.config.q_lora_rank
    rows = NormRopeInput(make.partials(tokens, width), make.norm(width))
    work = Work(2 * size_of(rows.raw), 4 * tokens * width)
    return Case(f"{width} wide", finish_rows, [(rows,)], work, size_of(rows))


def _stored_rows(row_format: RowFormat, make: Operands, tokens: int) -> Case | None:
    config = make.config
    if row_format is not WINDOW_FORMAT and not config.kv_source_layer_ids:
        return None
    width = config.index_head_dim if row_format is INDEX_FORMAT else config.head_dim
    raw = make.partials(tokens, width)
    rows = NormRopeInput(raw, make.norm(width), make.rope(tokens))
    places = (tokens // _PAGE_ROWS + 2) * _PAGE_ROWS
    table = make.cache(row_format, places // _PAGE_ROWS, _PAGE_ROWS, width)
    ids = jax.device_put(make.rng.permutation(places)[:tokens].astype(np.int32))

    def run(table: MaybeQuantized, rows: NormRopeInput, ids: Array, backend: Backend) -> StoredRows:
        return store_rows(rows, row_format, table, ids, backend)

    work = Work(size_of(rows) + 2 * size_of(table) * tokens / places, 4 * tokens * width)
    error = functools.partial(stored_rows_error, table, rows, ids, row_format)
    operands = table, rows, ids
    return Case(f"{width} wide", run, [operands], work, size_of(operands), error, in_place=True)


def _router(make: Operands, tokens: int) -> Case:
    """The scores are far enough apart for the choices to be compared exactly."""
    config, rng = make.config, make.rng
    experts, top_k = config.n_routed_experts, config.num_experts_per_tok
    levels = np.linspace(-4, 4, experts, dtype=np.float32)
    logits = rng.permuted(np.tile(levels, (tokens, 1)), axis=1)
    biases = 4 * rng.integers(0, 2, (2, experts)).astype(np.float32)
    flags = np.arange(tokens) % 3 == 1, np.arange(tokens) % 8 != 7
    routing = Routing(*jax.device_put((logits, *biases, *flags)))
    choose = functools.partial(route, top_k=top_k, factor=config.routed_scaling_factor)
    size = size_of(routing)
    work = Work(size, tokens * experts * top_k)
    return Case(f"{top_k} of {experts}", choose, [(routing,)], work, size, in_float32=True)


def _indexer(
    make: Operands, tokens: int, chooses_blocks: bool = False, has_candidates: bool = False
) -> Case | None:
    """The last tokens of a sequence scan all its keys, or those of their candidate blocks."""
    config, keys, execution = make.config, make.context, make.execution
    if not config.index_source_layer_ids:
        return None
    if (chooses_blocks or has_candidates) and config.candidate_source_layer_id is None:
        return None
    heads, width, pages = config.index_n_heads, config.index_head_dim, _pages(make)
    block, blocks = max(config.candidate_block_size, 1), config.candidate_topk_blocks
    pools = _pools(make, INDEX_FORMAT, width)
    visible = np.maximum(keys - np.arange(tokens, dtype=np.int32)[::-1], 1)
    scored, candidates = visible, None
    if has_candidates:
        listed = np.full((tokens, blocks), NEVER_VISIBLE // block, np.int32)
        for row, count in zip(listed, -(-visible // block), strict=True):
            row[:count] = np.sort(make.rng.permutation(count)[:blocks])
        scored, candidates = np.minimum(visible, blocks * block), jax.device_put(listed)
    # As in the model, they are MXFP4 values, which a kernel may hold in any wider type.
    narrow = execution.packed_cache and not execution.backend.on_cpu
    queries = Queries(
        make.mxfp4_values(tokens, heads, width, dtype="bfloat16" if narrow else "float32"),
        make.normal(tokens, heads, dtype="float32"),
        # Slot 0 is a decoy, and the runs of a sequence's rows end inside the kernels' tiles.
        jax.device_put(1 + np.arange(tokens, dtype=np.int32) // 7 % make.sequences),
        jax.device_put(visible),
        candidates,
    )
    order = make.rng.permutation(pages).astype(np.int32)
    table = jax.device_put(np.stack([np.roll(order, slot) for slot in range(1 + make.sequences)]))
    selector = Selector(config.index_topk, block, blocks if chooses_blocks else 0)
    operand_sets = [(queries, PagedKeys(pool, table)) for pool in pools]
    read = size_of(pools[0]) * min(scored.sum() / keys, 1)
    return Case(
        f"{config.index_topk} of {scored.max()} keys",
        functools.partial(select, selector=selector),
        operand_sets,
        Work(float(read), 2 * int(scored.sum()) * heads * width),
        size_of(pools),
        functools.partial(selection_error, *operand_sets[0], selector),
        in_float32=True,
    )


def _pools(make: Operands, row_format: RowFormat, width: int) -> list[MaybeQuantized]:
    return make.copies(lambda: make.cache(row_format, _pages(make), _PAGE_ROWS, width), LEAST_CALLS)


def _pages(make: Operands) -> int:
    return math.ceil(make.context / _PAGE_ROWS)


def _split(operation: Operation) -> Operation:
    return lambda make, tokens: operation(*make.for_own_tokens(tokens))


_OF_ATTENTION, _OF_EXPERTS = (
    ("latents", "queries", "output", "output-b"),
    ("shared-expert", "shared-down"),
)
MATMULS: dict[str, Operation] = {
    **{f"fp8-{name}": _split(functools.partial(_fp8, name)) for name in _OF_ATTENTION},
    **{f"fp8-{name}": functools.partial(_fp8, name) for name in _OF_EXPERTS},
    "bf16-head": _head,
    "experts": _experts,
}
_OTHERS: dict[str, Operation] = {
    "attention": _attention,
    "seam": _hyper_connection,
    "rows-latent": _normed_rows,
    "rows-window": functools.partial(_stored_rows, WINDOW_FORMAT),
    "rows-compressed": functools.partial(_stored_rows, COMPRESSED_FORMAT),
    "rows-index": functools.partial(_stored_rows, INDEX_FORMAT),
    "router": _router,
    "indexer": _indexer,
    "indexer-candidates": functools.partial(_indexer, has_candidates=True),
    "indexer-blocks": functools.partial(_indexer, chooses_blocks=True),
}
OPERATIONS = MATMULS | {name: _split(operation) for name, operation in _OTHERS.items()}
