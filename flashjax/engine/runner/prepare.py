"""A step's start on the device: its rows, from the upload and from what the last step sampled."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int32

from flashjax.config import ModelConfig
from flashjax.engine.runner.slots import DECODES, ENDS_ITS_PROMPT, Fields, SlotLayout, pack, unpack
from flashjax.model import stages
from flashjax.model.context import Carry
from flashjax.model.engram import EngramInput, HashArrays
from flashjax.model.paged_context import TokenMetadata
from pallas_kernels.norm_rope_store.reference import scatter
from sharding.collectives import own_rank
from sharding.context_parallel import own_tokens
from sharding.mesh import BY_RANK, BY_TOKEN, Replicated, per_rank
from sharding.parallel_config import ParallelConfig


class Batch(NamedTuple):
    """What the stages take beside the carry. Every array leads with the data-parallel rank."""

    tokens: Int32[Array, "ranks fields tokens"]  # `TokenMetadata`, stacked.
    lookups: dict[int, EngramInput]  # By Engram layer.


class SamplerInputs(NamedTuple):
    """Their shapes are the same in every step, which avoids a compile for each pair of buckets."""

    table: Int32[Array, "slots words"]
    state: Int32[Array, "slots words"]
    # For each row of logits: its slot or -1, the drafts before it, and its row in the decoder.
    rows: Int32[Array, "capacity 3"]


class Prepared(NamedTuple):
    encoder: Batch
    decoder: Batch  # Of all the encoder's rows.
    sampler: SamplerInputs


def in_decoder(config: ModelConfig, engram_layer: int) -> bool:
    return not config.kv_source_layer_ids or engram_layer > config.first_decoder_layer


@per_rank(out=(BY_RANK, BY_TOKEN, BY_RANK), donate_argnums=2)
def embed(
    embedding: nnx.Variable[Array],
    hashing: Replicated,
    page_table: Int32[Array, "ranks slots pages"],
    last_state: Replicated,
    upload: Int32[Array, "ranks words"],
    images: Float[Array, "most_tokens hidden"] | None,
    layout: SlotLayout,
    config: ModelConfig,
    dtype: str,
    parallel: ParallelConfig,
) -> tuple[Array, Carry, Prepared]:
    """A page's first token also writes the page's id to the page table (vLLM's `block_table`)."""
    with jax.named_scope("prepare"):
        rows, sampler = _fill_in(layout, upload[0], own_rank(parallel, last_state.value))
        tokens = TokenMetadata._make(rows[name] for name in TokenMetadata._fields)
        starts = {name: rows[f"decoder_{name}"] for name in ("chunk_start", "window_start")}
        halves = [Batch(jnp.stack(each)[None], {}) for each in (tokens, tokens._replace(**starts))]
        if hashing.value:
            ids = HashArrays.row_ids(
                hashing.value, rows["recent"], max(config.engram_num_embeddings)
            )
            for index, layer in enumerate(config.engram_layer_ids):
                halves[in_decoder(config, layer)].lookups[layer] = ids[None, :, index]

        entry, offset = jnp.divmod(tokens.position, layout.block_size)
        opens_page = (tokens.position >= 0) & (tokens.page >= 0) & (offset == 0)
        entry += tokens.slot * page_table.shape[2]
        table = scatter(page_table[0], jnp.where(opens_page, entry, -1), tokens.page)
    carry = stages.embed(embedding[...], tokens.id, config, dtype, parallel)
    shape = len(carry.pre), config.num_hidden_layers, config.num_experts_per_tok
    carry = carry._replace(routed_experts=jnp.zeros(shape, jnp.int32))
    if images is not None:
        in_image, vectors = own_tokens(parallel, (tokens.in_image != 0, images[: len(tokens.id)]))
        carry = carry._replace(residual=_where(in_image, vectors[:, None], carry.residual))
    return table[None], carry, Prepared(halves[0], halves[1], sampler)


def _fill_in(
    layout: SlotLayout, upload: Int32[Array, " words"], last_state: Int32[Array, "slots words"]
) -> tuple[Fields, SamplerInputs]:
    """The batch's rows, with those that decode filled in."""
    table_words = upload[1 : layout.rows_offset].reshape(layout.num_slots, -1)
    table, state = unpack(table_words, layout.table), unpack(last_state, layout.state)
    rows = unpack(upload[layout.rows_offset :].reshape(-1, layout.row.itemsize // 4), layout.row)
    is_new = table["role"] == ENDS_ITS_PROMPT
    for name in "length", "history":
        state[name] = _where(is_new, table[name], state[name])
    # The scheduler may not know yet that a reply has reached its length, or has failed.
    decodes = (table["role"] == DECODES) & (state["length"] < table["max_length"])
    decodes &= state["history"][:, 0] >= 0
    state["drafts"], state["num_verified"] = _choose_drafts(table, state, decodes, upload[0])

    counts = decodes * (1 + state["num_verified"])
    ends, row = counts.cumsum(), jnp.arange(len(rows["id"]))
    slot = jnp.minimum((row[:, None] >= ends).sum(1), layout.num_slots - 1)
    is_decoded, depth = row < ends[-1], row - (ends - counts)[slot]
    decoded = _decode_rows(layout, table, state, slot, depth)
    rows |= {name: _where(is_decoded, decoded[name], rows[name]) for name in decoded}

    first_row = jnp.where(decodes, ends - counts, -1)
    state["first_row"] = jnp.where(is_new, table["sample_row"], first_row)
    sampled = jnp.stack([slot, depth, row], 1)
    last_rows = jnp.stack([jnp.arange(layout.num_slots), 0 * counts, table["hidden_row"]], 1)
    targets = jnp.concatenate(
        [jnp.where(is_decoded, row, -1), jnp.where(is_new, state["first_row"], -1)]
    )
    sampled = (
        jnp.tile(jnp.array([-1, 0, 0]), (layout.sampled_rows, 1))
        .at[targets]
        .set(jnp.concatenate([sampled, last_rows]), mode="drop", wrap_negative_indices=False)
    )
    return rows, SamplerInputs(table_words, pack(state, layout.state), sampled)


def _choose_drafts(
    table: Fields, state: Fields, decodes: Bool[Array, " slots"], budget: Int32[Array, ""]
) -> tuple[Int32[Array, "slots drafts"], Int32[Array, " slots"]]:
    """Each slot's drafts, and how many of them are among the rank's `budget` likeliest."""
    length, depth = state["length"], jnp.arange(state["drafts"].shape[1])
    if not len(depth):
        return state["drafts"], jnp.zeros_like(length)
    # The host guessed before it had read the last step, so its first guesses may be history by now.
    from_host, passed = table["guess_start"] > 0, length - table["guess_start"]
    guesses = jnp.take_along_axis(
        table["guesses"], passed[:, None] + jnp.arange(-1, len(depth)), 1, mode="clip"
    )
    is_on_track = (passed == 0) | (guesses[:, 0] == state["history"][:, 0])
    end = jnp.where(from_host, table["guess_end"] * is_on_track, table["limit"])
    fits = decodes[:, None] & (length[:, None] + depth < jnp.minimum(end, table["limit"])[:, None])

    # Survival falls with depth and the sort is stable, so each slot keeps its first few.
    survival = _where(from_host, table["guess_survival"], state["survival"])
    order = jnp.argsort(jnp.where(fits, -survival, 1).reshape(-1), stable=True)
    is_chosen = jnp.zeros(len(order), bool).at[order].set(jnp.arange(len(order)) < budget)
    counts = (fits & is_chosen.reshape(fits.shape)).sum(1)
    return _where(from_host, guesses[:, 1:], state["drafts"]), counts


def _decode_rows(
    layout: SlotLayout,
    table: Fields,
    state: Fields,
    slot: Int32[Array, " tokens"],
    depth: Int32[Array, " tokens"],
) -> Fields:
    """A slot's last token has depth 0, and its drafts follow."""
    start, tokens = (
        state["length"][slot] - 1,
        jnp.hstack([state["history"][:, ::-1], state["drafts"]]),
    )
    recent = tokens.at[slot[:, None], depth[:, None] + jnp.arange(layout.lookback)[::-1]].get(
        mode="clip"
    )
    entry = (start + depth) // layout.block_size
    return {
        "id": recent[:, 0],
        "position": start + depth,
        "slot": slot,
        "page": table["pages"][slot, entry % table["pages"].shape[1]],
        "chunk_start": start,
        "chunk_end": start + 1 + state["num_verified"][slot],
        "window_start": table["encoder_start"][slot],
        "decoder_chunk_start": start,
        "decoder_window_start": table["decoder_start"][slot],
        "recent": recent,
    }


def _where(rows: Bool[Array, " rows"], chosen: Array, otherwise: Array) -> Array:
    return jnp.where(rows.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, otherwise)
