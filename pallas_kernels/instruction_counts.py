"""The instructions that each GPU's default kernels issue, over all threads, for a unit of work.

`benchmarks/aot/instructions.py` reads them from the machine code, at the full checkpoint's widths.
"""

from typing import NamedTuple


class Counts(NamedTuple):
    """A pair is for a step of few tokens, and for one of many."""

    dense: tuple[float, float]  # For each FP8 weight and tile of tokens.
    experts: tuple[float, float]  # For each MXFP4 weight and tile of tokens.
    attention: tuple[float, float]  # For each head and KV row: with 8 heads, and with 64.
    hyper_connection: float  # For each element of the residual.
    # The indexer's, for each score and its ranking:
    first_keys: float  # in a prompt's first span of keys,
    later_keys: float  # in the rest,
    own_keys: float  # and where no other row shares the keys.


COUNTS = {
    "h100": Counts((4.05, 5.72), (3.71, 3.86), (1371, 357), 92, 254, 99, 698),
    "b200": Counts((4.05, 6.06), (1.35, 1.4), (1000, 279), 95, 228, 91, 421),
    "mi300x": Counts((15.92, 17.53), (7.71, 14.54), (3858, 1805), 107, 469, 176, 2560),
    "mi355x": Counts((2.86, 2.2), (1.34, 1.25), (2152, 1027), 90, 370, 98, 844),
    "a100": Counts((5.59, 20.41), (4.63, 8.2), (1941, 981), 65, 322, 227, 753),
    "rtx3090": Counts((5.59, 20.41), (4.75, 8.19), (1983, 1002), 65, 326, 227, 754),
    "rtx4090": Counts((4.09, 18.22), (4.75, 8.19), (1753, 860), 65, 326, 227, 753),
    "rtx6000": Counts((3.96, 18.12), (4.79, 8.03), (1703, 853), 103, 320, 218, 764),
    "gb10": Counts((3.96, 18.12), (4.79, 8.03), (1677, 853), 102, 325, 218, 763),
}
