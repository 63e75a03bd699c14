"""Health, limits, guards and metrics. Every address here is a loopback server of the test's own."""

import contextlib
import http.client
import http.server
import io
import json
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import pytest
from conformance import assert_idle, greedy
from fakes import scheduler_for, step_without_a_model
from PIL import Image

from flashjax.engine.core import EngineStats

pytest.importorskip("openai")
import openai
from servers import ASK, CHAT, COMPLETIONS, MESSAGES, PRODUCT, Client, serving, wait_until

from flashjax.engine.request import Request
from flashjax.planning.limits import SchedulerConfig
from serving.http.listeners import listen
from serving.http.probes import PROBES
from serving.metrics import Metrics, RequestStats

ENDLESS = {"ignore_eos": True, "max_tokens": 4000}


def test_a_dead_engine_fails_every_request(demo, monkeypatch):
    def die(*_):
        raise RuntimeError("the device is gone")

    monkeypatch.setattr(demo.engine.runner, "execute", die)
    with serving(demo) as server:
        with pytest.raises(openai.APIError, match="the device is gone"):
            list(server.openai.chat.completions.create(model="demo", messages=PRODUCT, stream=True))
        assert server.get("/health").status_code == server.ask(MESSAGES).status_code == 503
        assert server.get("/live").status_code == 503


@pytest.mark.slow
def test_a_server_whose_engine_dies_exits_with_a_failure():
    script = """
from flashjax.cli.main import run
from flashjax.engine.runner.model_runner import ModelRunner
ModelRunner.execute = lambda *_: 1 / 0
run()
"""
    command = [sys.executable, "-c", script, "serve", "--port=0", "--no-warmup"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line.split()[-1] for line in process.stderr if "ready at" in line)
            reply = Client(url).ask(CHAT)
            assert (reply.status_code, process.wait(60)) == (503, 1)
            assert "division by zero" in reply.text
        finally:
            process.kill()


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_every_ipv6_address_includes_ipv4():
    with listen("::", 0) as listener:
        socket.create_connection(("127.0.0.1", listener.getsockname()[1])).close()


def test_each_rank_has_its_own_metrics_from_the_start():
    limits = SchedulerConfig(64, 2, 64, 0, block_size=4, num_pages=16, num_snapshots=4, ranks=2)
    scheduler = scheduler_for(limits)
    with contextlib.closing(Metrics("m")) as metrics:
        metrics.start(limits)

        def values(name, **labels):
            get = metrics.registry.get_sample_value
            return [get(name, {"model_name": "m", "engine": rank, **labels}) for rank in "01"]

        for _ in range(3):
            scheduler.add(Request([5], greedy(1), 2))
        metrics.observe_engine(EngineStats([rank.stats() for rank in scheduler.ranks], None))
        assert values("vllm:num_requests_waiting") == [2, 1]
        metrics.observe(RequestStats(1, 0), step_without_a_model(scheduler)[-1], 0, 1)
        for reason, counts in ("stop", [0, 0]), ("abort", [0, 0]), ("length", [0, 1]):
            assert values("vllm:request_success_total", finished_reason=reason) == counts


@pytest.mark.slow
def test_a_hung_step_fails_those_who_wait_and_streams_are_kept_alive(demo, gate):
    with serving(demo, step_timeout=1.5, keep_alive_seconds=0.05) as server:
        with ThreadPoolExecutor() as pool:
            streams = [pool.submit(server.ask, route, stream=True) for route in ASK]
            assert server.ask(CHAT).status_code == server.get("/health").status_code == 503
        for route, stream in zip(ASK, streams, strict=True):
            text = stream.result().text
            assert text.count("event: ping" if route == MESSAGES else ": keep-alive") > 1
            assert "a step has been running" in text
        gate.set()
        server.wait_until_ready()
        server.wait_until_idle()


