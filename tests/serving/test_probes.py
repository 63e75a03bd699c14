"""Probes, and the other routes of an operator's."""

import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest
from servers import ASK, CHAT, serving, wait_until

from flashjax.utils.log import progress

LONG = [{"role": "user", "content": "The cat saw the moon. " * 12 + "What is 17*19?"}]


def statuses(server, *paths):
    return [server.get(path).status_code for path in paths]


def test_a_start_that_is_held_up_is_live_and_says_how_far_it_is(demo):
    turn = threading.Semaphore(0)

    def load():
        turn.acquire()
        with progress("Loading", 4 * 10**9, in_bytes=True) as advance:
            advance(10**9)
            turn.acquire()
        return demo

    with serving(load, wait=False, api_keys=("sesame",), step_timeout=0.5) as server:
        assert server.get("/health").json()["stage"] == "starting"
        assert statuses(server, "/live", "/health", "/ping") == [200, 503, 503]
        turn.release()
        wait_until(lambda: (server.get("/health").json()["progress"] or {}).get("done"))
        report = server.get("/health").json()
        assert report["stage"] == "loading"
        assert report["progress"] == {"done": 10**9, "total": 4 * 10**9, "unit": "bytes"}
        refusal = server.post(CHAT, ASK[CHAT], headers={"x-api-key": "sesame"})
        assert "still loading (loading: 1.0 GB of 4.0 GB)" in refusal.text
        assert statuses(server, "/live", "/health", "/health_generate") == [200, 503, 503]
        assert statuses(server, "/metrics", "/load") == [200, 200]
        assert server.get("/version").json() == {"version": metadata.version("flashjax")}
        turn.release()
        server.wait_until_ready()
        assert statuses(server, "/live", "/ping") == [200, 200]


def test_a_step_that_hangs_fails_both_probes(demo, gate):
    with serving(demo, step_timeout=0.3) as server:
        assert statuses(server, "/live", "/health") == [200, 200]
        assert server.get("/health_generate?timeout_s=0.05").status_code == 503
        wait_until(lambda: not server.get("/live").ok)
        assert statuses(server, "/live", "/health", "/ping") == [503] * 3
        assert "over 0.3 seconds" in server.get("/live").text
        gate.set()
        wait_until(lambda: server.get("/health_generate").ok)
        assert server.metric("vllm:request_success_total") == 0
        assert server.get("/health_generate?timeout_s=soon").status_code == 400


def test_load_and_vllms_limit_count_what_is_in_flight(demo, gate):
    with serving(demo, max_sequences_in_flight=2) as server, ThreadPoolExecutor() as pool:
        assert "3 sequences would be in flight" in server.ask(CHAT, n=3).text
        replies = [pool.submit(server.ask, CHAT, max_tokens=2) for _ in range(2)]
        wait_until(lambda: server.get("/load").json() == {"server_load": 2})
        assert server.ask(CHAT).status_code == 503
        gate.set()
        assert all(reply.result().ok for reply in replies)
        assert server.get("/load").json() == {"server_load": 0}


def test_vllms_limit_on_queued_tokens(demo, gate):
    with serving(demo, max_queued_tokens=20) as server, ThreadPoolExecutor() as pool:
        first = pool.submit(server.ask, CHAT, max_tokens=2)
        wait_until(lambda: server.get("/load").json()["server_load"])
        assert server.ask(CHAT).status_code == 503
        gate.set()
        assert first.result().ok
        assert server.ask(CHAT, max_tokens=2).ok


@pytest.mark.slow
def test_resetting_the_prefix_cache(demo):
    def cached():
        usage = server.ask(CHAT, messages=LONG, max_tokens=1).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def reset(query=""):
        return server.post(f"/reset_prefix_cache{query}").json()["success"]

    with serving(demo, api_keys=("sesame",)) as server:
        assert server.post("/reset_prefix_cache").status_code == 401
        server.http.headers["x-api-key"] = "sesame"
        cached()
        assert (cached(), reset(), cached()) == (64, True, 0)
        endless = {"max_tokens": 4000, "ignore_eos": True, "stream": True}
        with server.post(CHAT, ASK[CHAT] | endless, stream=True):
            wait_until(lambda: server.metric("vllm:num_requests_running"))
            assert server.get("/health_generate").ok
            assert (reset(), reset("?reset_running_requests=true")) == (False, True)
            before = server.metric("vllm:generation_tokens_total")
            wait_until(lambda: server.metric("vllm:generation_tokens_total") > before + 20)
        server.wait_until_idle()
        assert server.metric("vllm:num_preemptions_total")
        assert cached() == 0
