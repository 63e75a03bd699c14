"""Two processes on loopback, each a host with one CPU device."""

import contextlib
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import servers
from conformance import (
    CASES,
    FEATURES,
    SMALL_ENGINE,
    TINY,
    assert_close,
    expected,
    log_softmax,
    prompt_of,
    random_tokens,
)
from fuzz import random_request

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def two_hosts(folder, models=(TINY, TINY), more_flags=(), layout="-dp 2"):
    port = servers.free_port()
    options = SMALL_ENGINE | FEATURES | {"max_num_batched_tokens": 4, "master_port": port}
    flags = servers.flags_for(options | {"kv_offloading_size": 1})
    flags += (
        f"--port 0 --no-warmup {layout} --enable-expert-parallel --nnodes 2 --node-rank".split()
    )
    logs = [folder / f"{rank}.log" for rank in range(2)]
    with contextlib.ExitStack() as stack:
        hosts = []
        for rank, log in enumerate(logs):
            command = [
                sys.executable,
                "-m",
                "flashjax",
                "serve",
                models[rank],
                *more_flags,
                *flags,
                str(rank),
            ]
            hosts.append(subprocess.Popen(command, stderr=stack.enter_context(log.open("w"))))
            stack.callback(hosts[-1].wait)
            stack.callback(hosts[-1].kill)

        def address():
            assert all(host.poll() is None for host in hosts), [log.read_text() for log in logs]
            return re.search(r"ready at (\S+)\n", logs[0].read_text())

        if starts := models[0] == models[1]:
            servers.wait_until(address)
        yield starts and servers.Client(address()[1]), hosts, logs


@pytest.mark.parametrize("flag", ["--async-scheduling", "--no-async-scheduling"])
@pytest.mark.exhaustive
def test_a_mix_gives_the_plain_replies(tmp_path, llm, flag):
    """Requests with all sorts of settings arrive together, and do not all fit in the pages."""
    rng, earlier, bodies, replies = random.Random(0), [], [], []
    while len(bodies) < 8:
        ids, images, params = random_request(rng, earlier)
        if images or params.regex:
            continue
        replies += llm.generate([ids], params)
        earlier.append((ids + replies[-1].token_ids, []))
        names = "max_tokens seed temperature top_p top_k min_tokens stop stop_token_ids logit_bias"
        names += " frequency_penalty repetition_penalty"
        body = {
            name: value for name in names.split() if (value := getattr(params, name)) is not None
        }
        bodies.append(body | {"prompt": ids, "logprobs": 0, "return_token_ids": True})
    with two_hosts(tmp_path, more_flags=[flag]) as (server, _, _), ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda body: server.post(servers.COMPLETIONS, body).json(), bodies))
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total")
    for answer, reply in zip(answers, replies, strict=True):
        (choice,) = answer["choices"]
        assert (choice["token_ids"], choice["text"]) == (reply.token_ids, reply.text)
        wanted = [row[token] for row, token in zip(reply.logprobs, reply.token_ids, strict=True)]
        assert_close(choice["logprobs"]["token_logprobs"], wanted)


@pytest.mark.parametrize("flag", ["--async-scheduling", "--no-async-scheduling"])
@pytest.mark.exhaustive_if(flag="--no-async-scheduling")
def test_two_hosts_serve_and_leave_together(tmp_path, flag):
    short = {"prompt": CASES["short"]["prompt"], "temperature": 0, "max_tokens": 24}
    with two_hosts(tmp_path, more_flags=[flag]) as (server, hosts, _):

        def texts(**fields):
            reply = server.post(servers.COMPLETIONS, short | fields).json()
            return [choice["text"] for choice in reply["choices"]]

        assert texts() == [CASES["short"]["greedy_text"]]  # The second rank is idle.
        assert texts(n=3) == [CASES["short"]["greedy_text"]] * 3

        endless = short | {"max_tokens": 250, "ignore_eos": True, "stream": True}
        with server.post(servers.COMPLETIONS, endless, stream=True) as left:
            next(left.iter_lines())
        server.wait_until_idle()
        assert server.metric("vllm:request_success_total", finished_reason="abort") == 1

        structured = texts(n=2, temperature=1, structured_outputs={"regex": "[0-9]{3}-[a-c]{2}"})
        assert all(re.fullmatch("[0-9]{3}-[a-c]{2}", text) for text in structured)

        # These go to both ranks, and each rank then evicts the first that it had.
        prompts = [random_tokens(seed, 200) for seed in range(4)]
        cold = texts(prompt=prompts, max_tokens=4)
        assert texts(prompt=prompts[::-1], max_tokens=4) == cold[::-1]
        assert server.metric("flashjax_kv_offload_restored_bytes_total")
        hosts[0].send_signal(signal.SIGTERM)
        assert [host.wait(60) for host in hosts] == [0, 0]


@pytest.mark.parametrize("layout", ["-tp 2", "-dp 2"])
@pytest.mark.exhaustive_if(layout="-dp 2")
def test_large_steps_across_two_hosts(tmp_path, layout):
    """Every step is split between the hosts, or is an all-to-all between them."""
    cases, flags = ["odd", "short"], ["--context-parallel-from", "1"]
    body = {"temperature": 0, "max_tokens": 4, "logprobs": 0, "return_token_ids": True}
    with two_hosts(tmp_path, more_flags=flags, layout=layout) as (server, _, logs):
        assert ("context_parallel_from=1," if "tp" in layout else "all_to_all_from=1,") in logs[
            0
        ].read_text()
        for _ in range(2):
            reply = server.post(servers.COMPLETIONS, body | {"prompt": [*map(prompt_of, cases)]})
            for choice, case in zip(reply.json()["choices"], cases, strict=True):
                assert choice["token_ids"] == CASES[case]["greedy_ids"][:4]
                logits = expected(f"exact/{case}")["logits"][CASES[case]["prompt_len"] - 1 :][:4]
                assert_close(choice["logprobs"]["token_logprobs"], log_softmax(logits).max(1))
        assert server.metric("vllm:prefix_cache_hits_total")


@pytest.mark.parametrize("lost", [0, 1])
@pytest.mark.exhaustive_if(lost=0)
def test_a_lost_host_ends_the_other(tmp_path, lost):
    with two_hosts(tmp_path) as (_, hosts, logs):
        hosts[lost].kill()
        assert hosts[1 - lost].wait(30) != 0
        assert f"the host with --node-rank {lost} was lost" in logs[1 - lost].read_text()


def test_hosts_with_different_models_are_refused(tmp_path, checkpoint):
    config = checkpoint / "config.json"
    config.write_text(config.read_text().replace('"swiglu_limit": 2.5', '"swiglu_limit": 7'))
    with two_hosts(tmp_path, (checkpoint, TINY)) as (_, hosts, logs):
        assert all(host.wait(120) for host in hosts)
        assert any("the hosts' config.json differ" in log.read_text() for log in logs)


@pytest.mark.exhaustive
def test_a_host_that_cannot_start_ends_the_other(tmp_path, checkpoint):
    next(checkpoint.glob("*.safetensors")).unlink()
    with two_hosts(tmp_path, (checkpoint, TINY)) as (_, hosts, logs):
        assert all(host.wait(120) for host in hosts)
        assert "is missing" in logs[0].read_text()
        assert "--node-rank 0 was lost" in logs[1].read_text()
