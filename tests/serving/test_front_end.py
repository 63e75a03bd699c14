"""TLS, Unix sockets, root paths, CORS and the server's defaults. Each server is the test's own."""

import json
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import ASK, CHAT, COMPLETIONS, MESSAGES, PRODUCT, Client, serving, wait_until

pytest.importorskip("trustme")
import anthropic
import httpx2
import openai
import trustme

from flashjax import FlashjaxError
from serving.generation_config import GenerationConfig
from serving.http.flags import HttpFlags
from serving.http.listeners import listen_on_file
from serving.settings import HttpConfig, ServerConfig


def assert_clients_work(url, **transport):
    def http():
        return httpx2.Client(transport=httpx2.HTTPTransport(**transport), trust_env=False)

    wait_until(lambda: http().get(f"{url}/health").status_code == 200)
    asked = {"model": "demo", "messages": PRODUCT, "max_tokens": 200}
    asked["extra_body"] = {"temperature": 0}
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", http_client=http())
    chunks = client.chat.completions.create(**asked, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "323"
    client = anthropic.Anthropic(base_url=url, api_key="sesame", http_client=http())
    assert client.messages.create(**asked).content[-1].text == "323"


def test_tls_with_client_certificates(demo, tmp_path):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    own, files = authority.issue_cert("127.0.0.1"), {}
    pems = {"certfile": own.cert_chain_pems[0], "keyfile": own.private_key_pem}
    for name, pem in (pems | {"ca_certs": authority.cert_pem}).items():
        pem.write_to_path(files.setdefault(f"ssl_{name}", tmp_path / name))
    with serving(demo, wait=False, http=HttpFlags(**files).config()) as server:
        assert_clients_work(server.url.replace("http", "https"), verify=trusting)
        with pytest.raises(OSError, match="aborted"):
            server.get("/health")
        # A drain sends the whole of a long reply, and does not wait for an idle client to close.
        idle, slow = (httpx2.Client(verify=trusting, trust_env=False) for _ in range(2))
        url, body = server.url.replace("http", "https"), {"tokens": [300] * 100_000}
        whole = idle.post(f"{url}/detokenize", json=body).content
        with slow.stream("POST", f"{url}/detokenize", json=body) as reply:
            server.uvicorn.should_exit = True
            wait_until(lambda: len(server.uvicorn.server_state.connections) < 2, 20)
            assert reply.read() == whole
        assert len(whole) > 200_000
        server.thread.join(20)
        assert not server.thread.is_alive()
    with serving(demo, wait=False, http=HttpFlags(**files, ssl_cert_reqs=2).config()) as server:
        url = server.url.replace("http", "https")
        with pytest.raises(httpx2.TransportError):
            httpx2.get(f"{url}/live", verify=trusting, trust_env=False)
        authority.issue_cert("client").configure_cert(trusting)
        assert_clients_work(url, verify=trusting)


def test_a_unix_socket(demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    path = tmp_path.relative_to(tmp_path) / "flashjax.sock"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    with serving(demo, wait=False, listening=listen_on_file(path)):
        assert_clients_work("http://localhost", uds=str(path))
        with pytest.raises(FlashjaxError, match="in use"), listen_on_file(path):
            pass
    assert not path.exists()
    path.write_text("Not a socket.")
    with pytest.raises(FlashjaxError, match="another --uds"), listen_on_file(path):
        pass
    assert path.read_text() == "Not a socket."


@pytest.mark.parametrize("root", ["/llm", pytest.param("/v1", marks=pytest.mark.slow)])
def test_a_root_path_whether_or_not_the_proxy_removes_it(demo, root):
    with serving(demo, api_keys=("sesame",), http=HttpConfig(root_path=root)) as server:
        for url in server.url, server.url + root:
            assert_clients_work(url)
            client = Client(url)
            assert client.ask(MESSAGES).json()["type"] == "error"
            assert client.ask(CHAT).status_code == client.post("/tokenize").status_code == 401
            schema = client.get("/openapi.json", headers={"x-api-key": "sesame"}).json()
            assert schema["servers"] == [{"url": root}]
        missing = server.get("/llm/absent", headers={"x-api-key": "sesame"})
        assert missing.text.count("/llm") == (root != "/llm")


def test_cors_is_closed_unless_it_is_asked_for(demo):
    def preflight(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        headers["Access-Control-Request-Headers"] = "authorization, content-type"
        return server.http.options(server.url + CHAT, headers=headers)

    page = "https://example.org"
    with serving(demo) as server:
        for reply in preflight(page), server.get("/v1/models", headers={"Origin": page}):
            assert not any(name.startswith("access-control") for name in reply.headers)
    config = HttpFlags(allowed_origins=(f'["{page}"]',)).config()
    with serving(demo, api_keys=("sesame",), http=config) as server:
        reply = preflight(page)
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, page)
        assert "POST" in reply.headers["access-control-allow-methods"]
        assert reply.headers["access-control-allow-headers"] == "authorization, content-type"
        assert "access-control-allow-credentials" not in reply.headers
        assert "access-control-allow-origin" not in preflight("https://example.com").headers
        refused = server.post(CHAT, ASK[CHAT], headers={"Origin": page})
        assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, page)
        assert "X-Request-Id" in refused.headers["access-control-expose-headers"]


@pytest.fixture
def added(demo, monkeypatch):
    """The requests that reach the engine."""
    seen, add = [], demo.engine.add_requests
    monkeypatch.setattr(demo.engine, "add_requests", lambda new: seen.extend(new) or add(new))
    return seen


def test_the_servers_defaults_apply_where_a_request_is_silent(demo, added):
    overrides = {"temperature": 0.6, "top_k": 5, "max_new_tokens": 3}
    settings = {"max_logprobs": 30, "force_include_usage": True, "return_tokens_as_token_ids": True}
    with serving(demo, generation_overrides=overrides, **settings) as server:
        for path in ASK:
            server.ask(path, top_k=None)
            server.ask(path, temperature=1, max_tokens=2)
        used = [(r.params.temperature, r.params.top_k, r.params.max_tokens) for r in added]
        assert used == [(0.6, 5, 3), (1, 5, 2)] * len(ASK)
        events = server.events(COMPLETIONS, logprobs=30)
        assert all(event["usage"] for event in events)
        (row, *_) = events[0]["choices"][0]["logprobs"]["top_logprobs"]
        assert len(row) == 30
        assert all(name.startswith("token_id:") for name in row)
        assert "limit of 30" in server.ask(CHAT, logprobs=True, top_logprobs=31).text


def test_where_a_generation_config_comes_from(tmp_path):
    content = {"temperature": 0.7, "top_p": 0.9, "max_new_tokens": 10, "do_sample": True}
    (tmp_path / "generation_config.json").write_text(json.dumps(content), "utf-8-sig")

    def read(source, **overrides):
        settings = ServerConfig(names=(), generation_config=source, generation_overrides=overrides)
        config = GenerationConfig.read(settings, tmp_path)
        return config.fields, config.max_tokens(None), config.max_tokens(50)

    assert read("vllm") == ({}, None, 50)
    assert read("auto", top_p=0.5) == ({"temperature": 0.7, "top_p": 0.5}, 10, 50)
    assert read(str(tmp_path)) == ({"temperature": 0.7, "top_p": 0.9}, 10, 10)


def test_a_servers_seed_repeats_a_run_and_not_a_reply(demo, added):
    for _ in range(2):
        with serving(demo, seed=0) as server:
            for fields in {"n": 2}, {}, {"seed": 7}:
                server.ask(CHAT, max_tokens=1, **fields)
    seeds = [request.seed for request in added]
    assert seeds[:4] == seeds[4:]
    assert (len(set(seeds)), seeds[3]) == (4, 7)


def test_priority_and_rank_come_from_the_body_and_the_headers(demo, added):
    def ask(headers, **fields):
        return server.post(CHAT, ASK[CHAT] | {"max_tokens": 1} | fields, headers=headers)

    with serving(demo) as server:
        assert ask({"X-Vllm-Priority": "1"}, priority=3).ok
        assert ask({}, priority="high").ok
    with serving(demo, scheduling_policy="priority") as server:
        assert ask({}, priority=-3).ok
        assert ask({"X-Vllm-Priority": "5", "X-data-parallel-rank": "0"}, priority=3).ok
        assert ask({}, priority="high").json()["error"]["param"] == "priority"
        assert "from 0 to 0" in ask({"X-data-parallel-rank": "1"}).text
    chosen = [(request.priority, request.data_parallel_rank) for request in added]
    assert chosen == [(0, None), (0, None), (-3, None), (5, 0)]


@pytest.mark.slow
def test_an_urgent_request_is_answered_while_every_slot_is_taken(demo):
    endless, ended = {"ignore_eos": True, "max_tokens": 4000, "stream": True}, threading.Event()
    slots = demo.engine.limits.max_num_seqs
    with serving(demo, scheduling_policy="priority") as server, ThreadPoolExecutor() as pool:
        streams = [server.post(CHAT, ASK[CHAT] | endless, stream=True) for _ in range(slots)]
        wait_until(lambda: server.metric("vllm:num_requests_running") == slots)
        pool.submit(server.ask, CHAT, max_tokens=1).add_done_callback(lambda _: ended.set())
        wait_until(lambda: server.metric("vllm:num_requests_waiting"))
        reply = server.ask(CHAT, priority=-1, temperature=0).json()
        assert reply["choices"][0]["message"]["content"] == "323"
        assert not ended.is_set()
        for stream in streams:
            stream.close()
        ended.wait()
        server.wait_until_idle()
