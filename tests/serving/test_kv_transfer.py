"""Prefill and decode workers behind the stock router. Every address is a loopback server's own."""

import base64
import contextlib
import dataclasses
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pytest
from conformance import (
    CASES,
    DEMO_ENGINE,
    FEATURES,
    SMALL_ENGINE,
    TINY,
    assert_close,
    assert_idle,
    greedy,
    messages_of,
    poison,
    prompt_of,
    random_tokens,
)
from servers import (
    ASK,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    router,
    serving,
    split_router,
    wait_until,
)

from flashjax import LLM, FlashjaxError
from flashjax.engine.runner.model_runner import ModelRunner
from serving.kv_transfer import connector
from serving.kv_transfer.budget import Budget
from serving.kv_transfer.flags import KVTransferFlags
from serving.kv_transfer.handles import KVTransferError
from serving.settings import KVTransferConfig

pytestmark = pytest.mark.slow
FIELD, REMOTE = "kv_transfer_params", {"kv_transfer_params": {"do_remote_decode": True}}
TOKENS, FAILURES, HELD = (
    f"flashjax_kv_transfer_{name}" for name in ("tokens_total", "failures_total", "held_bytes")
)
KEY = "a key for the API"
DIRECT = {"chat_template_kwargs": {"thinking": False}, "temperature": 0}


class Worker(NamedTuple):
    llm: LLM
    client: Any


@contextlib.contextmanager
def worker(role, model=TINY, key=b"shared", expiry=60, transport="jax", **options):
    if transport == "nixl":
        pytest.importorskip("nixl_cu13")
    llm = model if isinstance(model, LLM) else LLM(model, **SMALL_ENGINE | FEATURES | options)
    kv_transfer = KVTransferConfig(role=role, key=key, expiry_seconds=expiry, transport=transport)
    with serving(llm, kv_transfer=kv_transfer, api_keys=(KEY,)) as client:
        client.http.headers["x-api-key"] = KEY
        yield Worker(llm, client)
        client.wait_until_idle()
    assert_idle(llm)


@pytest.fixture(scope="module")
def prefill():
    with worker("prefill") as running:
        yield running


@pytest.fixture(scope="module")
def decode():
    with worker("decode") as running:
        yield running


@pytest.fixture(scope="module")
def front(prefill, decode):
    with split_router(prefill.client, decode.client, KEY) as client:
        yield client


@pytest.fixture(scope="module")
def single(llm):
    with serving(llm) as client:
        yield client


@pytest.fixture
def starts(monkeypatch):
    """For each runner: how far before its prompt's end each request began."""
    seen, execute = {}, ModelRunner.execute

    def record(runner, plan):
        for new in plan.new_requests:
            seen.setdefault(runner, {}).setdefault(
                new.id, len(new.prompt_token_ids) - new.replay_plan.start
            )
        execute(runner, plan)

    monkeypatch.setattr(ModelRunner, "execute", record)
    return lambda worker: list(seen.pop(worker.llm.engine.runner, {}).values())


def completion(prompt, **fields):
    return {
        "prompt": prompt,
        "max_tokens": 8,
        "seed": 1,
        "logprobs": 5,
        "ignore_eos": True,
    } | fields


def handle_for(prefill, body):
    return prefill.client.post(COMPLETIONS, body | REMOTE | {"max_tokens": 1}).json()[FIELD]


def assert_alike(actual, wanted):
    """Replies in any protocol: equal but for rounding, their names and what was cached."""
    if isinstance(wanted, dict):
        assert actual.keys() == wanted.keys()
        for key in wanted.keys() - {
            "id",
            "item_id",
            "signature",
            "encrypted_content",
            "input_tokens",
        }:
            if not key.startswith(("created", "completed_at", "cache", "prompt_cache")):
                assert_alike(actual[key], wanted[key])
    elif isinstance(wanted, list):
        for pair in zip(actual, wanted, strict=True):
            assert_alike(*pair)
    else:
        assert actual == (pytest.approx(wanted, abs=1e-4) if isinstance(wanted, float) else wanted)


