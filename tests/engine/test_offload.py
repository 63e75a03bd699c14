"""The KV cache in host memory and in a folder."""

import errno
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from conformance import (
    DATA,
    FEATURES,
    SMALL_ENGINE,
    TINY,
    as_array,
    assert_close,
    assert_idle,
    assert_same_reply,
    expected,
    greedy,
    log_softmax,
    poison,
    prompt_of,
    random_tokens,
)

import flashjax
from flashjax import LLM, FlashjaxError
from flashjax.cache.offload import manager as offloading
from flashjax.cache.offload.stores import DiskStore, LRUCache
from flashjax.cache.serialization import HostKV, Unreadable, Window, decode, encode
from flashjax.checkpoint import fingerprint
from flashjax.checkpoint.fingerprint import checkpoint_fingerprint
from flashjax.engine.runner.kv_copy import KVCopier

PARAMS = greedy(10, logprobs=-1, ignore_eos=True)
PROMPT = random_tokens(7, 203)


def start(model=TINY, **options):
    return LLM(model, **SMALL_ENGINE | FEATURES | options)


def files_in(folder, pattern="*"):
    return sorted(path for path in folder.rglob(pattern) if path.is_file())


def ask(server, prompt=PROMPT, params=PARAMS):
    (completion,) = server.generate([prompt], params)
    server.engine.offload.flush()
    assert_idle(server)
    return completion


@pytest.fixture(scope="module")
def cold(llm):
    return llm.generate([PROMPT], PARAMS)[0]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    with start(kv_offloading_dir=(folder := tmp_path_factory.mktemp("written"))) as server:
        server.generate([PROMPT], PARAMS)
    return folder


@pytest.fixture
def folder(written, tmp_path):
    """As an engine left it that had answered PROMPT."""
    return shutil.copytree(written, tmp_path / "cache")


def test_any_state_survives_its_form_and_any_damage_is_seen():
    for seed in range(200):
        rng, subject = np.random.default_rng(seed), bytes([seed]) * 32
        pages = list(rng.integers(0, 256, rng.integers(0, 5, 2), np.uint8))
        window = Window(2**40, seed, rng.integers(0, 256, 9, np.uint8)) if seed % 3 else None
        data = encode(HostKV(pages, window), subject)
        np.testing.assert_equal(tuple(decode(data, subject)), (pages, window))
        flipped = data.copy()
        flipped[at := rng.integers(len(data))] ^= 1 << rng.integers(8)
        for damaged in flipped, data[:at], np.append(data, data[:1]):
            with pytest.raises(Unreadable):
                decode(damaged, subject)
        with pytest.raises(Unreadable, match="another model"):
            decode(data, b"\xff" * 32)


def test_a_tier_holds_the_most_recent_that_fit():
    for seed in range(100):
        rng, tier, order = random.Random(seed), LRUCache(20), {}
        for _ in range(60):
            name, size = rng.choice("abcdefgh"), rng.randint(1, 22)
            if rng.random() < 0.4:
                assert tier.touch(name) == (name in order)
                order |= {name: order.pop(name)} if name in order else {}
            elif tier.add(name, size, name) != [name]:
                order.pop(name, None)
                order[name] = size
                while sum(order.values()) > 20:
                    del order[next(iter(order))]
            assert {name for name in "abcdefgh" if tier.get(name)} == order.keys()
            assert tier.size == sum(order.values())


@pytest.mark.parametrize("tier", ["host", "folder"])
@pytest.mark.slow_if(tier="folder")
def test_an_evicted_conversation_resumes(llm, cold, tmp_path, tier):
    server = start(
        **{"kv_offloading_size": 1} if tier == "host" else {"kv_offloading_dir": tmp_path}
    )
    first = ask(server)
    for seed in 1, 2:
        ask(server, random_tokens(seed, 240))
    (request,) = server.engine.input_processor.process(PROMPT, PARAMS)
    assert not server.engine.scheduler.ranks[0].kv_cache.num_cached_tokens(request)
    again = ask(server)
    assert (first.cached_tokens, again.cached_tokens) == (0, 200)
    assert_same_reply(again, cold)

    poison(server)
    longer = [*PROMPT, *first.token_ids, 5, 6, 7]
    second = ask(server, longer)
    assert second.cached_tokens == 208
    assert_same_reply(second, llm.generate([longer], PARAMS)[0])


