"""Real servers on loopback, in a thread of the test's own process."""

import contextlib
import json
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

# `pytest -m gpu` runs without these.
pytest.importorskip("anthropic")
pytest.importorskip("openai")
import anthropic
import openai
import requests
from fakes import say
from prometheus_client.parser import text_string_to_metric_families

from serving.http.listeners import listen, url_of
from serving.http.server import Server
from serving.settings import ServerConfig

PRODUCT = [{"role": "user", "content": "What is 17*19? Return only the integer."}]
CHAT, COMPLETIONS, RESPONSES, MESSAGES = (
    f"/v1/{route}" for route in ("chat/completions", "completions", "responses", "messages")
)
# What each route needs, to be asked for 17*19.
ASK = {
    CHAT: {"messages": PRODUCT},
    COMPLETIONS: {
        "prompt": "<｜begin▁of▁sentence｜><｜User｜>What is 17*19?<｜Assistant｜></think>"
    },
    RESPONSES: {"input": PRODUCT},
    MESSAGES: {"messages": PRODUCT, "max_tokens": 200},
}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


class Client:
    def __init__(self, url, key="none"):
        self.url, self.http = url, requests.Session()
        self.http.trust_env = False
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)

    def get(self, path, **options):
        return self.http.get(self.url + path, timeout=120, **options)

    def post(self, path, body=None, **options):
        return self.http.post(self.url + path, json=body, timeout=120, **options)

    def ask(self, path, **fields):
        return self.post(path, ASK[path] | fields)

    def events(self, path, **fields):
        lines = self.ask(path, stream=True, **fields).text.split("\n")
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def wait_until_ready(self):
        wait_until(lambda: self.get("/health").status_code == 200)

    def wait_until_idle(self):
        gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        wait_until(lambda: not any(self.metric(f"vllm:{name}") for name in gauges))


@contextlib.contextmanager
def serving(llm, wait=True, listening=None, **settings):
    """`llm` may be a function that loads one."""
    server = Server(
        ServerConfig(**{"names": ("demo",)} | settings),
        lambda: (llm() if callable(llm) else llm).engine,
    )
    with listening or listen("127.0.0.1", 0) as listener:
        client = Client(url_of(listener, has_tls=False), *settings.get("api_keys", ()))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        client.uvicorn, client.thread = server, thread
        thread.start()
        try:
            if wait:
                client.wait_until_ready()
            yield client
        finally:
            server.should_exit = server.force_exit = True
            thread.join(30)
            assert not thread.is_alive()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def router(*flags, key=None):
    """The stock vllm-router. It listens only once its workers are healthy."""
    if sys.platform != "linux":
        pytest.skip("vllm-router has wheels only for Linux")
    port, local = free_port(), "127.0.0.1"
    command = [Path(sys.executable).with_name("vllm-router"), *flags, "--log-level=error"]
    command += [f"--host={local}", f"--port={port}", "--worker-startup-check-interval=1"]
    command += [f"--prometheus-host={local}", f"--prometheus-port={free_port()}"]
    environment = {"OPENAI_API_KEY": key} if key else {}  # And no proxy.
    with subprocess.Popen(command, env=environment) as process:

        def listens():
            assert process.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex((local, port)) == 0

        try:
            wait_until(listens)
            yield Client(f"http://{local}:{port}")
        finally:
            process.kill()


def split_router(prefill, decode, key=None):
    flags = "--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url
    return router(*flags, key=key)


def flags_for(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def script(llm, monkeypatch, text, ends=True):
    """Makes the model say this a byte at a time, with no grammar to stop it."""
    tokenizer = llm.engine.input_processor.tokenizer
    parts = [tokenizer.pre_tokenizer.pre_tokenize_str(letter)[0][0] for letter in text]
    tokens = [tokenizer.token_to_id(byte) for part in parts for byte in part]
    tokens += llm.engine.input_processor.config.eos_token_id if ends else ()
    say(llm.engine, monkeypatch, tokens)
    return len(tokens)


def markup(name="get_weather", value="ls 2>&1", string="true", parameter="city"):
    return (
        f'\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="{name}">\n'
        f'<｜DSML｜ parameter name="{parameter}" string="{string}">{value}</｜DSML｜ parameter>\n'
        "</｜DSML｜ invoke>\n</｜DSML｜ calls>"
    )
