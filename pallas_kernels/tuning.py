"""A GPU kernel's tile sizes, and what they are chosen by. `tiles.json` has both by field name."""

from typing import NamedTuple


class Tile(NamedTuple):
    """One program's share of the work. A kernel uses the sizes that it has a meaning for."""

    tokens: int = 1
    rows: int = 1  # Of a weight, or of the cache.
    inner: int = 1  # Taken in one turn of the loop. For attention, heads.
    warps: int = 4
    stages: int = 1


class TuningKey(NamedTuple):
    """One use of a kernel."""

    kernel: str
    tokens: int
    shape: tuple[int, ...]  # Whatever else sets the best tile, such as a weight's shape.
    dtype: str
