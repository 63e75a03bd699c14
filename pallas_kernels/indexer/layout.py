"""How the GPU kernels divide the indexer's scoring, whichever back end they are written for."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backend import Backend
from pallas_kernels.indexer.types import Column, PagedKeys, Queries, Scores
from pallas_kernels.launches import LoopWork
from pallas_kernels.tile_configs import cores_of, tile_for
from pallas_kernels.tuning import Tile, ceil_div

SCAN, MIXED, CANDIDATES = "indexer_scan", "indexer_mixed", "indexer_candidates"
"""The kernels for many rows of one sequence, for any rows, and for rows with their own keys."""

SCAN_ROWS, SCAN_SPAN = 64, 4096  # Less than these does not repay compiling the scan.
PROGRAMS_A_CORE, SCORE_BYTES = 8, 4


class ScoreLayout(NamedTuple):
    """A program decodes `tile.rows` keys at a time, for `tile.tokens` rows.

    In a scan it serves every row, `tile.tokens` at a time. With fewer than `busy` blocks of keys,
    the rows are cut into enough shares to make up that number.
    """

    name: str
    tile: Tile
    grid: tuple[int, int]  # Programs that take turns at the blocks of keys, and tiles of rows.
    out: jax.ShapeDtypeStruct
    work: LoopWork
    page_rows: int
    busy: int


def run_scoring(
    run: Callable[..., Scores],
    queries: Queries,
    keys: PagedKeys,
    start: Column,
    span: int,
    backend: Backend,
    scan_steps: int,
) -> Scores:
    """Call `run(layout, start, queries, keys)` for the kernel that suits these rows.

    The scan takes the heads of a tile of rows in `scan_steps` iterations.
    """
    (rows, heads, width), pool = queries.heads.shape, jax.tree.leaves(keys.pool)
    cores = cores_of(backend)
    flat = keys._replace(pool=jax.tree.map(lambda a: a.reshape(-1, a.shape[2]), keys.pool))

    def run_kernel(name: str) -> Scores:
        key = name + backend.tile_suffix("indexer"), rows, (heads, width), queries.heads.dtype
        tile = tile_for(backend, *key)
        tile = tile._replace(tokens=1 if name == CANDIDATES else math.gcd(rows, tile.tokens))
        sharing, at_once = tile.tokens, 1.0
        loops: tuple[int, ...] = (tile.tokens,)
        if name == SCAN:
            sharing, at_once = rows, tile.tokens / scan_steps
            loops = scan_steps, rows // tile.tokens
        moved = SCORE_BYTES + sum(a.shape[2] * a.dtype.itemsize for a in pool) / sharing
        work = LoopWork(tile.rows * at_once, moved, 2 * heads * width, loops)
        # With enough programs to fill the GPU and no more, a short context starts few idle ones.
        tiles = rows // sharing
        most = ceil_div(span, tile.rows) * (sharing // tile.tokens)
        programs = min(ceil_div(PROGRAMS_A_CORE * cores, tiles), most)
        out = jax.ShapeDtypeStruct((rows, span), jnp.float32)
        layout = ScoreLayout(name, tile, (programs, tiles), out, work, pool[0].shape[1], 2 * cores)
        return run(layout, start[None], queries, flat)

    if queries.candidates is not None or rows % SCAN_ROWS or span <= SCAN_SPAN:
        return run_kernel(MIXED if queries.candidates is None else CANDIDATES)
    one_sequence = ((queries.slot == queries.slot[0]) | (queries.visible == 0)).all()
    return lax.cond(one_sequence, lambda: run_kernel(SCAN), lambda: run_kernel(MIXED))