def assert_same_answer(client, single, body, path=COMPLETIONS, params=None):
    reply = client.post(path, body | ({FIELD: params} if params else {}))
    assert reply.status_code == 200, reply.text
    assert_alike(reply.json(), single.post(path, body).json())
    return reply.json()


@pytest.mark.parametrize("length", [1, 2, 3, 8, 9, 10, 17, 100, 203])
def test_only_the_last_token_runs_again(front, single, decode, starts, length):
    poison(decode.llm)
    before = decode.client.metric(TOKENS)
    assert_same_answer(front, single, completion(random_tokens(length, length)))
    assert starts(decode) == [1]
    assert decode.client.metric(TOKENS) - before == length - 1


@pytest.mark.parametrize("case", CASES)
def test_the_conformance_cases(front, decode, starts, case):
    body = {"messages": messages_of(case), "max_tokens": len(CASES[case]["greedy_ids"])} | DIRECT
    (choice,) = front.post(CHAT, body).json()["choices"]
    pieces = (event["choices"][0]["delta"] for event in front.events(CHAT, **body))
    streamed = "".join(piece.get("content") or "" for piece in pieces)
    assert choice["message"]["content"] == streamed == CASES[case]["greedy_text"]
    assert starts(decode) == [1, 1]


@pytest.mark.parametrize("path", ASK)
def test_each_route_whole_and_streamed(front, single, decode, starts, path):
    def text_of(events):
        deltas = [event.get("delta") or event.get("choices", [{}])[0] for event in events]
        deltas = [d if isinstance(d, dict) else {"text": d} for d in deltas]
        deltas = [d.get("delta", d) for d in deltas]
        return "".join(d.get(k) or "" for d in deltas for k in ("text", "thinking", "reasoning"))

    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    fields = {"model": "demo", limit: 12, "seed": 3, "min_tokens": 5}
    assert_same_answer(front, single, ASK[path] | fields, path)
    assert text_of(front.events(path, **fields)) == text_of(single.events(path, **fields)) != ""
    assert starts(decode) == [1, 1]


def test_lists_of_prompts_with_several_choices(front, single, decode, starts):
    prompts = [random_tokens(seed, n) for seed, n in ((1, 31), (2, 1), (3, 64), (1, 31))]
    assert_same_answer(front, single, completion(prompts, n=2))
    assert starts(decode) == [1] * 8
    assert_same_answer(front, single, ASK[CHAT] | {"n": 3, "seed": 1, "max_tokens": 5}, CHAT)
    assert starts(decode) == [1] * 3


def test_usage_says_what_the_prefill_worker_had_cached(front):
    replies = [front.post(COMPLETIONS, completion(random_tokens(77, 30))).json() for _ in range(2)]
    assert [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies] == [0, 24]


def test_a_prompts_logprobs_are_computed_by_the_decode_worker(front, single, decode):
    before = decode.client.metric(FAILURES), decode.client.metric(TOKENS)
    assert_same_answer(front, single, completion(random_tokens(0, 20), echo=True))
    assert (decode.client.metric(FAILURES), decode.client.metric(TOKENS)) == before


@pytest.mark.parametrize("length", [199, 200])
def test_drafts_after_a_transfer_equal_a_cold_runs(front, decode, featured, drafts_seen, length):
    prompt = prompt_of("long")[:length]
    featured(decoder_replay="off", enable_prefix_caching=False).generate([prompt], greedy(16))
    cold = [draft.logits for *_, draft in drafts_seen]
    drafts_seen.clear()
    poison(decode.llm)
    front.post(COMPLETIONS, {"prompt": prompt, "max_tokens": 16, "temperature": 0})
    assert_close(np.array([draft.logits for *_, draft in drafts_seen[1:]]), np.array(cold))


def test_a_preempted_request_goes_on_without_its_kv_transfer(front, single, decode):
    before = decode.llm.engine.stats().total.num_preemptions
    prompts = [random_tokens(seed, 150) for seed in (1, 2)]
    assert_same_answer(front, single, completion(prompts, max_tokens=30))
    assert decode.llm.engine.stats().total.num_preemptions > before


