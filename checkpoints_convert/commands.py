"""This package's subcommands of `flashjax`. They import JAX only once they run."""

from pathlib import Path
from typing import Literal


def synthesize(
    folder: Path, /, *, preset: Literal["slice"], tokenizer: Path | None = None, seed: int = 0
) -> None:
    """Write a checkpoint with random weights, for benchmarks.

    Args:
        folder: Where to write it. It must be new or empty.
        preset: slice has the release's widths with 8 layers and 32 experts, and takes 7.1 GB.
        tokenizer: A tokenizer.json to use in place of a generated one.
        seed: The seed of the weights.
    """
    from checkpoints_convert.synthesize import SLICE, write_random_checkpoint

    write_random_checkpoint({"slice": SLICE}[preset], folder, tokenizer, seed)
