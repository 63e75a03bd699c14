"""Check and time each back end's kernels at full width on one GPU, then the 8-layer model.

    python benchmarks/gpu.py --json results.json

It needs no installing and no weights. The work runs in a second process, which is replaced if a
kernel crashes or hangs. The exit status is 2 if anything is wrong or fails, but not for a missed
target.
"""

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import json
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import humming_experts

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from flashjax.config import RELEASE
from flashjax.errors import FlashjaxError, first_line, require, require_known
from flashjax.options import DEMO, Options

type Row = dict[str, Any]

BANDWIDTH_TARGET, PEAK_TARGET = 0.7, 0.5
_KERNELS_SHARE = 0.65  # Of the time. The rest is kept for the benchmark model.
_KERNEL_SECONDS = 60  # Any longer, and it is taken to hang.
_PHASES = "prefill", "decode"
_PEER = "humming"


@dataclasses.dataclass(frozen=True)
class Jobs:
    """What the second process does. Only that one imports JAX, and so holds the GPU."""

    demo: bool
    prompt: int
    reply: int
    context: int  # Keys that the indexer scans.

    def describe(self) -> Row:
        from flashjax.bench.peak_rates import measure_peak_rates
        from flashjax.bench.roofline import machine_facts
        from flashjax.kernel_check.cases import OPERATIONS
        from flashjax.kernel_check.compare import operation_of
        from pallas_kernels.table import TRITON_OPERATIONS

        execution = _model(self, "auto").execution
        has_triton = importlib.util.find_spec("jax_triton") is not None
        both = TRITON_OPERATIONS if has_triton else ()
        back_ends = {
            name: ["pallas", "triton"] if operation_of(name) in both else ["pallas"]
            for name in OPERATIONS
            if name != "bf16-head"  # That is XLA's matmul whatever the kernels.
        }
        if "indexer" in execution.backend.triton_for:  # Then its ranking is still Pallas's.
            back_ends |= {n: [*own, "auto"] for n, own in back_ends.items() if "indexer" in n}
        facts = machine_facts(execution, measure_peak_rates(execution))
        found = {"kernels": str(execution.backend), "has_triton": has_triton}
        return facts | found | {"operations": back_ends}

    def kernel(self, name: str, tokens: int, kernels: str, peaks: Row) -> Row:
        from flashjax.bench.kernels.run import measure_operation
        from flashjax.bench.peak_rates import PeakRates
        from flashjax.kernel_check.cases import MATMULS
        from flashjax.kernel_check.compare import operation_of

        operands = _operands(self)
        operands.execution = _model(self, kernels).execution
        own, xla = measure_operation(operands, PeakRates(**peaks), name, tokens)
        auto, operation = _model(self, "auto").execution.backend, operation_of(name)
        is_mixed = operation == "indexer" and operation in auto.triton_for
        row = own | {
            "kernels": kernels,
            "default": kernels == ("auto" if is_mixed else auto.kernels_for(operation)),
            "xla_ms": xla["ms"],
            "bandwidth_share": own["bytes_per_s"] / peaks["bytes_per_s"],
            "peak_share": own["flops_per_s"] / peaks["flops_per_s"],
        }
        return row | {"targets": targets_of(row, is_matmul=name in MATMULS)}

    def phase(self, name: str, peaks: Row) -> Row:
        from flashjax.bench.load.driver import run_batch
        from flashjax.bench.load.engines import without_compiling
        from flashjax.bench.load.latency import latency_row
        from flashjax.bench.load.workload import Workload
        from flashjax.bench.peak_rates import PeakRates

        engine, roofline = _benchmark_engine(self, PeakRates(**peaks))
        reply = self.reply if name == "decode" else 1
        batch = Workload(num_prompts=1, input_len=self.prompt, output_len=reply)
        run = functools.partial(run_batch, engine, batch)
        return latency_row([without_compiling(run) for _ in range(3)], roofline)[name]


@functools.cache
def _model(jobs: Jobs, kernels: str) -> Any:
    from flashjax.bench.roofline import abstract_model

    model = abstract_model(DEMO if jobs.demo else None, Options(kernels=cast(Any, kernels)))
    if not model.execution.backend.on_cpu:
        return model
    if not jobs.demo:
        raise FlashjaxError("JAX finds no GPU; install its CUDA or ROCm plugin, or add --demo")
    return _model(jobs, "pallas") if kernels == "auto" else model


@functools.cache
def _operands(jobs: Jobs) -> Any:
    from flashjax.bench.kernels.run import operands_for_timing

    model = _model(jobs, "auto")
    return operands_for_timing(model.config, model.execution, jobs.context)


