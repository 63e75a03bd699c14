"""Request ids, logs, spans, metrics and the files in `examples/operations`.

Every collector and every Prometheus here is the test's own, on loopback.
"""

import contextlib
import copy
import gc
import http.server
import json
import math
import random
import re
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from conformance import DEMO_ENGINE
from launching import launched, parsed
from prometheus_client.parser import text_string_to_metric_families
from servers import ASK, CHAT, COMPLETIONS, MESSAGES, Client, free_port, serving, wait_until

from flashjax import LLM, FlashjaxError
from flashjax.errors import require
from serving.redaction import without_quotations
from serving.settings import HttpConfig

EXAMPLES = Path(__file__).parents[2] / "examples/operations"
LONG = [{"role": "user", "content": "The dog saw the boat. " * 12 + "What is 17*19?"}]


def line_of(caplog, reply):
    def lines():
        logged = (getattr(record, "fields", {}) for record in caplog.records)
        return [each for each in logged if each.get("request_id") == reply.headers["x-request-id"]]

    wait_until(lines)
    (line,) = lines()
    return line


def test_an_id_is_taken_or_made_and_stays_text(demo, caplog):
    with serving(demo) as server:
        for given, returned in [
            ("abc-123", "abc-123"),
            ('x" status=500 %s', 'x" status=500 %s'),
            (b"caf\xc3\xa9\t\x9b2J", "caf%C3%A9%09%9B2J"),
            ("a" * 5000, "a" * 512),
        ]:
            reply = server.get("/v1/models", headers={"X-Request-Id": given})
            assert reply.headers["x-request-id"] == line_of(caplog, reply)["request_id"] == returned
        assert (
            'request_id="x\\" status=500 %s" method=GET path=/v1/models status=200' in caplog.text
        )
        assert len({server.get(path).headers["x-request-id"] for path in ("/live", "/x") * 2}) == 4
        named = server.ask(CHAT, request_id="from\nthe body", max_tokens=1)
        assert named.headers["x-request-id"] == "from%0Athe body"
    assert "/live" not in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_requests_line_says_where_its_time_went(demo, caplog, stream):
    body = {"messages": LONG, "max_tokens": 20, "ignore_eos": True, "n": 2}
    with serving(demo) as server:
        usage = server.post(CHAT, body).json()["usage"]
        line = line_of(caplog, reply := server.post(CHAT, body | {"stream": stream}))
    wanted = {
        "status": 200,
        "finish_reason": "length",
        "completion_tokens": 40,
        "cached_tokens": 64,
    }
    assert line.items() >= (wanted | {"prompt_tokens": usage["prompt_tokens"]}).items()
    assert 0 <= line["queue_time"] <= line["time_to_first_token"] < line["duration"]
    assert line["tokens_per_second"] >= 38 / line["duration"]
    assert line["reply_id"] in reply.text
    assert "boat" not in caplog.text


def test_an_idle_connection_does_not_keep_its_last_request(demo, monkeypatch):
    seen, add = [], demo.engine.add_requests
    monkeypatch.setattr(
        demo.engine, "add_requests", lambda new: seen.extend(map(weakref.ref, new)) or add(new)
    )
    with serving(demo) as server:
        assert server.ask(CHAT, max_tokens=1).ok
        assert Client(server.url).ask(CHAT, max_tokens=1).ok  # The engine may keep its latest.
        gc.collect()
        assert seen[0]() is None


def test_failures_are_logged_even_when_successes_are_not(demo, caplog, gate):
    config = HttpConfig(logs_successes=False)
    with serving(demo, http=config, api_keys=("sesame",), max_queued_requests=1) as server:
        assert "API key is missing" in line_of(caplog, server.ask(CHAT))["cause"]
        server.http.headers["x-api-key"] = "sesame"
        assert server.get("/v1/models").ok
        too_long = line_of(caplog, server.ask(COMPLETIONS, prompt=[5] * 5000))
        assert "it has 5000 tokens" in too_long["cause"]
        stream = server.post(CHAT, ASK[CHAT] | {"stream": True}, stream=True)
        assert "the queue is full" in line_of(caplog, server.ask(MESSAGES))["cause"]
        stream.close()
        assert line_of(caplog, stream)["cause"] == "the client has left"
        gate.set()
        server.wait_until_idle()
        assert server.post(f"{CHAT}/render").status_code == 404
        server.http.request("PATCH", f"{server.url}/made/up")
        assert server.metric("http_requests_total", handler="none", status="4xx") == 1
        assert server.metric("http_requests_total", status="2xx") == 2
        assert server.metric("http_requests_total", handler=MESSAGES, code="429") == 1
    assert "/v1/models" not in caplog.text


