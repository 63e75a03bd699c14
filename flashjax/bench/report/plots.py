"""Plots of benchmark results. Only this module needs matplotlib, and it imports it late."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from flashjax.bench.metrics import Row
from flashjax.bench.report.tables import value_at
from flashjax.errors import FlashjaxError, require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FORMATS = ".png", ".svg", ".pdf"
_LABELS = {"batch_size": "batch {}", "request_rate": "{:g} req/s", "max_concurrency": "{} at once"}


def check_plot(path: Path) -> None:
    require(path.suffix.lower() in _FORMATS, "--plot", str(path), "a .png, .svg or .pdf file")
    writable = path.parent.is_dir() and os.access(path.parent, os.W_OK) and not path.is_dir()
    require(writable, "--plot", str(path), "a file in a folder that can be written to")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise FlashjaxError(
            "--plot needs matplotlib; install flashjax[plot], or add --extra plot after uv run"
        ) from error


def save_plot(report: Row, path: Path) -> None:
    from matplotlib.figure import Figure

    setup, rows = report["setup"], report["results"]
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    facts = (f"{name}={setup[name]}" for name in ("model", "device", "kernels") if name in setup)
    figure.suptitle(f"flashjax bench {report['benchmark']}: {', '.join(facts)}")
    if report["benchmark"] == "kernels":
        _shares(figure.subplots(), rows)
    else:
        rates = ["output_tokens_per_s"] * 2
        if report["benchmark"] == "latency":
            rates = ["prefill.tokens_per_s", "decode.tokens_per_s"]
        for axes, metric, rate in zip(figure.subplots(1, 2), ("ttft", "tpot"), rates, strict=True):
            _trade_off(axes, rows, metric, rate)
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise FlashjaxError(f"cannot write {path} ({error.strerror}); name another file") from error


def _trade_off(axes: "Axes", rows: Sequence[Row], metric: str, rate: str) -> None:
    rows = [row for row in rows if row[f"{metric}_ms"] and value_at(row, rate)]
    rates = [value_at(row, rate) for row in rows]
    for rank, style in ("p50", "o-"), ("p99", "^:"):
        axes.plot(rates, [row[f"{metric}_ms"][rank] for row in rows], style, label=rank)
    for row, x in zip(rows, rates, strict=True):
        point = x, row[f"{metric}_ms"]["p50"]
        axes.annotate(_label(row, rate), point, (6, -4), textcoords="offset points", va="top")
    axes.set_xlabel(f"{rate.replace('.', '_').split('_')[0].capitalize()} tokens/s")
    axes.set_ylabel(f"{metric.upper()}, ms")
    axes.set_xlim(0, 1.4 * max(rates, default=1))
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.grid(alpha=0.3)
    axes.legend()


def _label(row: Row, rate: str) -> str:
    label = ", ".join(form.format(row[name]) for name, form in _LABELS.items() if row.get(name))
    phase = row[rate.split(".")[0]] if "." in rate else row
    return f"{label}\n{phase['roofline']['share']:.1%} of roofline" if phase["roofline"] else label


def _shares(axes: "Axes", rows: Sequence[Row]) -> None:
    cases = list(dict.fromkeys((row["operation"], row["tokens"]) for row in rows))
    backends = list(dict.fromkeys(row["kernels"] for row in rows))
    for index, backend in enumerate(backends):
        width = 0.8 / len(backends)
        places = [case - 0.4 + (index + 0.5) * width for case in range(len(cases))]
        shares = [100 * row["roofline"]["share"] for row in rows if row["kernels"] == backend]
        axes.bar_label(axes.bar(places, shares, width, label=backend), fmt="%.0f")
    labels = [f"{name}, {tokens}" for name, tokens in cases]
    axes.set_xticks(range(len(cases)), labels, rotation=30, ha="right")
    axes.axhline(100, color="grey", linestyle=":", label="roofline")
    axes.set(xlabel="Operation, tokens", ylabel="Share of the roofline, %")
    axes.legend()
