"""This package's subcommands of `flashjax`. They import JAX only once they run."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from flashjax.errors import require
from flashjax.options import RELEASE_ID

Revision = Annotated[str | None, Parameter(help="For a Hub id: a branch, a tag or a commit.")]


def convert(
    source: str, folder: Path, /, *, to: Literal["orbax", "hf"] = "orbax", revision: Revision = None
) -> None:
    """Convert a checkpoint. After an interruption, the same command resumes.

    Args:
        source: A checkpoint's folder, or a Hub id.
        folder: Where to write it. It must be new or empty.
        to: orbax, or hf for DeepSeek's format.
    """
    from checkpoints_convert import convert

    convert.convert(source, folder, to, revision)


def verify(source: str, copy: str, /, *, revision: str | None = None) -> None:
    """Check that two checkpoints, in either format, hold the same bytes.

    Args:
        revision: If the first is a Hub id: a branch, a tag or a commit.
    """
    from checkpoints_convert import verify

    print(verify.verify(source, copy, revision))


def inspect(model: str, /, *, revision: Revision = None) -> None:
    """Check a checkpoint's files against its config, and print its size by component."""
    from checkpoints_convert.inspect import size_table
    from checkpoints_convert.reader import Checkpoint

    print(size_table(Checkpoint(model, revision).model))


def plan(
    *,
    gpu: Literal[
        "h100",
        "h200",
        "b200",
        "gb200",
        "mi300x",
        "mi325x",
        "mi355x",
        "a100",
        "rtx3090",
        "rtx4090",
        "rtx6000",
        "gb10",
    ],
    count: int = 8,
    host_memory: float | None = None,
    host_bandwidth: float | None = None,
    lora_rank: int | None = None,
    model: str | None = None,
    revision: Revision = None,
) -> None:
    """Work out which layouts fit some GPUs, and estimate their speed. It needs no weights or GPU.

    Args:
        gpu: The kind of GPU.
        count: How many GPUs, on all the hosts together.
        host_memory: GiB of free memory on each host. By default, as much as is needed.
        host_bandwidth: Its nominal GB/s, which sets the speed if the experts do not fit the GPUs.
            By default 307, which is eight channels of DDR5-4800.
        lora_rank: Plan for training a LoRA adapter of this rank, and not for serving.
        model: A folder with a config.json, or a Hub id. By default, the full checkpoint.
    """
    from checkpoints_convert.plan import report
    from checkpoints_convert.plan_training import training_report
    from flashjax.checkpoint.config_file import read_config
    from flashjax.checkpoint.source import CONFIG, Source
    from flashjax.config import RELEASE
    from flashjax.planning.machines import ANY_HOST, Host

    require(1 <= count <= 1024, "--count", count, "from 1 to 1024")
    for flag, value in ("--host-memory", host_memory), ("--host-bandwidth", host_bandwidth):
        require(value is None or 1 <= value <= 1e5, flag, value, "from 1 to 100,000")
    host = Host(host_memory, host_bandwidth or ANY_HOST.memory_gigabytes_per_s)
    config = read_config(Source(model, revision).folder / CONFIG) if model else RELEASE
    if lora_rank is None:
        print(report(config, model or RELEASE_ID, gpu, count, revision, host))
    else:
        print(training_report(config, model or RELEASE_ID, gpu, count, host, lora_rank))


def synthesize(
    folder: Path,
    /,
    *,
    preset: Literal["slice", "release"],
    tokenizer: Path | None = None,
    seed: int = 0,
) -> None:
    """Write a checkpoint with random weights, for benchmarks and tests.

    Args:
        folder: Where to write it. It must be new or empty.
        preset: slice is the 8-layer benchmark model: the full widths with 32 experts, in 7.1 GB.
            release is the full checkpoint's 510 GB as sparse files, with values only at the
            tensors' far ends.
        tokenizer: A tokenizer.json to use in place of a generated one.
        seed: The seed of the weights.
    """
    from checkpoints_convert.synthesize import SLICE, write_random_checkpoint
    from flashjax.config import RELEASE

    sparse = preset == "release"
    write_random_checkpoint(RELEASE if sparse else SLICE, folder, tokenizer, seed, sparse)
