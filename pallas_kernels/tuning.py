"""A GPU kernel's tile sizes, and what they are chosen by. `tiles.json` has both by field name."""

from typing import NamedTuple


class Tile(NamedTuple):
    """The work of one kernel program. A kernel uses the sizes that it has a meaning for."""

    tokens: int = 1
    rows: int = 1  # Of a weight, or of the KV cache.
    inner: int = 1  # Columns in one iteration of the loop. For attention, heads.
    warps: int = 4
    stages: int = 1


class TuningKey(NamedTuple):
    """A kernel at one shape and type, for which a tile is tuned."""

    kernel: str
    tokens: int
    shape: tuple[int, ...]  # Whatever else sets the best tile, such as a weight's shape.
    dtype: str


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()