def test_after_a_restart_the_logits_and_the_drafts_are_a_cold_runs(
    featured, cold, folder, drafts_seen
):
    featured().generate([PROMPT], PARAMS)
    drafts, server = [draft.logits for *_, draft in drafts_seen], start(kv_offloading_dir=folder)
    drafts_seen.clear()
    poison(server)
    completion = ask(server)
    assert completion.cached_tokens == 200
    assert_same_reply(completion, cold)
    assert_close(np.array([draft.logits for *_, draft in drafts_seen]), np.array(drafts))


@pytest.mark.slow
def test_a_preempted_request_resumes_from_the_host(llm, monkeypatch):
    server, starts = start(kv_offloading_size=1), []
    prompts, params = (
        [random_tokens(n, 130) for n in (1, 2)],
        greedy(99, logprobs=-1, ignore_eos=True),
    )
    execute = server.engine.runner.execute

    def record(plan):
        starts.extend(
            (len(new.prompt_token_ids) + len(new.output_token_ids), new.replay_plan.start)
            for new in plan.new_requests
        )
        execute(plan)

    with monkeypatch.context() as patch:
        patch.setattr(server.engine.runner, "execute", record)
        completions = server.generate(prompts, params)
    *_, (known, resumed) = starts
    assert server.engine.stats().total.num_preemptions
    assert 130 < resumed == (known - 1) // 8 * 8
    for pair in zip(completions, llm.generate(prompts, params), strict=True):
        assert_same_reply(*pair)


@pytest.mark.parametrize("kind", ["*.page", "*.window*"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "swapped", "removed"])
@pytest.mark.slow
def test_a_damaged_file_is_a_miss_and_is_written_again(cold, folder, caplog, kind, damage):
    server, paths = start(kv_offloading_dir=folder), files_in(folder, kind)
    contents = [path.read_bytes() for path in paths]
    for index, path in enumerate(paths[:3]):
        data = contents[index]
        path.unlink()
        if damage != "removed":
            flipped = data[:200] + bytes([data[200] ^ 1]) + data[201:]
            choices = {"cut": data[:-1], "flipped": flipped, "swapped": contents[index - 1]}
            path.write_bytes(choices[damage])
    poison(server)
    completion = ask(server)
    assert completion.cached_tokens < 200
    assert_same_reply(completion, cold)
    assert ("is dropped from the offloading folder" in caplog.text) == (damage != "removed")
    poison(server)
    completion = ask(server)
    assert completion.cached_tokens == 200
    assert_same_reply(completion, cold)


