import asyncio
import contextlib
import dataclasses
import http.server
import json
import math
import re
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from conformance import SMALL_ENGINE, TINY
from servers import serving

from flashjax import FlashjaxError
from flashjax.bench import roofline
from flashjax.bench.load import client as bench_client
from flashjax.bench.load import driver
from flashjax.bench.load.engines import Engines, without_compiling
from flashjax.bench.load.latency import latency_row, warmup_workload
from flashjax.bench.load.tune import search_space
from flashjax.bench.load.workload import Workload
from flashjax.bench.metrics import RequestResult, parse_targets, summarize
from flashjax.bench.peak_rates import PeakRates
from flashjax.bench.search import Score, coordinate_search
from flashjax.cache.replay import Replay
from flashjax.config import RELEASE
from flashjax.engine import loader
from flashjax.engine.loader import Loader
from flashjax.engine.output_processor import RequestState
from flashjax.engine.step import RequestOutput
from flashjax.options import Options
from flashjax.planning.flops import ModelWork, active, distinct_experts
from flashjax.planning.limits import SchedulerConfig
from flashjax.utils.table import text_table

pytest.importorskip("cyclopts")  # `pytest -m gpu` runs without it.
from flashjax.cli.main import main

ENGINE = ["--model", str(TINY)] + [f"--{k.replace('_', '-')}={v}" for k, v in SMALL_ENGINE.items()]
SHORT = ["--input-len", "16", "--output-len", "3"]
LIMITS = SchedulerConfig(8192, 32, 512, 0, 64, 128, num_drafts=5)


def load(num_prompts, input_len=4, output_len=5, **more):
    return Workload(num_prompts=num_prompts, input_len=input_len, output_len=output_len, **more)


def report_of(capsys, *arguments, status=0):
    assert main([*arguments, "--json"]) == status
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def model():
    return roofline.abstract_model(str(TINY), Options())


@pytest.fixture
def known_peak_rates(monkeypatch):
    monkeypatch.setattr(roofline, "measure_peak_rates", lambda _: PeakRates(1e9, 1e12))


# Statistics and workloads.


def test_a_summary_counts_tokens_and_not_deliveries_and_keeps_failures():
    results = [
        RequestResult(0, 2, [1, 1.5, 2], prompt_tokens=10, output_tokens=11),
        RequestResult(1, 4, [4], prompt_tokens=10, cached_tokens=8, output_tokens=1),
        RequestResult(2, 8, [2.1], error="HTTP 500"),
    ]
    row = summarize(results, parse_targets(["ttft:1000", "tpot:100"]))
    assert (row["completed"], row["failed"], row["errors"]) == (2, 1, {"HTTP 500": 1})
    assert (row["output_tokens_per_s"], row["total_tokens_per_s"]) == (12 / 8, 32 / 8)
    assert (row["good_requests"], row["goodput_per_s"], row["peak_concurrency"]) == (1, 1 / 8, 2)
    assert row["ttft_ms"] == pytest.approx({"mean": 2000, "p50": 2000, "p90": 2800, "p99": 2980})
    assert [row[f"{name}_ms"]["mean"] for name in ("tpot", "itl", "e2el")] == [100, 500, 2500]
    assert summarize(results, {"tpot": 99})["good_requests"] == 1  # The reply of one token.
    assert summarize(results, {})["goodput_per_s"] is None


def test_arrivals_have_exponential_gaps_at_the_rate():
    gaps = np.diff(load(5000, request_rate=20).arrivals())
    assert gaps.mean() == pytest.approx(1 / 20, rel=1e-3)
    assert (gaps > 1 / 20).mean() == pytest.approx(1 / math.e, abs=0.02)
    assert load(3).arrivals() == [0, 0, 0]
    assert load(1, request_rate=2).arrivals() == [0]


# The roofline.


def test_expected_experts_match_a_simulation():
    topk_ids = np.random.default_rng(0).random((400, 8, 32)).argsort(-1)[..., :6]
    simulated = np.mean([len(np.unique(batch)) for batch in topk_ids])
    assert distinct_experts(32, 6, 8) == pytest.approx(simulated, rel=0.02)


