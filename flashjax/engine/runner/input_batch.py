"""A step's inputs, laid out on the host as the one array that is uploaded.

Each rank's rows are padded to a batch bucket. Those that decode come first, and the device fills
them in (`prepare.py`). The chunks of prompts follow.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32

from flashjax.engine.runner.padding import bucket_for
from flashjax.engine.runner.request_table import RequestTable, Segment
from flashjax.engine.runner.slots import DECODES, ENDS_ITS_PROMPT, SlotLayout
from flashjax.engine.step import DecodeBatch, SchedulerOutput
from flashjax.inputs.images import spans_in


class Half(NamedTuple):
    """The rows that the encoder or the decoder runs."""

    segments: Sequence[Segment]
    size: int  # The batch bucket; 0 if it has no rows.


class InputBatch(NamedTuple):
    upload: Int32[np.ndarray, "ranks words"]  # The number of drafts, the slot table, and the rows.
    encoder: Half
    decoder: Half
    decode_rows: Sequence[int]  # For each rank.
    # If the decoder skips any rows, where each of its own is among its rank's in the encoder.
    decoder_sources: Int32[np.ndarray, " ranks*size"] | None = None
    ending: Sequence[Segment] = ()  # The chunks that end a prompt, and sample.
    sampled_rows: int = 0  # The most that a rank has, here and in the next field.
    sampled_sequences: int = 0


class BatchBuilder:
    def __init__(self, layout: SlotLayout, buckets: Sequence[int], ranks: int) -> None:
        self._layout, self._buckets, self._ranks = layout, buckets, ranks

    def blank(self, size: int) -> InputBatch:
        """A batch of nothing but padding."""
        upload, _, _ = self._allocate(size)
        return InputBatch(upload, Half((), size), Half((), size), [0] * self._ranks)

    def build(self, requests: RequestTable, plan: SchedulerOutput) -> InputBatch:
        decoding, idle = plan.decoding, [0] * self._ranks
        sequences, drafts = (
            (decoding.num_sequences, decoding.num_drafts) if decoding else (idle, idle)
        )
        decode_rows = [sum(pair) for pair in zip(sequences, drafts, strict=True)]
        chunks = [(requests[each.id], each.start, each.end) for each in plan.scheduled]
        encoder = self._half(chunks, decode_rows)
        upload, table, rows = self._allocate(encoder.size)
        upload[:, 0] = drafts
        _words(table)[:] = _words(requests.entries.reshape(table.shape))
        if decoding:
            self._write_decoding(table, decoding)
        batch = InputBatch(
            upload, encoder, encoder, decode_rows, None, (), max(decode_rows), max(sequences)
        )
        if not chunks:
            return batch

        for segment in encoder.segments:
            self._write_chunk(rows[segment.request.rank, segment.row % encoder.size :], segment)
        batch = self._with_replay(batch)
        sampling = {each.id for each in plan.scheduled if each.samples}
        ending = [segment for segment in batch.decoder.segments if segment.request.id in sampling]
        sample_rows, sequences = list(decode_rows), list(sequences)
        for request, start, end, row in ending:
            entry = table[request.rank, request.slot]
            entry["role"], entry["sample_row"] = ENDS_ITS_PROMPT, sample_rows[request.rank]
            entry["hidden_row"] = row % batch.decoder.size + end - start - 1
            sample_rows[request.rank] += 1
            sequences[request.rank] += 1
        return batch._replace(
            ending=ending, sampled_rows=max(sample_rows), sampled_sequences=max(sequences)
        )

    def _allocate(self, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The upload, and its table and rows. It is new each time, as JAX may read it later."""
        layout = self._layout
        upload = np.zeros((self._ranks, layout.rows_offset + size * layout.row.itemsize // 4), "i4")
        rows = upload[:, layout.rows_offset :].view(layout.row)
        rows["position"] = -1
        return upload, upload[:, 1 : layout.rows_offset].view(layout.table), rows

    def _half(self, chunks: Sequence[tuple[Any, int, int]], decode_rows: Sequence[int]) -> Half:
        filled, firsts = list(decode_rows), []
        for request, start, end in chunks:
            firsts.append(filled[request.rank])
            filled[request.rank] += end - start
        size = bucket_for(max(filled), self._buckets) if any(filled) else 0
        pairs = zip(chunks, firsts, strict=True)
        return Half([Segment(*chunk, chunk[0].rank * size + first) for chunk, first in pairs], size)

    def _with_replay(self, batch: InputBatch) -> InputBatch:
        """The decoder runs only the positions that each request's replay plan gives it."""
        encoder = batch.encoder
        if all(s.start >= s.request.replay_plan.decoder_from for s in encoder.segments):
            return batch
        kept = [s for s in encoder.segments if s.end > s.request.replay_plan.decoder_from]
        chunks = [(r, max(start, r.replay_plan.decoder_from), end) for r, start, end, _ in kept]
        decoder = self._half(chunks, batch.decode_rows)
        sources = np.full(self._ranks * decoder.size, -1, np.int32)
        for rank, count in enumerate(batch.decode_rows):
            sources[rank * decoder.size :][:count] = np.arange(count)
        for whole, (_, start, end, row) in zip(kept, decoder.segments, strict=True):
            first = whole.row % encoder.size + start - whole.start
            sources[row : row + end - start] = first + np.arange(end - start)
        return batch._replace(decoder=decoder, decoder_sources=sources)

    def _write_decoding(self, table: np.ndarray, decoding: DecodeBatch) -> None:
        table["role"] = decoding.slots * DECODES
        for index, (start, tokens, survival) in decoding.host_drafts.items():
            entry = table[divmod(index, self._layout.num_slots)]
            entry["guess_start"], entry["guess_end"] = start, start + len(tokens)
            entry["guesses"][: len(tokens)] = tokens
            entry["guess_survival"][: len(survival)] = survival

    def _write_chunk(self, rows: np.ndarray, segment: Segment) -> None:
        request, start, end, _ = segment
        rows, plan, positions = rows[: end - start], request.replay_plan, np.arange(start, end)
        entries = positions // self._layout.block_size
        first, last = int(entries[0]), int(entries[-1])
        pages = np.array(request.pages[first : last + 1])[entries - first]
        rows["id"], rows["position"] = request.token_ids[start:end], positions
        rows["slot"], rows["page"] = request.slot, np.where(positions < plan.shared, -1, pages)
        rows["chunk_start"], rows["chunk_end"] = start, end
        rows["window_start"], rows["decoder_window_start"] = plan.encoder_start, plan.decoder_start
        rows["decoder_chunk_start"] = max(start, plan.decoder_from)
        rows["recent"] = request.recent_tokens(start, end, self._layout.lookback)
        for span in spans_in(request.images, start, end):
            rows["in_image"] |= (span.start <= positions) & (positions < span.end)


def _words(records: np.ndarray) -> np.ndarray:
    """NumPy copies records a field at a time, and these in one go."""
    return records.view(np.int32)