@pytest.mark.parametrize(
    ("message", "logged"),
    [
        ("role is 'a', but it must be user", "role is ..., but it must be user"),
        ("a tool's name is \"it's\"; change it", "a tool's name is ...; change it"),
        ("stop is ['a', 'b c..., but it must be text", "stop is [..., ..., but it must be text"),
        ("prompt is [5, 6], but it must be text", "prompt is ..., but it must be text"),
        ("it failed (at: a) b); simplify it", "it failed ...; simplify it"),
        (
            "image 1 (in input[0]) (h is not in --hosts); no",
            "image 1 (in input[0]) (... --hosts); no",
        ),
    ],
)
def test_a_cause_keeps_all_but_its_quotations(message, logged):
    assert without_quotations(message) == logged


def test_no_value_gets_through_a_cause():
    rng = random.Random(0)
    parts = "'", '"', "\\", "(", ")", "[", " ", "...", ", but it must be ", "\n", "hunter2"
    for _ in range(3000):
        text = "".join(rng.choices(parts, k=rng.randint(1, 30)))
        with pytest.raises(FlashjaxError) as refusal:
            require(False, "input", rng.choice([text, [text, text], {"a": text}]), "a tool's name")
        for message in str(refusal.value), f"no ({text}); fix it", f"no (x) {text!r}; fix it":
            assert "hunter2" not in without_quotations(message), message


def with_each_value_replaced(content, new):
    """Every value in turn, at any depth."""
    for key in content if isinstance(content, dict) else range(len(content)):
        inner = content[key]
        deeper = with_each_value_replaced(inner, new) if isinstance(inner, dict | list) else ()
        for value in new, *deeper:
            changed = copy.copy(content)
            changed[key] = value
            yield changed


@pytest.mark.slow
def test_no_refusal_logs_what_a_request_said(demo, caplog):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "3"},
    ]
    schema = {
        "type": "object",
        "properties": {"a": {"type": "string", "pattern": "a"}},
        "$ref": "#",
    }
    bodies = [
        (CHAT, {"messages": messages, "tools": [call], "tool_choice": call, "model": "demo"}),
        (CHAT, {"messages": [{"role": "user", "content": [image]}], "reasoning_effort": "low"}),
        (COMPLETIONS, {"prompt": [5], "regex": "a", "logit_bias": {"5": 1}, "bad_words": ["a"]}),
        (
            COMPLETIONS,
            {"prompt": "a", "structured_outputs": {"json": schema, "disable_fallback": True}},
        ),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "a"}]}),
    ]
    with serving(demo) as server:
        replies = [
            server.post(path, changed | {"max_tokens": 1})
            for path, body in bodies
            for secret in ("hunter2 (it's [", "http://hunter2.invalid/")
            for changed in with_each_value_replaced(body, secret)
        ]
    assert sum(not reply.ok and "hunter2" in reply.text for reply in replies) > 15
    lines = [record.getMessage() for record in caplog.records if hasattr(record, "fields")]
    assert not [line for line in lines if "hunter2" in line]


