"""One request does not hurt the others. `benchmarks/server/isolation.py` measures it."""

import asyncio
import base64
import io
import json
import random
import socket
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest
from PIL import Image

pytest.importorskip("openai")
from servers import CHAT, COMPLETIONS, MESSAGES, PRODUCT, markup, script, serving, wait_until

from flashjax.inputs import images
from flashjax.inputs.stop_strings import StopChecker
from serving.http import app
from serving.http.input_threads import InputThreads
from serving.protocols import reply_stream
from serving.protocols.json_writer import Lazy, LazyText, Verbatim, json_pieces
from serving.protocols.schemas import ChatBody, CompletionBody


def connect(server, path, body):
    """A client that sends a request and reads nothing."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: here\r\nContent-Length: {len(data)}\r\n\r\n"
    client.sendall(head.encode() + data)
    return client


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (CompletionBody, {"prompt": [5] * 1000 + [None]}),
        (CompletionBody, {"prompt": [[None] * 1000] * 1000}),
        *(
            (ChatBody, {"messages": PRODUCT, name: [None] * 1000})
            for name in (
                *("messages", "tools", "stop", "stop_token_ids", "bad_words", "guided_choice"),
            )
        ),
    ],
)
def test_a_long_bad_list_costs_one_error_for_each_branch(kind, fields):
    with pytest.raises(pydantic.ValidationError) as caught:
        kind.model_validate(fields)
    assert caught.value.error_count() <= 4


def test_each_limit_is_named(demo):
    with serving(demo) as server:
        for route, fields, cause in [
            (
                COMPLETIONS,
                {"prompt": [5] * 10**6 + [None]},
                "prompt.1000000: Input should be a valid int",
            ),
            (CHAT, {"stop": list(map(str, range(65)))}, "65 stop strings, over the limit of 64"),
            (MESSAGES, {"stop_sequences": ["a" * 1001]}, "at most 1000 characters"),
            (CHAT, {"prompt_logprobs": -1}, "limit of 20"),
            (
                COMPLETIONS,
                {"prompt": [5] * 4000, "n": 128, "prompt_logprobs": 20},
                "limit of 8,000,000",
            ),
            (CHAT, {"metadata": [[]] * 500_000}, "limit of 500,000"),
        ]:
            reply = server.ask(route, **fields)
            assert (reply.status_code, cause in reply.text) == (400, True), reply.text


def test_a_run_of_newlines_is_scanned_once(demo, monkeypatch):
    scanned, pattern = [], reply_stream._START_OF_OPENING

    class Counting:
        def search(self, text, start):
            scanned.append(len(text))
            return pattern.search(text, start)

    monkeypatch.setattr(reply_stream, "_START_OF_OPENING", Counting())
    said = "A" + "\n" * 200 + "word<\n\n<｜"
    script(demo, monkeypatch, said + "\n" * 50 + markup("f"))
    with serving(demo) as server:
        events = server.events(CHAT, tools=[{"name": "f"}], thinking=False)
    assert "".join(e["choices"][0]["delta"].get("content", "") for e in events) == said
    assert sum(scanned) < 3 * len(said + "\n" * 50 + markup("f"))


def test_long_stop_strings_cost_a_few_lookups_for_each_character(monkeypatch):
    checker, lookups = StopChecker([f"{'a' * 998}{n:02}" for n in range(64)], False), []
    starts = checker._starts_a_stop
    monkeypatch.setattr(checker, "_starts_a_stop", lambda text: lookups.append(1) or starts(text))
    text = "a" * 3000 + "b" + "a" * 998 + "07"
    assert "".join(checker.feed(letter, True) for letter in text) == text[:3001]
    assert len(lookups) <= 2 * len(text)


def test_the_work_of_clients_that_leave_stops_and_small_requests_go_first(demo, monkeypatch):
    Image.new("1", (4000, 4000)).save(file := io.BytesIO(), "PNG")
    part = {"type": "image", "data": base64.b64encode(file.getvalue()).decode()}
    opened, checked, decoded, turn = [], images._check_size, [], threading.Event()
    monkeypatch.setattr(images, "_check_size", lambda *a: opened.append(1) or checked(*a))
    monkeypatch.setattr(
        images, "_upright_rgb", lambda p: decoded.append(1) or (turn.wait(60) and p)
    )
    with serving(demo, max_queued_requests=12) as server:
        clients = [
            connect(server, CHAT, {"messages": [{"role": "user", "content": [part] * 15}]})
            for _ in range(12)
        ]
        wait_until(lambda: len(opened) == 12)
        assert server.post("/tokenize", {"prompt": "a"}).json()["count"] == 1
        for client in clients:
            client.close()
        assert server.get("/health").status_code == 200  # By now it has seen them go.
        turn.set()
        wait_until(lambda: server.ask(CHAT, max_tokens=1).status_code == 200)
        wait_until(
            lambda: (
                not any(
                    "_span" in str(traceback.extract_stack(f))
                    for f in sys._current_frames().values()
                )
            )
        )
    assert len(decoded) <= 8


def test_of_large_requests_that_come_at_once_only_the_first_is_queued(demo, monkeypatch):
    opened, together, made = threading.Event(), threading.Barrier(4), []
    run, inputs = demo.engine.runner.execute, demo.engine.input_processor
    process = inputs.process_all
    monkeypatch.setattr(demo.engine.runner, "execute", lambda *a: opened.wait(60) and run(*a))
    monkeypatch.setattr(inputs, "process_all", lambda *a: made.append(1) or process(*a))
    monkeypatch.setattr(app, "parse_json", lambda raw: (together.wait(60), json.loads(raw))[1])
    with serving(demo, max_queued_requests=8) as server, ThreadPoolExecutor(4) as pool:
        body = {"prompt": ["a"] * 2, "n": 8, "max_tokens": 1}
        replies = [pool.submit(server.post, COMPLETIONS, body) for _ in range(4)]
        wait_until(lambda: sum(reply.done() for reply in replies) == 3)
        opened.set()
        assert sorted(reply.result().status_code for reply in replies) == [200, 429, 429, 429]
    assert len(made) == 1


def test_requests_are_read_on_no_more_threads_than_there_are_clients():
    used, clients = set(), 12

    async def client(threads):
        for _ in range(200):
            used.add(await threads.run(threading.current_thread, 0, asyncio.Event().wait))

    async def all_clients():
        threads = InputThreads()
        await asyncio.gather(*(client(threads) for _ in range(clients)))

    asyncio.run(all_clients())
    assert len(used) <= clients


def test_a_request_with_many_sequences_leaves_room_for_others(demo, monkeypatch):
    """The engine has 8 slots. Each step waits for its permit."""
    permits, sizes, run = threading.Semaphore(0), [], demo.engine.step

    def step():
        sizes.append(len(demo.engine.scheduler.requests))
        assert permits.acquire(timeout=60)
        return run()

    script(demo, monkeypatch, "a" * 40)
    monkeypatch.setattr(demo.engine, "step", step)
    with serving(demo) as server, ThreadPoolExecutor(2) as pool:
        engine = server.uvicorn.async_engine
        many = pool.submit(server.ask, COMPLETIONS, n=24, max_tokens=4)
        wait_until(lambda: engine.num_waiting == 24 and sizes)
        stream = pool.submit(server.events, COMPLETIONS, max_tokens=20)
        wait_until(lambda: engine.num_waiting == 25)
        permits.release(1000)
        assert [choice["text"] for choice in many.result().json()["choices"]] == ["aaaa"] * 24
        assert "".join(event["choices"][0]["text"] for event in stream.result()) == "a" * 20
        assert max(sizes) == 9  # The stream waited for one window, and not for three.
        assert max(sizes[8:22]) == 3  # Beside it, the others had a quarter of the slots.
        monkeypatch.setattr(demo.engine, "step", run)
        connect(server, COMPLETIONS, {"prompt": "a", "n": 128, "max_tokens": 30}).close()
        assert len(server.ask(COMPLETIONS, max_tokens=1).json()["choices"]) == 1
        wait_until(lambda: engine.num_waiting == 0)
        server.wait_until_idle()


def test_a_shutdown_ends_the_stream_of_a_client_that_has_stopped_reading(demo, monkeypatch, caplog):
    script(demo, monkeypatch, "ab")
    body = {"prompt": [5], "n": 64, "echo": True, "stream": True}
    monkeypatch.setattr("serving.protocols.completions.decode_pieces", lambda *_: ["a" * 2**20])
    with (
        serving(demo, stalled_reader_seconds=0.2) as server,
        connect(server, COMPLETIONS, body) as client,
    ):
        assert client.recv(12) == b"HTTP/1.1 200"
        server.uvicorn.should_exit = True
        server.thread.join(60)
        assert not server.thread.is_alive()
    assert "has read nothing for 0.2 s" in caplog.text


def test_json_in_pieces_is_the_plain_json():
    rng = random.Random(0)

    def pair(depth):
        """The same value, plain and with parts that are written later."""
        kind = rng.randrange(5 if depth else 3)
        if kind < 3:
            text = "".join(rng.choices('a"\\\n\u2028🙂', k=rng.randrange(4)))
            return text, (text, LazyText(text), Verbatim(json.dumps(text)))[kind]
        members = [pair(depth - 1) for _ in range(rng.randrange(5))]
        plain, lazy = ([member[side] for member in members] for side in (0, 1))
        return (
            (plain, Lazy(lazy, 2)) if kind == 3 else (dict(enumerate(plain)), dict(enumerate(lazy)))
        )

    for _ in range(300):
        plain, lazy = pair(3)
        assert "".join(json_pieces(lazy)) == json.dumps(plain, separators=(",", ":"))


def test_a_long_response_is_sent_in_chunks_and_a_short_one_has_its_length(demo):
    with serving(demo, stop_in_reasoning=False) as server:
        long = server.post("/tokenize", {"prompt": " a" * 40_000, "return_token_strs": True})
        short = server.ask(CHAT, stop="*", temperature=0)
    assert (len(long.json()["token_strs"]), long.headers["transfer-encoding"]) == (
        40_000,
        "chunked",
    )
    assert int(short.headers["content-length"]) == len(short.content)
    assert (
        short.json()["choices"][0]["message"]["content"] == "323"
    )  # The server's default applies.