def test_logits_that_are_not_finite_fail_that_request_alone(demo, monkeypatch):
    sampler = type(demo.engine.runner.sampler)
    sample, together = sampler.sample, []

    def poison(self, head, hidden, inputs, batch, masks):
        for row, segment in enumerate(batch.ending, batch.decode_rows[0]):
            if segment.request.params.cache_salt == "doomed":
                hidden = hidden.at[row].set(jnp.nan)
                together.append(batch.sampled_sequences)
        return sample(self, head, hidden, inputs, batch, masks)

    monkeypatch.setattr(sampler, "sample", poison)
    with serving(demo) as server:
        mate = server.post(COMPLETIONS, ASK[COMPLETIONS] | ENDLESS | {"stream": True}, stream=True)
        doomed = server.ask(CHAT, cache_salt="doomed", logprobs=True)
        assert (doomed.status_code, together) == (500, [2])
        assert "not finite" in doomed.json()["error"]["message"]
        assert server.events(MESSAGES, cache_salt="doomed")[-1]["error"]["type"] == "api_error"
        assert server.metric("vllm:num_requests_running") == 1
        mate.close()
        assert server.ask(CHAT, temperature=0).json()["choices"][0]["message"]["content"] == "323"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(demo, stream):
    with serving(demo) as server:
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
        connection.request(
            "POST", CHAT, json.dumps(ASK[CHAT] | ENDLESS | {"n": 12, "stream": stream})
        )
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 4)
        assert server.metric("vllm:kv_cache_usage_perc") > 0
        connection.close()
        server.wait_until_idle()
        assert server.metric("vllm:request_success_total", finished_reason="abort") == 12
        assert_idle(demo)


def test_a_full_queue_says_when_to_retry(demo, gate):
    with serving(demo, max_queued_requests=2) as server:
        held = [server.post(CHAT, ASK[CHAT] | {"stream": True}, stream=True) for _ in range(2)]
        refused = server.ask(MESSAGES)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert refused.json()["error"]["type"] == "rate_limit_error"
        gate.set()
        assert all(reply.text.endswith("[DONE]\n\n") for reply in held)


def test_the_key_guards_everything_but_the_probes(demo):
    with serving(demo, api_keys=("sesame",)) as server:
        assert server.get("/metrics").status_code == 200
        for path in (
            *server.get("/openapi.json", headers={"x-api-key": "sesame"}).json()["paths"],
            "/x",
        ):
            for headers in {}, {"x-api-key": "sesam\xe9"}, {"Authorization": "Basic sesame"}:
                status = server.post(path, {}, headers=headers).status_code
                assert status == (200 if path == "/ping" else 405 if path in PROBES else 401)
        assert server.get("/openapi.json").status_code == 401
        assert server.openai.models.list().data
        assert server.anthropic.messages.count_tokens(model="demo", messages=PRODUCT).input_tokens


def test_limits_on_the_body(demo):
    with serving(demo, max_body_bytes=300_000) as server:
        for data, status, cause in [
            (b" " * 300_001, 413, "300,000 bytes"),
            (iter([b" " * 100_000] * 4), 413, "300,000 bytes"),
            (b'{"a":' + b"[" * 101 + b"]" * 101 + b"}", 400, "nested"),
            (b"[" * 200_000, 400, "nested"),
            (b'{"temperature": NaN}', 400, "NaN"),
            (b'{"a": "\xe9"}', 400, "UTF-8"),
            (b"[]", 400, "object"),
            (b"", 400, "not JSON"),
        ]:
            reply = server.post(CHAT, data=data)
            assert reply.status_code == status
            assert cause in reply.json()["error"]["message"]


@contextlib.contextmanager
def picture_server():
    Image.new("RGB", (40, 40), "red").save(file := io.BytesIO(), "PNG")
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            target = self.path.partition("?to=")[2] or ("/loop" if self.path == "/loop" else "")
            self.send_response(302 if target else 404 if self.path == "/absent" else 200)
            self.send_header("Location", target)
            self.end_headers()
            self.wfile.write(file.getvalue())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as pictures:
        threading.Thread(target=pictures.serve_forever, daemon=True).start()
        yield pictures.server_port, asked
        pictures.shutdown()


def test_images_come_only_from_allowed_domains(demo, tmp_path, monkeypatch):
    Image.new("RGB", (40, 40), "red").save(local := tmp_path / "red.png")

    def ask(server, *urls):
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        content = [*parts, {"type": "text", "text": "What colour is this?"}]
        reply = server.ask(CHAT, messages=[{"role": "user", "content": content}], temperature=0)
        return reply.json()["choices"][0]["message"]["content"] if reply.ok else reply.text

    with picture_server() as (port, asked):
        allowed, other = f"http://127.0.0.1:{port}", f"http://localhost:{port}"
        with serving(demo) as server:
            assert "--allowed-media-domains" in ask(server, f"{allowed}/refused")
        with serving(demo, media_domains=("127.0.0.1",), max_images=2) as server:
            assert ask(server, f"{allowed}/red") == ask(server, f"{allowed}/?to=/red") == "red"
            for url in other, f"{allowed}/?to={other}", f"http://127.0.0.1@localhost:{port}":
                assert "localhost is not in" in ask(server, f"{url}/refused")
            for url in str(local), local.as_uri(), f"{allowed}/?to={local.as_uri()}":
                assert '"error"' in ask(server, url)
            assert "redirected" in ask(server, f"{allowed}/loop")
            assert "404" in ask(server, f"{allowed}/absent")
            assert "more than 2 images" in ask(server, *[f"{allowed}/red"] * 3)
            monkeypatch.setattr("serving.protocols.media.MAX_FETCHED_BYTES", 10)
            assert "too large" in ask(server, f"{allowed}/red")
    assert "/refused" not in asked


