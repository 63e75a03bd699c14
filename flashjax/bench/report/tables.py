"""Benchmark results as text tables."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from flashjax.bench.metrics import Row
from flashjax.utils.table import text_table
from flashjax.utils.terminal import printable

type Columns = Mapping[str, str]
"""Each heading, and the dotted path of its value in a row."""

_LOAD = {"Rate": "request_rate", "Concurrency": "max_concurrency"}
_SETTINGS = {
    "Seqs": "settings.max_num_seqs",
    "Step tokens": "settings.max_num_batched_tokens",
    "Drafts": "settings.num_speculative_tokens",
}
_RATES = {
    "Done": "completed",
    "Failed": "failed",
    "Cached": "cached_tokens",
    "Req/s": "requests_per_s",
    "Good req/s": "goodput_per_s",
    "Total tok/s": "total_tokens_per_s",
    "Output tok/s": "output_tokens_per_s",
    "Roofline": "roofline.tokens_per_s",
    "Share": "roofline.share",
}
_PHASES = {
    "Prefill tok/s": "prefill.tokens_per_s",
    "Roofline": "prefill.roofline.tokens_per_s",
    "Share": "prefill.roofline.share",
    "Decode tok/s": "decode.tokens_per_s",
    " Roofline": "decode.roofline.tokens_per_s",
    " Share": "decode.roofline.share",
    "Tokens a step": "decode.tokens_per_sequence_step",
}
_KERNELS = {
    "Operation": "operation",
    "Shape": "shape",
    "Tokens": "tokens",
    "Kernels": "kernels",
    "Error": "relative_error",
    "Correct": "correct",
    "ms": "ms",
    "GB/s": "bytes_per_s",
    "GFLOP/s": "flops_per_s",
    "Bound": "roofline.bound",
    "Share": "roofline.share",
    "Speed-up": "speedup_over_xla",
    "In cache": "fits_in_cache",
}
_TILES = {
    "Kernel": "kernel",
    "Tokens": "tokens",
    "Shape": "shape",
    "Tile": "tile",
    "ms before": "ms_before",
    "ms": "ms",
    "Tried": "tried",
    "Skipped": "skipped",
}
_COMPILED = {
    "Kernel": "op",
    "Back end": "kernels",
    "Default": "default",
    "Target": "target",
    "TP": "tensor_parallel_size",
    "Tokens": "tokens",
    "Programs": "programs",
    "Registers": "registers",
    "Spilled": "spill_bytes",
    "Shared": "shared_bytes",
    "Fits": "fits",
    "Instructions a weight": "instructions_per_weight",
    "Roofline Share": "roofline_share",
    "Load width": "weight_load_bytes",
    "Matrix instructions": "matrix_instructions",
    "Shape": "shape",
}
# For each benchmark: the columns that tell rows apart, and those that hold their results.
_LAYOUTS: dict[str, tuple[Columns, Columns]] = {
    "latency": ({"Batch": "batch_size"}, _PHASES),
    "throughput": (_LOAD, _RATES),
    "serve": (_LOAD, _RATES),
    "tune": (_SETTINGS, _RATES),
    "kernels": ({}, _KERNELS),
    "tiles": ({}, _TILES),
}


def as_text(report: Row) -> str:
    rows, (keys, results) = report["results"], _LAYOUTS[report["benchmark"]]
    parts = [_heading(report["setup"]), _table(rows, {**keys, **results})]
    if keys:
        spreads = [
            row | {"metric": name.upper(), "spread": row[f"{name}_ms"]}
            for row in rows
            for name in ("ttft", "tpot", "itl", "e2el")
        ]
        columns = {name.capitalize(): f"spread.{name}" for name in ("mean", "p50", "p90", "p99")}
        parts.append(_table(spreads, {**keys, "ms": "metric", **columns}))
    failures = [
        f"{count} failed: {error}" for row in rows for error, count in row.get("errors", {}).items()
    ]
    return printable("\n\n".join(filter(None, [*parts, "\n".join(failures)])), keep="\n")


def compiled_as_text(rows: Sequence[Row]) -> str:
    """Format the `--offline` results. Matrix instructions are only counted, as names are long."""
    counts = (
        {"matrix_instructions": sum((row["matrix_instructions"] or {}).values())} for row in rows
    )
    return _table([row | count for row, count in zip(rows, counts, strict=True)], _COMPILED)


def value_at(row: Row, path: str) -> Any:
    value: Any = row
    for key in path.split("."):
        value = None if value is None else value[key]
    return value


def _heading(setup: Row) -> str:
    known = (f"{k}={value}" for k, value in setup.items() if k != "ceilings" and value is not None)
    facts = textwrap.fill(", ".join(known), 100, break_long_words=False, break_on_hyphens=False)
    if not (peaks := setup.get("ceilings")):
        return facts
    read, matrix = (_number(peaks[name] / 1e9) for name in ("bytes_per_s", "flops_per_s"))
    return f"{facts}\nPeak rates, measured in this run: {read} GB/s read, {matrix} GFLOP/s"


def _table(rows: Sequence[Row], columns: Columns) -> str:
    """Format the rows, leaving out any column that has no values."""
    values = {name: [value_at(row, path) for row in rows] for name, path in columns.items()}
    values = {name: own for name, own in values.items() if any(v is not None for v in own)}
    cells = [[name.strip(), *(_cell(v, name) for v in own)] for name, own in values.items()]
    left = [index for index, own in enumerate(values.values()) if isinstance(own[0], str)]
    return text_table(zip(*cells, strict=True), left)


def _cell(value: Any, heading: str) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, dict):
        return " ".join(f"{name}={each}" for name, each in value.items())
    if heading == "Error":
        return f"{value:.1e}"
    if isinstance(value, float) and heading.endswith("Share"):
        return f"{value:.1%}"
    if isinstance(value, float):
        return _number(value / 1e9 if heading in ("GB/s", "GFLOP/s") else value)
    return str(value)


def _number(value: float) -> str:
    """Format a number with at least three significant digits, and no exponent."""
    return f"{value:,.{max(2 - math.floor(math.log10(value)), 0) if value > 0 else 0}f}"