def test_work_shares_reads_in_a_batch_and_skips_the_decoder_in_a_long_prompt(model):
    exact, whole, used = ModelWork(model, "exact"), ModelWork(model, "off"), active(model)
    assert exact.decode(3, 3) == pytest.approx((3 * used.output_bytes, 6 * used.output_parameters))
    assert used.output_bytes < exact.decode(3, 1).bytes < 2 * used.output_bytes

    def next_token(work):
        return work.prefill([(201, 0)]).flops - work.prefill([(200, 0)]).flops

    assert next_token(exact) == 2 * used.prompt_parameters < next_token(whole)
    assert exact.prefill([(200, 199)]) == exact.decode(1, 1)


def test_the_roofline_of_a_load_follows_its_concurrency_and_its_drafts(model, known_peak_rates):
    line, alone = roofline.Roofline(model, Options()), 1e9 / active(model).output_bytes

    def best(starts, deliveries):
        runs = [RequestResult(at, at + 1, [at] * deliveries, 1, 0, 1001) for at in starts]
        return line.compare_load(runs, 1)["tokens_per_s"]

    assert best([0, 1], 1001) == pytest.approx(alone, rel=0.01)
    assert 1.2 * alone < best([0, 0], 1001) < 2 * alone
    assert best([0], 501) == pytest.approx(best([0, 0], 1001))


# Driving an engine.


class FakeEngine:
    """A step takes a second. It prefills one prompt, and gives the others two tokens each."""

    def __init__(self, inputs):
        self.now, self.states, self.input_processor = 0, {}, inputs

    def add_requests(self, requests):
        states = [RequestState(request, self.input_processor.vocabulary) for request in requests]
        self.states |= dict(zip(states, requests, strict=True))
        return states

    def abort(self, ids):
        self.states = {}

    def stats(self):
        return SimpleNamespace(total=SimpleNamespace(num_preemptions=0))

    def sleep(self, seconds):
        self.now += seconds

    def step(self):
        self.now += 1
        for state in [state for state in self.states if not state.finish_reason]:
            tokens = [7, 7] if state.token_ids else [7]
            ends = (
                len(state.token_ids + tokens) >= self.states[state].max_length - state.prompt_length
            )
            state.merge(
                RequestOutput(state.id, 0, 0, tokens, finish_reason="length" if ends else None)
            )
            if len(tokens) == 1:
                break


@pytest.fixture
def fake(llm, monkeypatch):
    engine = FakeEngine(llm.engine.input_processor)
    clock = SimpleNamespace(perf_counter=lambda: engine.now, sleep=engine.sleep)
    monkeypatch.setattr(driver, "time", clock)
    return engine


def test_decoding_is_timed_only_while_the_whole_batch_decodes(fake, model, known_peak_rates):
    run = driver.run_batch(fake, load(3))
    assert [t.deliveries for t in run.results] == [[1, 2, 3], [2, 3, 4], [3, 4, 5]]
    row = latency_row([run], roofline.Roofline(model, Options()))
    assert (row["prefill"]["tokens_per_s"], row["decode"]["tokens_per_s"]) == (12 / 3, 6)
    assert (row["decode"]["tokens_per_sequence_step"], row["tpot_ms"]["p50"]) == (2, 500)
    with pytest.raises(FlashjaxError, match="raise --max-model-len"):
        driver.run_batch(fake, load(3, input_len=251))


def test_the_wait_for_a_step_counts_but_not_the_wait_for_a_place(fake, monkeypatch):
    monkeypatch.setattr(Workload, "arrivals", lambda _: [0, 0.25, 0.5, 20])
    results = driver.run_load(fake, load(4, max_concurrency=2))
    times = [(t.sent, t.deliveries[0], t.ended) for t in results]
    assert times == [(0, 1, 3), (0.25, 2, 4), (3, 4, 6), (20, 21, 23)]