@pytest.mark.slow
def test_a_full_disk_is_one_warning(cold, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    server = start(kv_offloading_dir=tmp_path, kv_offloading_size=1)
    with monkeypatch.context() as patch:
        patch.setattr("flashjax.cache.offload.stores.os.replace", full)
        assert_same_reply(ask(server), cold)
    assert caplog.text.count("No space left") == 1
    assert not files_in(tmp_path)
    ask(server)
    assert len(files_in(tmp_path, "*.page")) == 26


@pytest.mark.slow
def test_a_disk_that_hangs_holds_up_no_running_request_and_then_is_a_miss(
    cold, folder, monkeypatch
):
    server, released = start(kv_offloading_dir=folder), threading.Event()
    monkeypatch.setattr(DiskStore, "read", lambda *_: released.wait() and None)
    monkeypatch.setattr(DiskStore, "touch", lambda *_: released.wait())
    monkeypatch.setattr(offloading, "time", clock := SimpleNamespace(monotonic=lambda: 0))
    requests = [
        server.engine.input_processor.process(p, PARAMS)[0] for p in ([5, 6], PROMPT, PROMPT)
    ]
    try:
        states = server.engine.add_requests(requests)
        while not states[0].finish_reason:
            server.engine.step()
        assert server.engine.stats().total.num_waiting == 2
        clock.monotonic = lambda: 31  # One wait does for both.
        while not states[2].finish_reason:
            server.engine.step()
    finally:
        released.set()
    assert states[1].num_cached_tokens == 0
    assert [state.token_ids for state in states[1:]] == [cold.token_ids] * 2


def test_an_offload_that_is_dropped_frees_its_threads(tmp_path):
    before = set(threading.enumerate())
    kept = offloading.Offload(100, DiskStore(tmp_path, bytes(32), 2**20), 1)
    kept.keep([bytes(32)], with_window=False).result.set_result(HostKV([np.zeros(8, np.uint8)]))
    reader, writer = set(threading.enumerate()) - before
    del kept
    for thread in reader, writer:
        thread.join(30)
        assert not thread.is_alive()
    assert len(files_in(tmp_path)) == 1


WRITER = """
import sys, threading, time
from pathlib import Path
import numpy as np
from flashjax.cache import serialization
from flashjax.cache.offload import manager as offload, stores

path, disk, ending = sys.argv[1:]
write = stores.DiskStore.write
def slowly(*arguments):
    threading.Event().wait(None if disk == "hung" else 0.2)
    write(*arguments)
stores.DiskStore.write, offload._PATIENCE = slowly, 2
kept = offload.Offload(0, stores.DiskStore(Path(path), bytes(32), 2**20), 1)
wanted = kept.keep([bytes([page] * 32) for page in range(15)], with_window=False)
wanted.result.set_result(serialization.HostKV([np.zeros(8, np.uint8)] * 15))
if ending == "close":
    kept.close()
"""


@pytest.mark.parametrize("ending", ["close", "exit"])
@pytest.mark.parametrize(("disk", "files"), [("slow", 15), ("hung", 0)])
@pytest.mark.slow
def test_the_end_waits_for_a_slow_disk_but_not_for_a_hung_one(tmp_path, disk, files, ending):
    command = [sys.executable, "-c", WRITER, tmp_path, disk, ending]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert len(files_in(tmp_path)) == files
    assert done.stderr.count("kv_offloading_dir hangs") == (disk == "hung")


@pytest.mark.slow
def test_a_window_in_use_is_read_once_and_stays_recent(llm, folder, monkeypatch):
    server, reads, read = start(kv_offloading_dir=folder), [], DiskStore.read
    monkeypatch.setattr(DiskStore, "read", lambda own, name: reads.append(name) or read(own, name))
    for seed in range(2):
        for path in files_in(folder):
            os.utime(path, (0, 0))
        prompt = PROMPT[:200] + random_tokens(seed, 20)
        completion = ask(server, prompt)
        assert completion.cached_tokens == 200
        assert_same_reply(completion, llm.generate([prompt], PARAMS)[0])
        (window,) = (name for name in reads if "window" in name)
        assert files_in(folder, window)[0].stat().st_mtime


@pytest.mark.slow
def test_nothing_is_copied_out_twice(monkeypatch):
    server, pages, read = start(kv_offloading_size=1), [], KVCopier.read
    monkeypatch.setattr(
        KVCopier, "read", lambda *given: pages.extend(given[2].pages) or read(*given)
    )
    server.generate([PROMPT[:20]] * 2, greedy(1))
    assert len(pages) == 2


@pytest.mark.slow
def test_each_tier_keeps_to_its_cap_and_to_its_own_files(llm, folder):
    cap = sum(path.stat().st_size for path in files_in(folder)) // 2
    page = files_in(folder, "*.page")[0]
    others = [folder / "notes.txt", page.with_name("notes.page")]
    for path in *others, page.with_name(f"{page.name}.a1b2"):
        path.write_text("x")
    sizes = {"kv_offloading_size": cap / 2**31, "kv_offloading_dir_size": cap / 2**30}
    server = start(kv_offloading_dir=folder, **sizes)
    for prompt in random_tokens(1, 99), PROMPT, random_tokens(1, 99):
        ours = [path for path in files_in(folder) if path not in others]
        assert cap / 2 < sum(path.stat().st_size for path in ours) <= cap
        assert all(".a1b2" not in path.name for path in ours)
        poison(server)
        assert_same_reply(ask(server, prompt), llm.generate([prompt], PARAMS)[0])
        assert 0 < server.engine.offload.host.size <= cap / 2
    assert all(path.exists() for path in others)


@pytest.mark.slow
def test_other_weights_and_other_settings_find_nothing(folder, checkpoint):
    def finds(model=TINY, **options):
        server = start(model, kv_offloading_dir=folder, **options)
        keys = server.engine.input_processor.process(PROMPT, PARAMS)[0].prompt_page_hashes
        return f"{keys[0].hex()}.page" in server.engine.offload.folder

    assert finds(checkpoint)
    assert not finds(kv_cache_dtype="packed")
    assert not finds(decoder_replay="bounded")
    shard = files_in(checkpoint, "*.safetensors")[-1]
    shard.write_bytes((data := shard.read_bytes())[:-1] + bytes([data[-1] ^ 1]))
    assert not finds(checkpoint)


def test_an_identity_is_of_the_content_and_is_remembered_until_a_file_changes(
    tmp_path, monkeypatch
):
    with tarfile.open(DATA / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path / "both", filter="data")
    one, other = (path.parent for path in files_in(tmp_path / "both", "config.json"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(fingerprint, "_WORTH_REMEMBERING", 0)
    hashed, hash_tensors = [], fingerprint._hash_tensors
    monkeypatch.setattr(fingerprint, "_hash_tensors", lambda f: hashed.append(f) or hash_tensors(f))
    (first,) = {checkpoint_fingerprint(folder) for folder in (one, other, one, other)}
    assert hashed == [one, other]

    shard = files_in(tmp_path / "both", "*.safetensors")[-1]
    shard.write_bytes((data := shard.read_bytes())[:-1] + bytes([data[-1] ^ 1]))
    assert len({checkpoint_fingerprint(folder) for folder in (one, other)} - {first}) == 1
    config = json.loads((one / "config.json").read_text())
    before = checkpoint_fingerprint(one)
    (one / "config.json").write_text(json.dumps(config | {"rope_theta": 5}))
    assert checkpoint_fingerprint(one) != before


@pytest.mark.parametrize(
    ("cache", "mode", "tolerance"), [("float32", "exact", 1e-4), ("packed", "kvq", 1e-3)]
)
@pytest.mark.slow_if(cache="packed")
def test_format_1_still_opens(tmp_path, cache, mode, tolerance):
    with tarfile.open(DATA / "cache-format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    server, prompt = start(kv_offloading_dir=tmp_path, kv_cache_dtype=cache), prompt_of("odd")
    completion = ask(server, prompt, greedy(1, logprobs=-1))
    assert completion.cached_tokens == (len(prompt) - 1) // 8 * 8 > 0
    wanted = log_softmax(expected(f"{mode}/odd")["logits"][len(prompt) - 1])
    assert_close(as_array(completion.logprobs)[0], wanted, tolerance)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_offloading_size": -1}, "0 or more"),
        ({"kv_offloading_size": "4"}, "0 or more"),
        ({"kv_offloading_size": 2**20}, "of host memory is free"),
        ({"kv_offloading_dir": ""}, "a folder's path"),
        ({"kv_offloading_dir": TINY / "config.json"}, "name a folder of your own"),
        ({"kv_offloading_dir_size": 0}, "above 0"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "enable_prefix_caching"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(FlashjaxError, match=cause):
        start(**options)


def test_a_module_cannot_use_a_folder(tmp_path):
    with pytest.raises(FlashjaxError, match="save the module"):
        start(flashjax.load(TINY), kv_offloading_dir=tmp_path)