@functools.cache
def _benchmark_engine(jobs: Jobs, peaks: Any) -> tuple[Any, Any]:
    from random_weights import fill_randomly

    from checkpoints_convert.synthesize import SLICE, fit_to_tokenizer
    from checkpoints_convert.synthetic_tokenizer import generate_tokenizer
    from flashjax.bench.roofline import Roofline
    from flashjax.engine.core import Engine
    from flashjax.engine.loader import Loader
    from flashjax.inputs.engram import NgramHasher
    from flashjax.model.transformer import EngramHost, Transformer
    from flashjax.runtime.device import free_device_memory
    from pallas_kernels.backend import Backend

    operands = _operands(jobs)
    config, execution = SLICE, _model(jobs, "auto").execution
    if execution.backend.on_cpu:  # Interpreted kernels would only take longer to compile.
        execution = dataclasses.replace(execution, backend=Backend("xla", "cpu"))
    if jobs.demo:  # Two of its layers, with windows only, show that the script works.
        config = dataclasses.replace(
            operands.config,
            num_hidden_layers=2,
            compress_ratios=(0, 0),
            kv_source_layer_ids=(),
            index_source_layer_ids=(),
            candidate_source_layer_id=None,
            dspark_block_size=0,
            dspark_target_layer_ids=(),
            vision=None,
        )
    tokenizer = generate_tokenizer(config.vocab_size)
    config = fit_to_tokenizer(config, tokenizer)
    model, length = Transformer(config, execution), 2 * (jobs.prompt + jobs.reply)
    options = Options(
        max_model_len=length,
        max_num_seqs=1,
        max_num_batched_tokens=jobs.prompt,
        num_pages=length,
        num_speculative_tokens=0,
        enable_prefix_caching=False,
    )
    roofline = Roofline(model, options, peaks)
    fill_randomly(model)
    model.engram_host = EngramHost(NgramHasher.of(config, tokenizer), {})
    loader = Loader("random weights", model, tokenizer, free_device_memory())
    return Engine.from_options(loader, options), roofline


def targets_of(row: Row, is_matmul: bool) -> dict[str, bool]:
    targets = {"no slower than XLA": row["ms"] <= row["xla_ms"]}
    if is_matmul and row["tokens"] == 1:
        targets[f"{BANDWIDTH_TARGET:.0%} of bandwidth"] = row["bandwidth_share"] >= BANDWIDTH_TARGET
    elif is_matmul:
        targets[f"{PEAK_TARGET:.0%} of peak"] = row["peak_share"] >= PEAK_TARGET
    return targets


def compare_with_peer(rows: list[Row]) -> None:
    """Give the last row one more target, if the peer has timed the same work."""
    *earlier, last = rows
    for row in earlier:
        is_same = all(row[key] == last[key] for key in ("operation", "tokens"))
        if is_same and row["kernels"] == _PEER and "ms" in row and "targets" in last:
            last["targets"]["no slower than humming-kernels"] = last["ms"] <= row["ms"]


class Worker:
    """A process that runs jobs. A failure ends it, as a fault leaves a GPU unusable to it."""

    def __init__(self) -> None:
        self._process: Any = None

    def run(self, job: Callable[[], Row], deadline: float, patience: float = math.inf) -> Row:
        """A job is skipped at the deadline, and counts as hung after `patience` seconds."""
        if time.monotonic() >= deadline:
            return {"skipped": "no time is left"}
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._pipe.send(job)
            left = max(deadline - time.monotonic(), 0)
            row: Row = {"failure": f"no answer in {patience:g} s"}
            if self._pipe.poll(min(left, patience)):
                row = self._pipe.recv()
            elif left < patience:
                row = {"skipped": "its time ran out"}
        except (EOFError, OSError):
            self._process.join(5)
            row = {"failure": f"the process died with status {self._process.exitcode}"}
        if "failure" in row or "skipped" in row:
            self.close()
        return row

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None


def _serve(pipe: Any) -> None:
    while True:
        job = pipe.recv()
        try:
            pipe.send(job())
        except Exception as error:
            pipe.send({"failure": f"{type(error).__name__}: {first_line(error)[:300]}"})


def line_of(row: Row) -> str:
    kernels = row["kernels"] + "*" * row.get("default", False)
    name = f"{row['operation']:<18} {row['tokens']:>4} {kernels:<7}"
    if row["kernels"] == _PEER and "skipped" not in row:
        result = row.get("failure") or f"{1000 * row['ms']:23.1f} us for its two matmuls alone"
        return f"peer {name}  {result}"
    if "failure" in row:
        return f"FAIL {name}  {row['failure']}"
    if "skipped" in row:
        return f"skip {name}  {row['skipped']}"
    if "tokens_per_s" in row:
        rate, share = row["tokens_per_s"], row["roofline"]["share"]
        return f"ok   {name}  {rate:,.1f} tokens/s through the model, {share:.1%} of its roofline"
    error = math.inf if row["relative_error"] is None else row["relative_error"]
    targets = (f"{'meets' if met else 'MISSES'} '{aim}'" for aim, met in row["targets"].items())
    return (
        f"{'ok  ' if row['correct'] else 'FAIL'} {name}  error {error:7.1e}"
        f" {1000 * row['ms']:9.1f} us, XLA {1000 * row['xla_ms']:9.1f}"
        f" {row['bandwidth_share']:6.1%} of bandwidth {row['peak_share']:6.1%} of peak"
        f"  {', '.join(targets)}"
    )


