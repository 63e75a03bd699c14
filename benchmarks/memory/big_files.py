"""Peak memory while converting and while loading shards, and the bytes that loading reads.

    flashjax synthesize --preset slice DIR
    python benchmarks/memory/big_files.py DIR SCRATCH

SCRATCH needs 11 GB and sparse files. Each measure has a process of its own.
"""

import dataclasses
import multiprocessing
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from checkpoints_convert.convert import convert
from checkpoints_convert.reader import Checkpoint
from checkpoints_convert.synthesize import SLICE, write_random_checkpoint
from checkpoints_convert.verify import verify
from flashjax.checkpoint.manifest import Weight, weights_of
from flashjax.checkpoint.reading import read_arrays
from flashjax.config import RELEASE
from sharding.mesh import DeviceMesh
from sharding.parallel_config import ParallelConfig


def peak() -> float:
    """This process's peak memory in GB. `ru_maxrss` would start from the parent's."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9


def converting(source: Path, target: Path) -> str:
    start = time.perf_counter()
    convert(str(source), target, "orbax")
    result = f"{peak():.2f} GB, {time.perf_counter() - start:.0f} s"
    verify(str(source), str(target))
    shutil.rmtree(target)
    return result


def loading(folder: Path, layout: ParallelConfig, prefix: str) -> str:
    jax.config.update("jax_num_cpu_devices", layout.size)
    checkpoint, mesh = Checkpoint(folder), DeviceMesh.of(layout, jax.devices())
    weights = [w for w in weights_of(checkpoint.model) if w.names[0].startswith(prefix)]
    before = psutil.Process().io_counters().read_chars
    arrays = read_arrays(weights, checkpoint.tensors, mesh, lambda _: None)
    read = (psutil.Process().io_counters().read_chars - before) / 1e9
    most, size = peak(), sum(weight.size for weight in weights) / 1e9
    for weight, array in zip(weights, arrays, strict=True):
        _check_shards(checkpoint, weight, array)
    return (
        f"{size:.2f} GB of weights plus {most - size:.2f} GB, with {read / size:.3f} times their "
        "bytes read; every shard equals NumPy's bytes"
    )


def _check_shards(checkpoint: Checkpoint, weight: Weight, array: jax.Array) -> None:
    tensors: list[Any] = [checkpoint.tensors[name] for name in weight.names]
    raw = np.concatenate(
        [np.fromfile(t.path, np.uint8, t.spec.size, offset=t.start) for t in tensors]
    )
    whole = raw.view(array.dtype).reshape(-1, *array.shape[1:])
    for shard in array.addressable_shards:
        wanted = whole[shard.index]
        assert np.array_equal(np.asarray(shard.data)[: len(wanted)], wanted), weight.names[0]


def main(model_folder: Path, scratch: Path) -> None:
    def measure(label: str, work: Callable[..., str], *arguments: Any) -> None:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(f"{label}: {pool.apply(work, arguments)}", flush=True)

    measure("converting the 8-layer model", converting, model_folder, scratch / "converted")
    for experts in 8, 80:
        one_layer = dataclasses.replace(
            SLICE,
            num_hidden_layers=1,
            n_routed_experts=experts,
            kv_source_layer_ids=(),
            index_source_layer_ids=(),
            candidate_source_layer_id=None,
            engram_layer_ids=(0,),
        )
        write_random_checkpoint(one_layer, folder := scratch / f"experts-{experts}")
        measure(
            f"converting a layer of {experts} experts", converting, folder, scratch / "converted"
        )
    measure(
        "loading the 8-layer model at -tp 8", loading, model_folder, ParallelConfig(tensor=8), ""
    )
    write_random_checkpoint(RELEASE, sparse := scratch / "release", sparse=True)
    measure(
        "loading the full checkpoint's last layer at -tp 8",
        loading,
        sparse,
        ParallelConfig(tensor=8),
        "layers.39.",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[2]) as scratch:
        main(Path(sys.argv[1]), Path(scratch))
