"""`flashjax bench kernels`: timing, autotuning and ahead-of-time compilation of the kernels."""

import dataclasses
import importlib.util
import itertools
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, get_args

from cyclopts import Parameter

from flashjax.bench.metrics import Row
from flashjax.bench.report.tables import compiled_as_text
from flashjax.cli.bench.flags import DEFAULT_OUTPUT, WORKLOAD, Counts, Output
from flashjax.cli.flags import SEVERAL, OptionFlags, flag_group
from flashjax.errors import FlashjaxError, require, require_integer, require_known
from flashjax.options import DEMO, RELEASE_ID, Options
from flashjax.utils.log import logger
from sharding.parallel_config import ParallelConfig

if TYPE_CHECKING:
    from flashjax.kernel_check.operands import Operands

Target = Literal[
    "h100", "b200", "mi300x", "mi355x", "a100", "rtx3090", "rtx4090", "rtx6000", "gb10"
]
Switch = Annotated[bool, Parameter(negative=())]
_KEYS = 4096
_OFFLINE_PACKAGES = "jax_triton", "jax_cuda13_plugin", "jax_rocm7_plugin", "elftools"


class _NotGiven(int):
    """Tells no -tp from -tp 1."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Flags(OptionFlags):
    tensor_parallel_size: Annotated[int, Parameter(alias="-tp")] = _NotGiven(1)
    has_tp: ClassVar[bool]

    def __post_init__(self) -> None:
        object.__setattr__(self, "has_tp", not isinstance(self.tensor_parallel_size, _NotGiven))
        super().__post_init__()


_DEFAULTS = _Flags()


def kernels(
    *operations: str,
    model: str | None = None,
    preset: Literal["release"] | None = None,
    tune: Switch = False,
    offline: Switch = False,
    target: Annotated[tuple[Target, ...], SEVERAL] = (),
    batch_size: Annotated[Counts, Parameter(group=WORKLOAD)] = (),
    input_len: Annotated[int | None, Parameter(group=WORKLOAD)] = None,
    output: Output = DEFAULT_OUTPUT,
    options: Annotated[_Flags, Parameter(name="*", group=flag_group("Engine"))] = _DEFAULTS,
) -> None:
    """Check and time a step's operations on random bytes, with the chosen kernels and with XLA's.

    Args:
        operations: Those to time, tune or compile, as the table names them. By default, all.
        model: The checkpoint whose widths to use; its weights are not read. By default, the demo,
            or with --offline the full checkpoint.
        preset: Use the full checkpoint's widths, with no files.
        tune: Search for faster tiles on this GPU, and save them for the engine.
        offline: Only compile, for GPUs that need not be there, and count the instructions. It
            covers -tp 1 and 8 and both GPU back ends, unless they are given. With --json, this
            prints a list.
        target: The GPUs for --offline. By default, all.
        batch_size: Tokens in a call. Give several for a row each. By default 1 and 256, or with
            --offline 1 and 4096.
        input_len: Keys in the KV cache, for the indexer and attention. By default 4096, or with
            --offline the model's longest context.
    """
    if input_len is not None:
        require_integer("--input-len", input_len, 1)
    if preset and model is not None:
        raise FlashjaxError("--model and --preset both choose the widths; give one")
    if target and not offline:
        raise FlashjaxError("--target names a GPU to compile for; add --offline")
    if output.plot and (tune or offline):
        raise FlashjaxError("--plot draws only timings; leave it out with --tune or --offline")
    sizes = sorted(set(batch_size or (1, 4096 if offline else 256)))
    if offline:
        chosen = dataclasses.replace(
            _DEFAULTS, kernels=options.kernels, activations=options.activations
        )
        others = dataclasses.replace(options, tensor_parallel_size=1, nnodes=1, node_rank=0)
        if tune or others != chosen:
            raise FlashjaxError(
                "--offline takes only operations, --model, --preset, --target, -tp, --kernels, "
                "--activations, --batch-size, --input-len and --json"
            )
        is_gpu = options.kernels in ("auto", "pallas", "triton")
        require(is_gpu, "--kernels", options.kernels, "auto, pallas or triton for --offline")
        tensor = options.tensor_parallel_size if options.has_tp else None
        targets = list(dict.fromkeys(target or get_args(Target)))
        _compile(model, operations, targets, tensor, sizes, input_len, options, output)
        return

    from flashjax.kernel_check.cases import OPERATIONS

    require_known("operation", operations, OPERATIONS)
    name = None if preset else DEMO if model is None else model
    operands = _operands(name, options, input_len or _KEYS)
    setup = {
        "model": name or RELEASE_ID,
        "kernels": str(operands.execution.backend),
        "shard_of": options.layout.flags if options.layout.size > 1 else None,
    }
    names = list(dict.fromkeys(operations or OPERATIONS))
    (_tune if tune else _time)(operands, names, sizes, setup, output)


def _operands(name: str | None, options: Options, context: int) -> "Operands":
    """Make the operands. A parallel layout only sets their widths: one device runs one shard."""
    from flashjax.bench.kernels.run import operands_for_timing
    from flashjax.bench.roofline import abstract_model
    from flashjax.planning.placement import check_layout

    require(options.nnodes == 1, "--nnodes", options.nnodes, "1, as kernels run on one device")
    alone = dataclasses.replace(options, tensor_parallel_size=1, data_parallel_size=1)
    model = abstract_model(name, alone)
    check_layout(model, options.layout)
    return operands_for_timing(model.config, model.execution, context, options.layout)


def _time(
    operands: "Operands", names: list[str], sizes: list[int], setup: Row, output: Output
) -> None:
    from flashjax.bench.kernels.run import measure_operation
    from flashjax.bench.peak_rates import measure_peak_rates
    from flashjax.bench.roofline import machine_facts

    peaks = measure_peak_rates(operands.execution)
    rows: list[Row] = []
    for name, tokens in itertools.product(names, sizes):
        logger.info("%s, batch %d", name, tokens)
        rows += measure_operation(operands, peaks, name, tokens)
    output.show("kernels", setup | machine_facts(operands.execution, peaks), rows)
    wrong = [row["operation"] for row in rows if row["correct"] is False]
    _refuse(wrong, "do not agree with XLA; use --kernels xla, and put this table in a bug")


def _tune(
    operands: "Operands", names: list[str], sizes: list[int], setup: Row, output: Output
) -> None:
    import jax

    from flashjax.bench.kernels.autotune import search_tiles
    from flashjax.runtime.tile_cache import save_tiles, tiles_file

    backend, kind = operands.execution.backend, jax.local_devices()[0].device_kind
    if backend.on_cpu:
        raise FlashjaxError("--tune times tiles on a GPU, but JAX has only a CPU")
    require(backend.has_gpu_kernels, "--kernels", backend.kernels, "pallas or triton for --tune")
    save_tiles(kind, {})  # If the file cannot be written, say so before the search.
    rows = list(search_tiles(operands, names, sizes, lambda at, tile: save_tiles(kind, {at: tile})))
    output.show("tiles", setup | {"device": kind, "file": str(tiles_file())}, rows)
    _refuse([row["kernel"] for row in rows if row["ms"] is None], "worked with no tile")


def _compile(
    name: str | None,
    operations: Sequence[str],
    targets: list[str],
    tensor: int | None,
    sizes: list[int],
    context: int | None,
    options: Options,
    output: Output,
) -> None:
    if missing := [each for each in _OFFLINE_PACKAGES if not importlib.util.find_spec(each)]:
        raise FlashjaxError(
            f"--offline needs {', '.join(missing)}, and x86-64 Linux; in a clone use "
            "`uv run --isolated --group offline`"
        )
    from pallas_kernels.offline.devices import start_on_cpu

    start_on_cpu()
    from flashjax.bench.kernels.aot import Job, compile_kernels
    from flashjax.bench.roofline import config_of
    from flashjax.kernel_check.cases import OPERATIONS
    from flashjax.model.transformer import Transformer
    from flashjax.planning.placement import workable_layouts

    require_known("operation", operations, OPERATIONS)
    config, tensors = config_of(name), [tensor] if tensor else [1, 8]
    if not tensor and ParallelConfig(tensor=8) not in workable_layouts(Transformer(config), 8):
        logger.info("-tp 8 cannot divide this model, so it is left out")
        tensors = [1]
    named, context = tuple(dict.fromkeys(operations)), context or config.max_position_embeddings
    job = Job(config, named, context, options.kernels, options.activations == "auto")
    if not (rows := list(compile_kernels(job, targets, tensors, sizes))):
        raise FlashjaxError(f"this model has no GPU kernel of ours for {' or '.join(named)}")
    print(json.dumps(rows) if output.as_json else compiled_as_text(rows), flush=True)
    faulty = (row for row in rows if row["spill_bytes"] or not row["fits"])
    # A kernel that is neither a default nor asked for is only there to compare with.
    faulty = (row for row in faulty if row["default"] or options.kernels != "auto")
    _refuse([f"{row['op']} on {row['target']}" for row in faulty], "spill or do not fit")


def _refuse(names: Sequence[str], fault: str) -> None:
    """Fail for the named kernels. The results are printed first, so that a script sees both."""
    if names:
        raise FlashjaxError(f"some kernels ({', '.join(dict.fromkeys(names))}) {fault}")