@pytest.mark.slow
def test_a_prefix_is_shared_within_a_run_and_never_between_runs(featured):
    llm, workload = featured(), load(3, input_len=16, prefix_len=16, max_concurrency=1)
    for _ in range(2):
        results = driver.run_load(llm.engine, workload)
        counts = [(t.prompt_tokens, t.cached_tokens, t.output_tokens) for t in results]
        # The second finds the pages, but has to make the windows again.
        assert counts == [(32, 0, 5), (32, 0, 5), (32, 16, 5)]


def test_a_run_that_compiles_is_repeated():
    function, runs = jax.jit(lambda x: x + 1), []

    def run():
        runs.append(function(np.zeros(min(len(runs), 1))))
        return len(runs)

    assert without_compiling(run) == 3


@pytest.mark.parametrize(
    ("mode", "length", "wanted"),
    [("exact", 100, 100), ("off", 8000, 832), ("exact", 8192, 3072), ("bounded", 8192, 512)],
)
def test_a_warm_up_cuts_whole_steps_from_a_long_prompt(mode, length, wanted):
    assert warmup_workload(load(2, length, 100), LIMITS, Replay(RELEASE, mode)) == load(
        2, wanted, 3
    )


# The search.


def test_the_search_goes_from_no_goodput_to_the_peak_and_tries_nothing_twice():
    tried = []

    def trial(settings):
        tried.append((settings["a"], settings["b"]))
        distance = abs(settings["a"] - 7) + abs(settings["b"] - 2)
        return Score(max(4 - distance, 0), 1 + distance)

    assert coordinate_search({"a": range(10), "b": range(10)}, {"a": 0, "b": 9}, trial) == {
        "a": 7,
        "b": 2,
    }
    assert len(set(tried)) == len(tried) < 25
    assert coordinate_search({"a": range(3)}, {"a": 1}, lambda s: Score(100 + s["a"], 1)) == {
        "a": 1
    }


def test_the_search_keeps_to_what_the_load_can_use_and_to_what_is_set():
    axes, start = search_space(load(100, 20, max_concurrency=6), LIMITS, Options())
    assert list(axes.values()) == [[1, 2, 4, 8], [16, 32, 64, 128], [0, 5, 2]]
    assert list(start.values()) == [8, 128, 5]
    axes, start = search_space(load(100), LIMITS, Options(max_num_seqs=3))
    assert (axes["max_num_seqs"], start["max_num_seqs"]) == ([3], 3)


def test_no_drafts_are_tried_even_if_fewer_drafts_gain():
    axes, start = search_space(load(1), LIMITS, Options())
    goodputs = {5: 10, 2: 12, 0: 20}
    for order in [0, 5, 2], [2, 5, 0]:
        axes["num_speculative_tokens"][:] = order
        best = coordinate_search(
            axes, start, lambda s: Score(goodputs[s["num_speculative_tokens"]], 1)
        )
        assert best["num_speculative_tokens"] == 0


# Servers.