def test_past_reasoning_survives_the_router(demo, monkeypatch):
    """On the demo, as a tool's definition is longer than the tiny engine's context."""
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"b":1,"a":2}'}}
    with (
        worker("prefill", LLM(**DEMO_ENGINE)) as prefill,
        worker("decode", LLM(**DEMO_ENGINE)) as decode,
        split_router(prefill.client, decode.client, KEY) as front,
    ):
        prompts, add = [], decode.llm.engine.add_requests
        monkeypatch.setattr(
            decode.llm.engine,
            "add_requests",
            lambda rs: prompts.append(rs[0].prompt_token_ids) or add(rs),
        )
        for name in "reasoning", "reasoning_content":
            messages = [
                {"role": "user", "content": "Go"},
                {"role": "assistant", "content": None, name: "A river.", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "1", "content": "3"},
            ]
            assert front.post(CHAT, {"messages": messages, "tools": tools, "max_tokens": 1}).ok
        wanted = demo.engine.chat_template.render(messages, tools=tools).token_ids
        assert "A river." in demo.engine.input_processor.tokenizer.decode(wanted)
        assert prompts == [wanted, wanted]
        assert decode.client.metric(TOKENS) == 2 * (len(wanted) - 1)


def test_counting_tokens_holds_no_kv_cache(front, single, prefill):
    wait_until(lambda: not prefill.client.metric(HELD))
    for path, body in (
        ("/tokenize", {"prompt": "The river"}),
        ("/tokenize", ASK[CHAT]),
        ("/detokenize", {"tokens": [5, 6]}),
        ("/v1/messages/count_tokens", ASK[MESSAGES]),
    ):
        assert front.post(path, body).json() == single.post(path, body).json()
        assert not prefill.client.metric(HELD)


def test_bad_requests_are_refused_in_the_workers_words(front, single, prefill, decode):
    reply = front.post(COMPLETIONS, completion(random_tokens(0, 300)))
    assert reply.status_code >= 400
    assert "too long" in reply.text
    body = completion([5, 6, 7])
    for client, fields, cause in (
        (single, REMOTE, "--kv-role"),
        (decode.client, REMOTE, "this is a decode worker"),
        (prefill.client, {FIELD: {"handle": "x"}}, "this is a prefill worker"),
        (prefill.client, REMOTE | {"stream": True}, "set stream to false"),
        (decode.client, {FIELD: "x"}, "must be an object"),
    ):
        reply = client.post(COMPLETIONS, body | fields)
        assert reply.status_code == 400
        assert cause in reply.json()["error"]["message"]


@pytest.fixture
def falls_back(decode, single, starts):
    def check(body, params, reason, decode=decode):
        poison(decode.llm)
        before = decode.client.metric(FAILURES, reason=reason), decode.client.metric(TOKENS)
        assert_same_answer(decode.client, single, body, params=params)
        assert starts(decode) == [len(body["prompt"])]
        assert decode.client.metric(FAILURES, reason=reason) == before[0] + 1
        assert decode.client.metric(TOKENS) == before[1]
        decode.client.wait_until_idle()

    return check


def test_a_forged_or_borrowed_handle_pulls_nothing(prefill, decode, single, falls_back, starts):
    body = completion(random_tokens(4, 30))
    params = handle_for(prefill, body)
    claims, signature = params["handle"].split(".")
    fields = json.loads(base64.urlsafe_b64decode(claims))
    fields[1] = single.url.removeprefix("http://")
    edited = base64.urlsafe_b64encode(json.dumps(fields).encode()).decode()
    for forged in f"{edited}.{signature}", claims, "é.é", 7, [claims]:
        falls_back(body, params | {"handle": forged}, "forged")
    falls_back(completion(random_tokens(5, 30)), params, "mismatched")
    falls_back(body | {"cache_salt": "another"}, params, "mismatched")
    falls_back(body, {"do_remote_prefill": True}, "failed")
    assert_same_answer(decode.client, single, body, params=params)
    assert starts(decode) == [1]