@pytest.mark.slow
def test_every_line_of_a_json_log_is_json(tmp_path):
    before = """
import logging, warnings, serving.commands
def load(*_):
    logging.getLogger("jax").warning("two\\nlines")
    warnings.warn("old")
    import flashjax, os, time
    while not os.path.exists(GO):
        time.sleep(0.01)
    raise flashjax.FlashjaxError("no such model")
serving.commands._engine = load
""".replace("GO", repr(str(go := tmp_path / "go")))
    with launched("--log-format json --enforce-eager", log := tmp_path / "log", before) as both:
        process, client = both
        assert (client.get("/live").status_code, client.get("/health").status_code) == (200, 503)
        client.post(CHAT, {}, headers={"X-Request-Id": "first"})
        go.touch()
        assert process.wait(60) == 2
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    (request,) = (line for line in lines if line["message"] == "request")
    assert request.items() >= {"request_id": "first", "status": 503, "level": "WARNING"}.items()
    assert {"flashjax", "jax", "py.warnings"} <= {line["logger"] for line in lines}
    assert "--enforce-eager" in lines[0]["message"]
    assert lines[-1]["message"] == "error: no such model"


@pytest.mark.slow
def test_a_log_that_nobody_reads_holds_nothing_up():
    script = """
from flashjax.utils.log import logger
from serving.log_output import server_log
with server_log("text", "info"):
    for _ in range(30_000):
        logger.info("x" * 100)
"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as process:
        assert process.wait(60) == 0


@contextlib.contextmanager
def collector(protocol):
    import grpc
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

    spans = []

    class Service(service.TraceServiceServicer):
        def Export(self, request, _):
            scopes = (scope for each in request.resource_spans for scope in each.scope_spans)
            spans.extend(span for scope in scopes for span in scope.spans)
            return messages.ExportTraceServiceResponse()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["content-length"]))
            Service().Export(messages.ExportTraceServiceRequest.FromString(data), None)
            self.send_response(200)
            self.end_headers()

    if protocol == "grpc":
        service.add_TraceServiceServicer_to_server(
            Service(), own := grpc.server(ThreadPoolExecutor())
        )
        port = own.add_insecure_port("127.0.0.1:0")
        own.start()
        yield f"grpc://127.0.0.1:{port}", spans
        own.stop(0)
    else:
        with http.server.HTTPServer(("127.0.0.1", 0), Handler) as own:
            threading.Thread(target=own.serve_forever, args=(0.01,), daemon=True).start()
            yield f"http://127.0.0.1:{own.server_port}/v1/traces", spans
            own.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_spans_reach_a_collector_under_the_callers_trace(demo, protocol, monkeypatch):
    pytest.importorskip("opentelemetry.sdk")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    headers = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01", "X-Request-Id": "traced"}
    with (
        collector(protocol) as (endpoint, spans),
        serving(demo, http=HttpConfig(traces_endpoint=endpoint)) as server,
    ):
        usage = server.post(CHAT, ASK[CHAT] | {"max_tokens": 9}, headers=headers).json()["usage"]
        server.ask(CHAT, temperature=-1)
    answered, refused = spans  # The exit has sent them.
    assert (answered.name, refused.name) == ("llm_request", f"POST {CHAT}")
    assert (answered.trace_id.hex(), answered.parent_span_id.hex()) == ("ab" * 16, "cd" * 8)
    values = {each.key: each.value.ListFields()[0][1] for each in answered.attributes}
    assert values["gen_ai.request.id"] == "traced"
    assert values["gen_ai.usage.completion_tokens"] == usage["completion_tokens"]
    assert 0 < values["gen_ai.latency.time_in_model_inference"] <= values["gen_ai.latency.e2e"]


@pytest.mark.slow
def test_the_metrics_have_vllms_meanings_and_buckets():
    with LLM(**DEMO_ENGINE, kv_offloading_size=0.05) as llm, serving(llm) as server:

        def ask(**fields):
            body = {"messages": LONG, "max_tokens": 5, "ignore_eos": True} | fields
            return server.post(CHAT, body).json()["usage"]["prompt_tokens"]

        def total(*names):
            return [server.metric(f"vllm:{name}") for name in names]

        length = ask()
        ask()
        server.post("/reset_prefix_cache")
        ask()
        server.post("/reset_prefix_cache?reset_external=true")
        ask(n=2, max_tokens=7)
        hits = "prefix_cache_hits", "external_prefix_cache_hits", "prompt_tokens_cached"
        assert total(*(f"{name}_total" for name in hits)) == [128, 64, 192]
        assert total("external_prefix_cache_queries_total") == [5 * length - 128]
        assert total("iteration_tokens_total_sum") == [5 * length - 192 + 29]
        assert total("request_params_n_count", "request_params_n_sum") == [4, 5]
        assert total("request_params_max_tokens_sum", "request_max_num_generation_tokens_sum") == [
            29,
            22,
        ]
        assert total("request_inference_time_seconds_count") == [5]
        families = {f.name: f for f in text_string_to_metric_families(server.get("/metrics").text)}
    (info,) = families["vllm:cache_config_info"].samples
    assert info.labels.items() >= {"block_size": "64", "num_gpu_blocks": "128"}.items()
    for name, count, first, last in [
        ("time_to_first_token_seconds", 22, 0.001, 2560),
        ("inter_token_latency_seconds", 19, 0.01, 80),
        ("e2e_request_latency_seconds", 21, 0.3, 7680),
        ("request_prompt_tokens", 11, 1, 2000),
    ]:
        *bounds, _ = (
            float(s.labels["le"]) for s in families[f"vllm:{name}"].samples if "le" in s.labels
        )
        assert (len(bounds), bounds[0], bounds[-1]) == (count, first, last)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus")
def test_every_query_of_the_dashboard_returns_data(demo, tmp_path):
    dashboard = json.loads((EXAMPLES / "grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    metric, label = re.findall(r"[\w:]+", dashboard["templating"]["list"][1]["query"])[1:]

    def result(query):
        query = query.replace("$model", "demo").replace("$__rate_interval", "1m")
        with contextlib.suppress(OSError):  # It may not be listening yet.
            return prometheus.get("/api/v1/query", params={"query": query}).json()["data"]["result"]

    def still_empty():
        with ThreadPoolExecutor() as pool:
            assert all(pool.map(lambda route: server.ask(route, temperature=0).ok, [*ASK] * 3))
        values = {
            query: [float(row["value"][1]) for row in result(query) or ()] for query in queries
        }
        return [query for query, own in values.items() if not own or any(map(math.isnan, own))]

    with serving(demo, api_keys=("sesame",)) as server:
        server.http.headers["x-api-key"] = "sesame"
        config = (EXAMPLES / "prometheus.yml").read_text().replace("5s", "200ms")
        config = config.replace("127.0.0.1:8000", server.url.removeprefix("http://"))
        (tmp_path / "prometheus.yml").write_text(config)
        prometheus = Client(f"http://{(address := f'127.0.0.1:{free_port()}')}")
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        with subprocess.Popen(
            [*command, f"--web.listen-address={address}"], cwd=tmp_path
        ) as process:
            try:
                wait_until(lambda: result(metric), 60)
                with contextlib.suppress(AssertionError):
                    wait_until(lambda: not still_empty(), 60)
                assert not still_empty()
                assert result(metric)[0]["metric"][label] == "demo"
            finally:
                process.kill()


@pytest.mark.slow
def test_the_manifest_fits_kubernetes_schema_and_this_server(demo, tmp_path):
    kubernetes = pytest.importorskip("kubernetes_validate")
    parts = {p["kind"]: p for p in yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())}
    for part in parts.values():
        kubernetes.validate(part, "1.33", strict=True)
    pod = parts["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    (path := tmp_path / "serve.yaml").write_text(parts["ConfigMap"]["data"]["serve.yaml"])
    launch, pause = parsed(f"--config {path}"), container["lifecycle"]["preStop"]["exec"]["command"]
    assert launch.options.layout.size == container["resources"]["limits"]["nvidia.com/gpu"]
    assert int(pause[1]) + launch.drain_seconds < pod["terminationGracePeriodSeconds"]
    with serving(demo, api_keys=("sesame",)) as server:
        for kind in "startup", "liveness", "readiness":
            assert server.get(container[f"{kind}Probe"]["httpGet"]["path"]).ok
    container["livenessProbe"]["periodSecond"] = 1
    with pytest.raises(kubernetes.ValidationError):
        kubernetes.validate(parts["Deployment"], "1.33", strict=True)
