"""The experts' MXFP4 matmul in XLA, arranged for a CPU as in `matmul/xla_cpu.py`."""

import jax.numpy as jnp
from jax import lax
from jax.lax import optimization_barrier as barrier
from jaxtyping import Array, Float, Float32

from pallas_kernels import formats
from pallas_kernels.backend import Backend, einsum_f32, largest_divisor
from pallas_kernels.formats import BLOCK, CODES_PER_WORD, QuantizedArray, decode_e8m0, e2m1_unscaled
from pallas_kernels.matmul.xla_cpu import BLOCK_ELEMENTS
from pallas_kernels.moe.sort import combine, sort_into_tiles
from pallas_kernels.moe.types import ExpertWeights
from pallas_kernels.shapes import Hidden, HiddenF32, Projected, TopK
from pallas_kernels.split_k import clamped_swiglu

_WORDS_PER_SCALE = BLOCK // CODES_PER_WORD
_FEW_TOKENS = 8  # Dequantising an expert takes about as long as this many one-token matmuls.


def float_experts(x: Hidden, topk: TopK, weights: ExpertWeights, limit: float) -> HiddenF32:
    """Every expert on every token: wasteful, but plain and differentiable."""
    topk_ids, topk_weights = topk
    gate, up, down = (stack.astype(x.dtype) for stack in weights)
    shares = (topk_weights[..., None] * (topk_ids[..., None] == jnp.arange(len(gate)))).sum(1)
    gate, up = (einsum_f32("th,eih->tei", x, stack) for stack in (gate, up))
    inner = clamped_swiglu(gate, up, limit)
    return einsum_f32("tei,ehi->th", (inner * shares[..., None]).astype(x.dtype), down)


def mxfp4_experts(
    x: Hidden, topk: TopK, weights: ExpertWeights, limit: float, backend: Backend
) -> HiddenF32:
    """One tile of tokens at a time, reading only the experts that were chosen."""
    topk_ids, topk_weights = topk
    experts = len(weights.gate.data)
    per_expert = topk_ids.size // experts
    tile_rows = 1 if per_expert < _FEW_TOKENS else min(1 << per_expert.bit_length(), 128)
    tiles = sort_into_tiles(topk_ids, experts, tile_rows)
    rounds = backend.rounds_to_mxfp8("experts", x.dtype, x.shape[1])

    def matmul(inputs: Array, stack: QuantizedArray, expert: Array) -> Projected:
        inputs = formats.FP8_ROWS.round(inputs) if rounds else inputs
        return (_one_token if tile_rows == 1 else _many_tokens)(inputs, stack, expert)

    def run_tile(tile: Array, rows: Array) -> Array:
        expert, start = tiles.expert[tile], tile * tile_rows
        inputs = x[lax.dynamic_slice_in_dim(tiles.token, start, tile_rows)]
        gate, up = matmul(inputs, weights.gate, expert), matmul(inputs, weights.up, expert)
        outputs = matmul(clamped_swiglu(gate, up, limit).astype(x.dtype), weights.down, expert)
        return lax.dynamic_update_slice_in_dim(rows, outputs, start, 0)

    rows = jnp.zeros((len(tiles.token), x.shape[1]), jnp.float32)
    return combine(lax.fori_loop(0, tiles.used, run_tile, rows), tiles, topk_weights)


def _by_code(x: Float[Array, "tokens inner"]) -> Float32[Array, "tokens 8 words"]:
    """Reorder x's columns by the place that their FP4 code has in its word."""
    x = x.astype(jnp.float32).reshape(len(x), -1, CODES_PER_WORD).swapaxes(1, 2)
    return barrier(x * formats.E2M1_RESCALE)


def _one_token(x: Float[Array, "1 inner"], stack: QuantizedArray, expert: Array) -> Projected:
    words, factors = stack.data[expert], _by_code(x)[0]
    by_word = barrier(sum(e2m1_unscaled(words, i) * factors[i] for i in range(CODES_PER_WORD)))
    by_word = by_word.reshape(len(words), -1, _WORDS_PER_SCALE)
    by_block = sum(by_word[..., i] for i in range(_WORDS_PER_SCALE))
    scaled: Array = barrier(by_block * decode_e8m0(stack.scale[expert]))
    return scaled.sum(-1)[None]


def _many_tokens(
    x: Float[Array, "tokens inner"], stack: QuantizedArray, expert: Array
) -> Projected:
    (tokens, inner), out = x.shape, stack.data.shape[1]
    rows = largest_divisor(out, BLOCK_ELEMENTS // inner)
    factors = _by_code(x).reshape(tokens, inner)
    code = jnp.arange(CODES_PER_WORD, dtype=jnp.uint32)[:, None]

    def block_matmul(start: Array) -> Array:
        corner = [jnp.int32(index) for index in (expert, start, 0)]
        words, scale = (lax.dynamic_slice(a, corner, (1, rows, a.shape[2]))[0] for a in stack)
        scale = barrier(decode_e8m0(scale).repeat(_WORDS_PER_SCALE, 1))
        matrix = (e2m1_unscaled(words[:, None], code) * scale[:, None]).reshape(rows, inner)
        return einsum_f32("oi,ti->ot", barrier(matrix), factors)

    return lax.map(block_matmul, jnp.arange(0, out, rows)).reshape(out, tokens).T