def test_a_handle_that_is_used_twice_times_out(prefill, decode, falls_back, starts, monkeypatch):
    monkeypatch.setattr(connector, "_PULL_SECONDS", 1)
    params = handle_for(prefill, body := completion(random_tokens(6, 30)))
    decode.client.post(COMPLETIONS, body | {FIELD: params})
    starts(decode)
    falls_back(body, params, "failed")


def test_an_unclaimed_kv_cache_expires(falls_back):
    with worker("prefill", expiry=1) as hasty:
        params = handle_for(hasty, body := completion(random_tokens(7, 30)))
        assert hasty.client.metric(HELD) > 50_000
        wait_until(lambda: not hasty.client.metric(HELD))
        time.sleep(0.1)
        falls_back(body, params, "expired")


def test_a_worker_with_other_weights_or_another_key(falls_back, checkpoint):
    shard = sorted(checkpoint.glob("*.safetensors"))[0]
    shard.write_bytes((data := shard.read_bytes())[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    body = completion(random_tokens(8, 30))
    for differs, reason in ({"model": checkpoint}, "mismatched"), ({"key": b"other"}, "forged"):
        with worker("prefill", **differs) as other:
            falls_back(body, handle_for(other, body), reason)


@pytest.fixture(scope="module")
def nixl_pair():
    with worker("both", transport="nixl") as one, worker("both", transport="nixl") as other:
        yield one, other


def test_replies_over_nixl_equal_a_single_servers(nixl_pair, single, starts):
    prefill, decode = nixl_pair
    before = decode.client.metric(TOKENS), decode.client.metric(FAILURES)
    prompts = [random_tokens(length, length) for length in (2, 9, 100)]
    with split_router(prefill.client, decode.client, KEY) as front:
        for prompt in prompts[2], prompts[:2]:
            poison(decode.llm)
            assert_same_answer(front, single, completion(prompt))
        assert decode.client.metric(TOKENS) - before[0] == 1 + 8 + 99
        assert_same_answer(front, single, ASK[CHAT] | {"seed": 1, "max_tokens": 5}, CHAT)
    assert starts(decode) == [1] * 4
    assert decode.client.metric(FAILURES) == before[1]
    wait_until(lambda: not any(each.client.metric(HELD) for each in nixl_pair), 30)


def test_a_worker_with_both_roles_takes_either_or_neither(nixl_pair, single, starts):
    for seed, decode in enumerate(nixl_pair, 20):  # The second pulls from itself.
        body = completion(random_tokens(seed, 30))
        params = handle_for(nixl_pair[1], body)
        starts(decode)
        assert_same_answer(decode.client, single, body, params=params)
        assert starts(decode) == [1]
    assert_same_answer(decode.client, single, completion(random_tokens(22, 30)))
    assert starts(decode) == [30]


def test_bad_handles_fall_back_over_nixl(nixl_pair, single, falls_back, starts):
    prefill, decode = nixl_pair
    params = handle_for(prefill, body := completion(random_tokens(23, 30)))
    falls_back(body, params | {"handle": "A" + params["handle"][1:]}, "forged", decode)
    falls_back(completion(random_tokens(24, 30)), params, "mismatched", decode)
    assert_same_answer(decode.client, single, body, params=params)
    assert starts(decode) == [1]
    falls_back(body, params, "failed", decode)  # It has been claimed.


def test_an_unclaimed_kv_cache_expires_over_nixl(nixl_pair, falls_back, monkeypatch):
    prefill, decode = nixl_pair
    its = prefill.client.uvicorn.async_engine.connector
    monkeypatch.setattr(its, "_settings", dataclasses.replace(its._settings, expiry_seconds=1))
    params = handle_for(prefill, body := completion(random_tokens(25, 30)))
    assert prefill.client.metric(HELD) > 50_000
    wait_until(lambda: not prefill.client.metric(HELD), 30)
    falls_back(body, params, "expired", decode)


def test_workers_with_different_transports_fall_back(nixl_pair, prefill, decode, falls_back):
    body = completion(random_tokens(26, 30))
    falls_back(body, handle_for(prefill, body), "mismatched", nixl_pair[1])
    falls_back(body, handle_for(nixl_pair[1], body), "mismatched", decode)


def test_kv_transfers_in_flight_keep_to_a_budget():
    budget = Budget(100)

    def nested():
        with pytest.raises(KVTransferError, match="no memory"):
            budget.spend(50, list)
        return [np.zeros(61, np.uint8)]

    buffers = budget.spend(60, nested)
    with pytest.raises(ZeroDivisionError):
        budget.spend(30, lambda: 1 / 0)
    assert budget.held == 61
    del buffers
    assert budget.held == 0


def test_speculative_decoding_on_one_side_only(prefill, decode, single, starts):
    plain, body = (
        {"num_speculative_tokens": 0, "enable_prefix_caching": False},
        completion(prompt_of("long")),
    )
    with worker("decode", **plain) as without:
        poison(without.llm)
        assert_same_answer(without.client, single, body, params=handle_for(prefill, body))
        assert starts(without) == [1]
    with worker("prefill", **plain) as without:
        poison(decode.llm)
        assert_same_answer(decode.client, single, body, params=handle_for(without, body))
        assert starts(decode) == [151 + 8]  # The drafter's windows have to be made here.
    # Which is why the command never leaves a prefill worker without one.
    assert KVTransferFlags(kv_role="prefill").options(plain)["num_speculative_tokens"] is None


def test_a_key_is_required_off_loopback_and_made_on_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("FLASHJAX_KV_TRANSFER_KEY", raising=False)
    flags = KVTransferFlags(kv_role="decode", kv_ip="127.0.0.1")
    with pytest.raises(FlashjaxError, match="--kv-transfer-key"):
        flags.kv_transfer("0.0.0.0")
    with ThreadPoolExecutor() as pool:
        (key,) = {each.key for each in pool.map(flags.kv_transfer, ["127.0.0.1"] * 8)}
    (path,) = (tmp_path / "flashjax").iterdir()
    assert (len(key), path.stat().st_mode & 0o777) == (64, 0o600)
    monkeypatch.setenv("FLASHJAX_KV_TRANSFER_KEY", "given")
    assert flags.kv_transfer("0.0.0.0").key == b"given"
    with pytest.raises(FlashjaxError, match="need --kv-role"):
        KVTransferFlags(kv_transfer_key="given").kv_transfer("127.0.0.1")


def test_replicas_keep_a_conversation_where_it_is_cached(single, monkeypatch):
    opened, run = threading.Event(), ModelRunner.execute
    monkeypatch.setattr(ModelRunner, "execute", lambda *given: opened.wait(60) and run(*given))

    def cached(opening, turns):
        more = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
        messages = [{"role": "user", "content": opening * 12}, *more * turns]
        body = {"model": "demo", "messages": messages, "max_tokens": 4, "seed": 0}
        usage = assert_same_answer(front, single, body, CHAT)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def loads():
        return [replica.metric("vllm:prompt_tokens_total") for replica in replicas]

    with contextlib.ExitStack() as stack:
        llms = [LLM(TINY, **SMALL_ENGINE | FEATURES) for _ in range(2)]
        replicas = [stack.enter_context(serving(llm)) for llm in llms]
        urls = [replica.url for replica in replicas]
        front = stack.enter_context(router("--policy=cache_aware", "--worker-urls", *urls))
        openings = "The river runs. ", "Boats go out at noon. "
        with ThreadPoolExecutor() as pool:  # The second comes while one replica is busy.
            firsts = []
            for opening in openings:
                firsts.append(pool.submit(cached, opening, 0))
                wait_until(
                    lambda: sum(m.engine.stats().total.num_running for m in llms) == len(firsts)
                )
            opened.set()
        assert [first.result() for first in firsts] == [0, 0]
        for turns in 1, 2:
            before = loads()
            assert all(cached(opening, turns) >= 32 for opening in openings)
            assert all(new > old for new, old in zip(loads(), before, strict=True))