TEXT = {"choices": [{"text": "ab"}]}
END = {"choices": [{"text": "", "finish_reason": "length"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 7}}


@contextlib.contextmanager
def scripted_server(*replies):
    """Each reply is a status, or a stream's events. Yields the flags, and the bodies received."""
    replies, bodies = list(replies), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            reply = replies.pop(0)
            self.send_response(reply if isinstance(reply, int) else 200)
            self.end_headers()
            for event in [] if isinstance(reply, int) else reply:
                self.wfile.write(f": ping\r\n\r\ndata: {json.dumps(event)}\r\n\r\n".encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        flags = f"--served-model-name=m --num-warmups=0 --num-prompts={len(replies)}"
        try:
            yield ["bench", "serve", f"--base-url={url}", *flags.split()], bodies
        finally:
            server.shutdown()


def test_every_kind_of_failure_is_counted_and_shown(capsys):
    replies = [TEXT, TEXT, END, USAGE], 503, [TEXT], [TEXT, END], [{"error": "overheated"}], [3]
    with scripted_server(*replies, *replies) as (command, bodies):
        command = [*command[:-1], "--num-prompts=6", "--max-concurrency=1", "--prefix-len=8"]
        command += ["--request-rate=500"]
        (row,) = report_of(capsys, *command, status=2)["results"]
        assert main(command) == 2
    assert (row["completed"], row["failed"], len(row["errors"])) == (1, 5, 5)
    assert (row["prompt_tokens"], row["output_tokens"], row["roofline"]) == (9, 7, None)
    out, err = capsys.readouterr()
    for cause in "HTTP 503", "ended before", "include_usage", "overheated", "OpenAI's form":
        assert re.search(f"^1 failed: .*{cause}", out, re.MULTILINE)
    assert "5 of 6 requests failed" in err
    # One prefix for each run, although the seed is the same.
    assert len({tuple(body["prompt"][:8]) for body in bodies}) == 2
    assert len({tuple(body["prompt"][8:]) for body in bodies}) == 12


def test_a_reply_lasts_until_it_finishes_and_not_until_its_last_text(monkeypatch):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(bench_client, "time", clock)
    usage = {"usage": {"prompt_tokens": 9, "completion_tokens": 20}}

    async def lines():
        for event in *[TEXT] * 4, *[{"choices": [{"text": ""}]}] * 15, END, usage:
            clock.now += 0.05
            yield f"data: {json.dumps(event)}".encode()

    reply = SimpleNamespace(status=200, content=lines())
    session = SimpleNamespace(post=lambda *_, **__: contextlib.nullcontext(reply))
    result = asyncio.run(bench_client.Client("", "")._send(session, b""))
    row = summarize([result], {"tpot": 20})
    means = [row[f"{name}_ms"]["mean"] for name in ("ttft", "tpot", "e2el")]
    assert (means, row["good_requests"]) == (pytest.approx([50, 50, 1000]), 0)


def test_bench_serve_imports_no_jax():
    with scripted_server([TEXT, END, USAGE]) as (command, _):
        python = [sys.executable, "-X", "importtime", "-m", "flashjax"]
        done = subprocess.run([*python, *command], capture_output=True, text=True, check=True)
    assert "TTFT" in done.stdout
    assert not re.search(r"\| +(jax|matplotlib)$", done.stderr, re.MULTILINE)


def test_a_server_that_is_down_is_named(capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert main(["bench", "serve", "--base-url", url]) == 2
    assert f"cannot list the models at {url}" in capsys.readouterr().err


@pytest.fixture(scope="module")  # Under capsys, uvicorn's set-up of logging closes pytest's stream.
def url(llm):
    with serving(llm, api_keys=("key",)) as client:
        yield client.url


@pytest.mark.slow
def test_against_the_real_server(url, capsys, known_peak_rates, tmp_path):
    command = ["bench", "serve", "--base-url", url, *SHORT, "--num-prompts", "2"]
    assert main(command) == 2
    assert "HTTP 401" in capsys.readouterr().err
    command += ["--api-key", "key"]
    more = ["--max-concurrency", "1", "2", "--plot", str(plot := tmp_path / "plot.svg")]
    report = report_of(capsys, *command, *more, "--model", str(TINY))
    (chat,) = report_of(capsys, *command, "--endpoint", "/v1/chat/completions")["results"]
    names = "peak_concurrency", "prompt_tokens", "output_tokens"
    assert [[row[name] for name in names] for row in report["results"]] == [[1, 32, 6], [2, 32, 6]]
    assert "2 at once" in plot.read_text()
    assert "of roofline" in plot.read_text()
    assert (chat["output_tokens"], chat["roofline"]) == (6, None)


# The commands.


def test_a_table_is_plain_text_whatever_the_terminal(monkeypatch):
    for name, value in ("COLUMNS", "20"), ("FORCE_COLOR", "1"), ("TERM", "dumb"):
        monkeypatch.setenv(name, value)
    long = "[bold]a :smile: " * 20 + "[/x]"
    lines = text_table([["name", "n"], [long, "100"]]).split("\n")
    assert lines == [f"{'name':<{len(long)}}    n", f"{long}  100"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("bench latency --batch-size 1 0", "--batch-size is '0'"),
        ("bench latency --batch-size 1.5", "integer"),
        ("bench latency --batch-size 5", "raise --max-num-seqs from 4 to at least 5"),
        ("bench latency --input-len 250", "exceed max_model_len"),
        ("bench latency --plot plot.txt", "a .png, .svg or .pdf"),
        ("bench latency --plot nowhere/plot.png", "a file in a folder"),
        ("bench throughput --request-rate nan", "--request-rate is nan"),
        ("bench throughput --goodput itl:5", "ttft:MS"),
        ("bench throughput --goodput ttft:soon", "ttft:MS"),
        ("bench kernels expert", "did you mean experts"),
        ("bench kernels --preset release", "give one"),
        ("bench kernels --target h100", "add --offline"),
        ("bench kernels --offline", "takes only operations"),
        ("bench kernels --tune --plot plot.png", "draws only timings"),
        ("bench kernels -tp 3", "cannot divide"),
        ("tune", "there is no target"),
        ("tune --goodput ttft:5 --request-rate 1 2", "one load"),
    ],
)
def test_bad_input_is_refused_before_any_weight_is_read(capsys, monkeypatch, command, cause):
    monkeypatch.delattr(Loader, "read")
    assert main([*command.split(), *ENGINE]) == 2
    assert cause in capsys.readouterr().err


def test_a_plot_without_matplotlib_is_refused_first(capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["bench", "latency", "--model=./absent", f"--plot={tmp_path}/plot.png"]) == 2
    assert "--plot needs matplotlib" in capsys.readouterr().err


@pytest.mark.slow
def test_latency_and_throughput(capsys, tmp_path):
    plot = tmp_path / "plot.svg"
    flags = [*SHORT, *ENGINE, f"--plot={plot}"]
    report = report_of(capsys, "bench", "latency", "--batch-size", "1", "2", *flags)
    assert report["setup"]["kernels"].split()[0] == SMALL_ENGINE["kernels"]
    assert min(report["setup"]["ceilings"].values()) > 0
    rows = [(row["batch_size"], len(row["decode"]["runs"])) for row in report["results"]]
    assert rows == [(1, 3), (2, 3)]
    assert "batch 2" in plot.read_text()

    assert main(["bench", "throughput", "--num-prompts=2", "--goodput=e2el:1e9", *flags]) == 0
    assert re.search(r"Good req/s.*Share\n +2 +0 +0 .*%\n", capsys.readouterr().out)


@pytest.mark.slow
def test_tune_reads_the_weights_once_and_prints_flags(capsys, monkeypatch, known_peak_rates):
    reads, read = [], loader.read_weights
    monkeypatch.setattr(loader, "read_weights", lambda *given: reads.append(given) or read(*given))
    free = [flag for flag in ENGINE if "max-num-batched-tokens" not in flag]
    report = report_of(capsys, "tune", *SHORT, "--num-prompts=2", "--goodput=e2el:1e9", *free)
    assert [row["settings"]["max_num_batched_tokens"] for row in report["results"]] == [32, 16]
    assert re.fullmatch(r"--max-num-seqs 4 --max-num-batched-tokens (16|32) .* 0", report["flags"])
    assert len(reads) == 1

    assert main(["tune", *SHORT, "--num-prompts=2", "--goodput=ttft:1e-9", *ENGINE]) == 2
    assert "no request met the target" in capsys.readouterr().err


@pytest.mark.slow
def test_an_engine_with_no_drafts_does_not_run_the_drafter(known_peak_rates, tmp_path):
    offloading = {"enable_prefix_caching": True, "kv_offloading_dir": tmp_path}
    options = Options(**SMALL_ENGINE | offloading | {"num_speculative_tokens": 5})
    engines = Engines(str(TINY), options)
    for drafts in 0, 5:
        with engines.running(dataclasses.replace(options, num_speculative_tokens=drafts)) as engine:
            assert engine.runner.layout.drafts == bool(drafts)
            assert engine.offload.folder
