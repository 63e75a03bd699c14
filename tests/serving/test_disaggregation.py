"""Workers as the command starts them, each in its own process, behind the stock router."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import servers
from conformance import CASES, FEATURES, FEW_SIZES, SMALL_ENGINE, TINY, messages_of

pytestmark = pytest.mark.exhaustive


@contextlib.contextmanager
def worker(folder, role, transport, **options):
    flags = servers.flags_for(SMALL_ENGINE | FEATURES | FEW_SIZES | options)
    command = [sys.executable, "-m", "flashjax", "serve", TINY, "--port=0", "--no-warmup", *flags]
    command += ["--api-key=secret"]
    if transport == "nixl":
        pytest.importorskip("nixl_cu13")
        name = {"prefill": "kv_producer", "decode": "kv_both"}[role]
        config = {"kv_connector": "NixlConnector", "kv_role": name}
        command += ["--kv-transfer-config", json.dumps(config)]
    else:
        command += [f"--kv-role={role}"]
    environment, log = os.environ | {"XDG_CACHE_HOME": str(folder)}, folder / f"{role}.log"
    with log.open("w") as file, subprocess.Popen(command, stderr=file, env=environment) as process:

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"ready at (\S+)\n", log.read_text())

        def client():
            servers.wait_until(address)
            assert f"use the {transport} transport" in log.read_text()
            made = servers.Client(address()[1])
            made.http.headers["x-api-key"] = "secret"
            return made

        try:
            yield process, client
        finally:
            process.kill()


def ask(client, case, **fields):
    body = {"messages": messages_of(case), "max_tokens": len(CASES[case]["greedy_ids"])}
    body |= {"temperature": 0, "chat_template_kwargs": {"thinking": False}}
    return client.post(servers.CHAT, body | fields)


def assert_right(reply, case):
    assert reply.json()["choices"][0]["message"]["content"] == CASES[case]["greedy_text"]


@pytest.mark.parametrize("transport", ["jax", "nixl"])
def test_tp_2_feeds_tp_1_until_it_is_killed_in_mid_transfer(tmp_path, transport):
    prefill_options = {"tensor_parallel_size": 2, "num_speculative_tokens": 0}
    with (
        worker(tmp_path, "prefill", transport, **prefill_options) as (process, prefill),
        worker(tmp_path, "decode", transport) as (decoding, decode),
        servers.split_router(prefill := prefill(), decode := decode(), "secret") as front,
    ):
        cases = "odd", "images"
        for case in cases:
            assert_right(ask(front, case), case)
        received = sum(CASES[case]["prompt_len"] - 1 for case in cases)
        assert decode.metric("flashjax_kv_transfer_tokens_total") == received

        offer = ask(prefill, "long", max_tokens=1, kv_transfer_params={"do_remote_decode": True})
        process.send_signal(signal.SIGSTOP)  # So that the pull begins and cannot end.
        with ThreadPoolExecutor() as pool:
            params = offer.json()["kv_transfer_params"]
            reply = pool.submit(ask, decode, "long", kv_transfer_params=params)
            with pytest.raises(TimeoutError):
                reply.result(1)
            assert_right(ask(decode, "odd"), "odd")  # Other requests do not wait for it.
            assert not reply.done()
            process.kill()
        assert_right(reply.result(), "long")
        assert decode.metric("flashjax_kv_transfer_failures_total", reason="failed") == 1
        assert decode.metric("flashjax_kv_transfer_tokens_total") == received
        assert ask(front, "odd").status_code >= 500
        decode.wait_until_idle()
        decoding.terminate()
        assert decoding.wait(60) == 0
