"""The KV rows that one program of the Pallas attention kernel reads, for all its tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from pallas_kernels.backend import quotient
from pallas_kernels.formats import RowFormat
from pallas_kernels.pallas_triton.indexing import MaskedIndex, full_range, read


class Table(NamedTuple):
    """KV rows, whose ids count from `first_id`."""

    stored: Any
    format: RowFormat
    first_id: int = 0

    @property
    def height(self) -> int:
        return jax.tree.leaves(self.stored)[0].shape[0]

    def rows(self, ids: Int32[Array, " rows"]) -> MaskedIndex:
        row = ids - self.first_id
        return MaskedIndex.gather(row, (row >= 0) & (row < self.height))


class RowList(NamedTuple):
    """The row ids of adjacent tokens as one list, in which each token's ids are a run."""

    ids: Any  # [tokens, count], for every token of the step; -1 for none.
    first_token: Int32[Array, ""]
    starts: list[Any]  # Of each token's run.
    alone: Int32[Array, ""] | None = None  # Unless negative, the one token whose run is read.

    @classmethod
    def end_to_end(cls, ids: Any, first_token: Array, tokens: int) -> "RowList":
        return cls(ids, first_token, [index * ids.shape[1] for index in range(tokens)])

    @classmethod
    def overlapping(cls, ids: Any, first_token: Array, tokens: int) -> "RowList":
        """A token's run overlaps the one before, if it has the same ids or slides them by one."""
        count, starts = ids.shape[1], [0]
        places = full_range(count)
        later = MaskedIndex(places.ids + 1, places.ids + 1 < count)
        for token in (first_token + index for index in range(1, tokens)):
            own = read(ids, token, places)
            differs = _any(own != read(ids, token - 1, places))
            not_slid = _any((own != read(ids, token - 1, later)) & (later.ids < count))
            starts.append(starts[-1] + differs * (1 + not_slid * (count - 1)))
        return cls(ids, first_token, starts)

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.ids.shape[1]

    def start_of(self, token: Int32[Array, " queries"]) -> Int32[Array, " queries"]:
        start = jnp.zeros_like(token)
        for index, own in enumerate(self.starts[1:], 1):
            start = jnp.where(token == self.first_token + index, own, start)
        return start

    def rows_at(self, places: Int32[Array, " rows"], table: Table) -> MaskedIndex:
        """Each place is read from the last run that starts at or before it."""
        entry, token = places, jnp.zeros_like(places) + self.first_token
        for index, start in enumerate(self.starts[1:], 1):
            entry = jnp.where(places >= start, places - start, entry)
            token = jnp.where(places >= start, self.first_token + index, token)
        if self.alone is not None:
            entry = jnp.where(
                self.alone < 0, entry, places - self.start_of(self.first_token + self.alone)
            )
            token = jnp.where(self.alone < 0, token, self.first_token + self.alone)
        inside = (entry >= 0) & (entry < self.count)
        return table.rows(read(self.ids, token, MaskedIndex(entry, inside), other=-1))

    def used_steps(self, size: int, table: Table) -> tuple[Array, Array]:
        """The first block of `size` places with a row of `table`, and the one after the last."""
        entries = full_range(self.count)
        low, high = jnp.int32(2**30), jnp.int32(0)
        for index, start in enumerate(self.starts):
            rows = table.rows(read(self.ids, self.first_token + index, entries, other=-1))
            is_used, step = jnp.asarray(rows.inside), quotient(start + entries.ids, size)
            low = jnp.minimum(low, jnp.where(is_used, step, low))
            high = jnp.maximum(high, jnp.where(is_used, step + 1, high))
        return low.min(), high.max()


def _any(flags: Bool[Array, " lanes"]) -> Int32[Array, ""]:
    """1 or 0. Triton does not lower `any`."""
    return flags.astype(jnp.int32).max()
