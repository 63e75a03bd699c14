"""The best k scores of each row on a GPU, whichever back end its two kernels are written for.

The best k scores are all in the k runs of columns that have the best maxima, ties included. So a
long row is cut into runs, the best k maxima are found in the same way, and only the scores of those
runs are ranked. The work stops with a row's count of scores, so a short context costs little.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels.backend import Backend, quotient
from pallas_kernels.indexer.layout import PROGRAMS_A_CORE, SCORE_BYTES
from pallas_kernels.indexer.types import Counts, Scores, Winners
from pallas_kernels.launches import LoopWork
from pallas_kernels.tile_configs import cores_of, tile_for
from pallas_kernels.tuning import Tile, ceil_div, next_power_of_2

_LEAST_WIDTH, _LEAST_RUN, _LONGEST_RUN = 64, 4, 32


class Pass(NamedTuple):
    """One launch of `run_maxima` or of `radix_select`, over `tile.inner` values at a time."""

    run: int  # Columns in a run.
    tile: Tile
    grid: tuple[int, int]
    out: jax.ShapeDtypeStruct
    work: LoopWork


def top_k(scores: Scores, counts: Counts, k: int, scored: int, backend: Backend) -> Winners:
    """The best k of each row's first `counts` scores, in the order of their columns.

    Ties go to the lowest column, and a row with too few is filled up with -inf. `scored` is the
    number of columns that were scored to get here, over which the instructions are counted.
    """
    columns = _best_columns(scores, counts, k, scored, backend)
    values = jnp.take_along_axis(scores, columns, 1, mode="clip")
    return jnp.where(columns < counts[:, None], values, -jnp.inf), columns


def run_maxima(scores: Scores, counts: Counts, run: int, scored: int, backend: Backend) -> Scores:
    """The best of each run of a row's first `counts` scores. Later runs may hold anything."""
    rows, width = scores.shape
    tile = _tile("run_maxima", scores, run, backend)
    runs = ceil_div(width, run)
    each = min(max(tile.inner // next_power_of_2(run), 1), next_power_of_2(runs))
    steps = ceil_div(runs, each)
    programs = min(ceil_div(PROGRAMS_A_CORE * cores_of(backend), rows), steps)
    work = LoopWork(scored / steps, SCORE_BYTES * width / scored, 0, (ceil_div(steps, programs),))
    out = jax.ShapeDtypeStruct((rows, runs), jnp.float32)
    own = Pass(run, tile._replace(rows=each), (programs, rows), out, work)
    return _kernels(backend).run_maxima(own, scores, counts, backend)


def _best_columns(
    scores: Scores, counts: Counts, k: int, scored: int, backend: Backend
) -> Int32[Array, "rows k"]:
    (rows, count), padded_k = scores.shape, next_power_of_2(k)
    tile = _tile("radix_select", scores, k, backend)
    run, width, runs = 1, next_power_of_2(count), None
    if width > max(tile.inner, _LEAST_RUN * padded_k):
        run = min(max(tile.inner // padded_k, _LEAST_RUN), _LONGEST_RUN)
        maxima = run_maxima(scores, counts, run, scored, backend)
        width = run * padded_k
        runs = _best_columns(maxima, quotient(counts + run - 1, run), k, scored, backend)
    width = max(width, _LEAST_WIDTH)
    tile = tile._replace(inner=width, warps=max(tile.warps * width // tile.inner, 1))
    # Its loop takes the four bytes of a score in turn.
    work = LoopWork(scored / SCORE_BYTES, SCORE_BYTES * width / scored, 0, (SCORE_BYTES,))
    own = Pass(run, tile, (1, rows), jax.ShapeDtypeStruct((rows, k), jnp.int32), work)
    return _kernels(backend).radix_select(own, scores, counts, runs, backend)


def _tile(kernel: str, scores: Scores, size: int, backend: Backend) -> Tile:
    name = kernel + _ranking(backend).tile_suffix("indexer")
    return tile_for(backend, name, len(scores), (scores.shape[1], size), jnp.float32)


def _kernels(backend: Backend) -> Any:
    return _ranking(backend).implementation("indexer")


def _ranking(backend: Backend) -> Backend:
    """The Pallas kernels take fewer instructions, so `auto` has native Triton only score."""
    return backend.without_triton_for(["indexer"])