@pytest.mark.slow
def test_metrics_logs_defaults_and_profiles(demo, tmp_path, caplog):
    settings = {"template_defaults": {"thinking": False}, "profile_dir": tmp_path, "log_seconds": 0}
    with serving(demo, **settings) as server:
        assert "reasoning" not in server.ask(CHAT, temperature=0).json()["choices"][0]["message"]
        assert server.post("/stop_profile").status_code == 409
        assert server.post("/start_profile").status_code == 200
        long = [{"role": "user", "content": "The cat saw the door. " * 12 + "What is 17*19?"}]
        usages = [
            server.ask(CHAT, messages=long, reasoning_effort="high", seed=0).json()["usage"]
            for _ in range(2)
        ]
        assert server.post("/stop_profile").status_code == 200
        assert list(tmp_path.rglob("*.xplane.pb"))
        assert usages[0]["completion_tokens_details"]["reasoning_tokens"] > 0
        generated = 2 + sum(usage["completion_tokens"] for usage in usages)
        assert server.metric("vllm:generation_tokens_total", model_name="demo") == generated
        assert server.metric("vllm:prefix_cache_hits_total") == 64
        for name in "time_to_first_token", "e2e_request_latency", "request_queue_time":
            assert server.metric(f"vllm:{name}_seconds_count") == 3
        assert server.metric("vllm:inter_token_latency_seconds_count") > 3
        by_position = server.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total")
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") == by_position > 0
        before = server.metric("flashjax_compiles_total")
        jnp.zeros((3, 5, 7, 11)).cumsum(2)
        assert server.metric("flashjax_compiles_total") > before
        wait_until(lambda: "tokens/s" in caplog.text)
    assert "the door" not in caplog.text


@pytest.mark.slow
def test_the_command_takes_vllms_recipe_and_drains_on_sigterm():
    flags = """
        --port 0 -tp 1 -dp 1 --served-model-name first second --api-key sesame --kv-cache-dtype fp8
        --default-chat-template-kwargs {"thinking":false} --limit-mm-per-prompt {"image":4}
        --no-swa-bounded-replay --speculative-config {"method":"dspark","num_speculative_tokens":5}
        --engram-config {"cpu_offload":false} --tokenizer-mode deepseek_v41 --trust-remote-code
        --tool-call-parser deepseek_v41 --reasoning-parser deepseek_v41 --enable-auto-tool-choice
        --max-cudagraph-capture-size 8 --compilation-config {} --attention-config {}
        --kernel-config {} --moe-backend x --no-warmup
        --max-num-batched-tokens 32 --max-num-seqs 8 --max-model-len 4096 --num-pages 128
        --batch-bucket-ratio 8
    """.split()  # noqa: SIM905
    command = [sys.executable, "-m", "flashjax", "serve", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (found := re.search(r"ready at (\S+)\n", said)):
                said += (line := process.stderr.readline())
                assert line, said
            assert len(re.findall(r"no meaning here.*--tokenizer-mode.*--moe-backend", said)) == 1
            assert re.search("demo is a toy.*deepseek-ai/DeepSeek-V4.1-Flash", said)
            client = Client(found[1], "sesame").openai
            extras = {
                "max_tokens": 300,
                "extra_body": {"ignore_eos": True, "top_k": 1},
                "stream": True,
            }
            chunks = client.chat.completions.create(model="second", messages=PRODUCT, **extras)
            process.send_signal(signal.SIGTERM)
            choices = [chunk.choices[0] for chunk in chunks]
            assert "".join(choice.delta.content or "" for choice in choices).startswith("323")
            assert (choices[-1].finish_reason, process.wait(60)) == ("length", 0)
        finally:
            process.kill()