def measure(worker: Worker, jobs: Jobs, parts: list[str], seconds: float, path: Path | None) -> int:
    start = time.monotonic()
    rows: list[Row] = []
    setup = worker.run(jobs.describe, start + seconds)
    if cause := setup.get("failure") or setup.get("skipped"):
        raise FlashjaxError(f"the peak rates could not be measured: {cause}")
    back_ends, peaks = setup.pop("operations"), setup["ceilings"]
    require_known("operation", parts, known := [*back_ends, *_PHASES])
    names = [name for name in known if name in (parts or known)]
    print(
        f"{setup['device']}, JAX {setup['jax']}, {setup['kernels']}, {setup['dtype']}; measured: "
        f"{peaks['bytes_per_s'] / 1e9:,.0f} GB/s, {peaks['flops_per_s'] / 1e12:,.2f} TFLOP/s",
        flush=True,
    )
    print("A star marks the default." + " jax-triton is not installed." * (not setup["has_triton"]))

    def record(name: str, tokens: int, kernels: str, result: Row) -> None:
        rows.append({"operation": name, "tokens": tokens, "kernels": kernels} | result)
        compare_with_peer(rows)
        print(line_of(rows[-1]), flush=True)
        if path:  # Each time, in case the machine is taken away.
            path.write_text(json.dumps({"setup": setup, "results": rows}, indent=1))

    kernels_end = start + seconds * (_KERNELS_SHARE if names[-1] in _PHASES else 1)
    job: Callable[[], Row]
    for name in names:
        if name in _PHASES:
            job, tokens = functools.partial(jobs.phase, name, peaks), jobs.prompt
            record(
                name, tokens if name == "prefill" else 1, "auto", worker.run(job, start + seconds)
            )
            continue
        if name == "experts" and not jobs.demo and importlib.util.find_spec(_PEER):
            worker.close()  # JAX and PyTorch each need most of the GPU's memory.
            routing = RELEASE.n_routed_experts, RELEASE.num_experts_per_tok
            widths = RELEASE.hidden_size, RELEASE.moe_intermediate_size
            for tokens in 1, jobs.prompt:
                job = functools.partial(humming_experts.measure, *routing, *widths, tokens)
                record(name, tokens, _PEER, worker.run(job, kernels_end, _KERNEL_SECONDS))
            worker.close()
        for tokens, kernels in itertools.product((1, jobs.prompt), back_ends[name]):
            job = functools.partial(jobs.kernel, name, tokens, kernels, peaks)
            record(name, tokens, kernels, worker.run(job, kernels_end, _KERNEL_SECONDS))

    ours = [row for row in rows if row["kernels"] != _PEER]
    failed = sum("failure" in row or row.get("correct") is False for row in ours)
    met = [each for row in rows for each in row.get("targets", {}).values()]
    skipped = [row["operation"] for row in rows if "skipped" in row]
    print(
        f"{failed} failed, {len(skipped)} skipped, {sum(met)} of {len(met)} targets met, "
        f"in {time.monotonic() - start:.0f} s"
    )
    if skipped:
        print(f"For the rest: python benchmarks/gpu.py {' '.join(dict.fromkeys(skipped))}")
    return 2 if failed else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("operations", nargs="*", help="those to run, as printed; by default, all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--seconds", type=float, default=460, help="the time to keep to")
    parser.add_argument("--demo", action="store_true", help="use the demo's widths, as on a CPU")
    flags, worker = parser.parse_args(), Worker()
    jobs = Jobs(True, 2, 4, 64) if flags.demo else Jobs(False, 4096, 65, 32_768)
    try:
        require(
            0 < flags.seconds <= 86_400, "--seconds", flags.seconds, "above 0, and at most a day"
        )
        if path := flags.json:
            writable = os.access(path.parent, os.W_OK) and not path.is_dir()
            require(writable, "--json", str(path), "a file in a folder that can be written to")
        return measure(worker, jobs, flags.operations, flags.seconds, path)
    except FlashjaxError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    finally:
        worker.close()


if __name__ == "__main__":
    sys.exit(main())
