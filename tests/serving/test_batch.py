import codecs
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import servers
from conformance import DATA, TINY

from flashjax import FlashjaxError
from flashjax.checkpoint import quick_fingerprint
from flashjax.checkpoint.source import local_folder
from serving.batch import pending
from serving.batch.lines import open_lines
from serving.batch.run import run_batch
from serving.settings import ServerConfig


def line(number, **changes):
    messages = [{"role": "user", "content": f"What is {number % 20} × 3?"}]
    body = {"model": "any", "messages": messages, "temperature": 0}
    request = {"custom_id": f"é{number}", "method": "POST", "url": servers.CHAT, "body": body}
    return json.dumps(request | changes, ensure_ascii=False)


def answers(path):
    records = map(json.loads, path.read_text().splitlines())
    return [
        (r["custom_id"], r["error"] or r["response"]["body"]["choices"][0]["message"]["content"])
        for r in records
    ]


def wanted(count):
    return [(f"é{number}", str(number % 20 * 3)) for number in range(count)]


@pytest.fixture
def run(demo, tmp_path, monkeypatch):
    """The demo's engine stands in for any model. `after_step` is called after each of its steps."""
    engine, step, add = demo.engine, demo.engine.step, demo.engine.add_requests

    def run(data, target="out", model="demo", after_step=lambda: None, lora=None):
        (tmp_path / "in").write_bytes(data.encode() if isinstance(data, str) else data)
        run.states, folder = [], local_folder(model) or run.hub_folder
        with monkeypatch.context() as patch:
            patch.setattr(engine, "checkpoint_folder", folder)
            patch.setattr(engine, "step", lambda: (step(), after_step()))
            patch.setattr(engine, "add_requests", lambda r: run.states.extend(s := add(r)) or s)
            settings = ServerConfig(names=(str(model),))
            run_batch(tmp_path / "in", tmp_path / target, settings, lambda: engine, lora)
        return tmp_path / target

    return run


CLEAN = "".join(f"{line(number)}\n" for number in range(12))


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        codecs.BOM_UTF8 + CLEAN.encode(),
        "\ufeff\r\n" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        "\n" + CLEAN.replace("\n", " \n \t\n\n"),
        CLEAN.encode("utf-16"),
    ],
    ids=["clean", "BOM", "CRLF", "CR", "blank lines", "UTF-16"],
)
def test_however_the_file_was_saved(run, data):
    assert answers(run(data)) == wanted(12)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_pipe_in_any_encoding_gives_the_same_record_ids(tmp_path, encoding):
    (tmp_path / "in").write_bytes(CLEAN.encode())
    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        pipe.write(CLEAN.replace("\n", "\r\n").encode(encoding))
    with (
        open(reader, "rb"),
        open_lines(Path(f"/dev/fd/{reader}")) as piped,
        open_lines(tmp_path / "in") as plain,
    ):
        assert len(piped) == 12
        assert all(piped.record_id(i) == plain.record_id(i) for i in reversed(range(12)))


def test_every_route(run):
    lines = (line(0, url=route, body=body | {"seed": 0}) for route, body in servers.ASK.items())
    for record in map(json.loads, run("\n".join(lines)).read_text().splitlines()):
        assert record["response"]["status_code"] == 200
        assert '"323"' in json.dumps(record["response"]["body"])


def test_a_bad_line_gets_an_error_and_the_rest_go_on(run):
    bad = {
        "{oops": "not JSON",
        "7": "object",
        line(1, url="/v1/embeddings"): "url must be",
        line(2, body=None): "body must be",
        line(3, body={"messages": []}): "messages",
        line(4, body={"stream": True}): "cannot stream",
    }
    data = (
        "\n".join([line(0), *bad, ""]).encode()
        + line(5).encode("cp1252")
        + b"\n"
        + line(1).encode()
    )
    first, *errors, last = answers(run(data))
    assert [first, last] == wanted(2)
    assert [name for name, _ in errors] == [None, None, "é1", "é2", "é3", "é4", None]
    for (_, error), cause in zip(errors, [*bad.values(), "UTF-8"], strict=True):
        assert cause in error["message"]


@pytest.mark.slow
def test_a_rerun_goes_on_from_wherever_the_results_were_cut(run):
    whole = run(CLEAN).read_bytes()
    first = whole.index(b"\n") + 1
    for cut in 3, first - 1, first, first + 40, len(whole) - 1, len(whole):
        (results := run(CLEAN)).write_bytes(whole[:cut])
        assert answers(run(CLEAN)) == wanted(12)
        assert results.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, cut) + 1])


def test_results_in_format_1_still_resume(run, tmp_path):
    old = (DATA / "batch-results-format-1.jsonl").read_bytes()
    (tmp_path / "out").write_bytes(old)
    assert answers(results := run(CLEAN)) == wanted(12)
    assert results.read_bytes().startswith(old)


def test_other_files_are_left_alone(run, tmp_path):
    before = (results := run(CLEAN)).read_bytes()
    (tmp_path / "link").hardlink_to(tmp_path / "in")
    (tmp_path / "draft.pending").symlink_to(tmp_path / "in")
    (tmp_path / "notes.pending").write_text("mine")
    (tmp_path / "newer.pending").write_text("flashjax-pending 2 -\n")
    for data, target, cause in [
        (line(1), "out", "not the result"),
        (line(0), "out", "not the result"),
        (line(0), "in", "overwrite the input"),
        (line(0), "link", "overwrite the input"),
        (line(0), "draft", "overwrite the input"),
        (line(0), "notes", "move it away"),
        (line(0), "newer", "format 2.*upgrade"),
        ("\n", "out", "no requests"),
        (f"[\n{line(0)}\n]", "out", "one JSON document"),
        (CLEAN, "absent/out", "cannot write"),
    ]:
        with pytest.raises(FlashjaxError, match=cause):
            run(data, target)
        assert (results.read_bytes(), (tmp_path / "in").read_text()) == (before, data)
    with results.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(FlashjaxError, match="another run"):
            run(CLEAN)


def once(action):
    actions = [action]
    return lambda: actions and actions.pop()()


def padded(numbers):
    """Lines so long that the later ones are not read before the first step."""
    return "".join(f"{line(number, padding=' ' * 9000)}\n" for number in numbers)


@pytest.mark.parametrize("change", ["overwritten", "cut", "replaced", "extended"])
@pytest.mark.slow_if(change=["cut", "replaced", "extended"])
def test_an_input_that_changes_during_the_run_is_an_error(run, tmp_path, change):
    source, data, other = tmp_path / "in", padded(range(40)), padded([*range(10), *range(50, 80)])
    action = {
        "overwritten": lambda: source.write_text(other),
        "cut": lambda: os.truncate(source, 100),
        "replaced": lambda: (source.unlink(), source.write_text(other)),
        "extended": lambda: source.write_text(data + line(40)),
    }[change]
    with pytest.raises(FlashjaxError, match="in changed during the run"):
        run(data, after_step=once(action))
    assert answers(run(data)) == wanted(40)


@pytest.mark.slow
def test_results_that_are_removed_during_the_run_are_an_error(run, tmp_path):
    with pytest.raises(FlashjaxError, match="removed or replaced"):
        run(line(0), after_step=once((tmp_path / "out").unlink))


@pytest.fixture
def models(tmp_path):
    """A copy of the demo, and one in which a single bit of the weights differs."""
    same, other = (shutil.copytree(local_folder("demo"), tmp_path / n) for n in ("same", "other"))
    flip_a_bit(other)
    return same, other


def flip_a_bit(folder):
    (shard,) = folder.glob("*.safetensors")
    shard.write_bytes((data := shard.read_bytes())[:-1] + bytes([data[-1] ^ 1]))


def first(count):
    return "\n".join(map(line, range(count)))


def test_only_the_same_model_may_resume(run, models):
    same, other = models
    before = (results := run(first(1), model=same)).read_bytes()
    results.write_bytes(before := before + b'{"id')
    flip_a_bit(same)
    for model in same, other:
        with pytest.raises(FlashjaxError, match=f"named {same}, that does not match"):
            run(first(2), model=model)
    assert results.read_bytes() == before
    assert answers(run(first(2))) == wanted(2)
    with pytest.raises(FlashjaxError, match="resume with that model"):
        run(first(2), model=other)  # There is nothing to do, but these are not its answers.


@pytest.mark.slow
def test_only_the_same_adapter_may_resume(run, tmp_path):
    adapter = shutil.copytree(DATA / "adapter_v1", tmp_path / "adapter")
    run(CLEAN, "plain")
    run(CLEAN, "adapted", lora=DATA / "adapter_v1")
    run(CLEAN + line(12), "adapted", lora=adapter)
    assert len(run.states) == 1
    config = adapter / "adapter_config.json"
    config.write_text(config.read_text().replace('"lora_alpha": 4', '"lora_alpha": 5'))
    shutil.copy(DATA / "batch-results-format-1.jsonl", tmp_path / "untagged")
    for target, lora in (
        ("plain", adapter),
        ("adapted", None),
        ("adapted", adapter),
        ("untagged", adapter),
    ):
        with pytest.raises(FlashjaxError, match="does not match"):
            run(CLEAN + line(12), target, lora=lora)


def test_a_model_from_the_hub_is_checked_once_it_is_loaded(run, models):
    run(first(1))
    same, run.hub_folder = models
    for count in 1, 2:
        with pytest.raises(FlashjaxError, match="resume with that model"):
            run(first(count), model="someone/model")
    run.hub_folder = same
    assert answers(run(first(2), model="someone/model")) == wanted(2)


def test_results_with_no_tag_are_checked_by_their_models_name(run, tmp_path, models):
    same, other = models
    shutil.copy(DATA / "batch-results-format-1.jsonl", tmp_path / "out")
    with pytest.raises(FlashjaxError, match="named demo"):
        run(first(4), model=other)
    assert answers(run(first(4), model=same)) == wanted(4)


@pytest.mark.slow
def test_other_files_of_a_sampled_model_resume_with_a_warning(run, models, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(models[0].parent))
    monkeypatch.setattr(quick_fingerprint, "_WHOLE_CHECKPOINT", 0)
    run(first(1))
    run(first(2))
    assert "a sample" not in caplog.text
    assert answers(run(first(3), model=models[0])) == wanted(3)
    assert "a sample" in caplog.text


SLOW = {"prompt": "a", "max_tokens": 70, "ignore_eos": True, "temperature": 0}


def behind_a_slow_line(place, count):
    slow = line(place, url="/v1/completions", body=SLOW)
    return "\n".join(slow if number == place else line(number) for number in range(count))


def interrupt(run, data, finished):
    def stop():
        if sum(state.finish_reason is not None for state in run.states) >= finished:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(data, after_step=stop)


def names(path):
    return [json.loads(record)["custom_id"] for record in path.read_text().splitlines()]


@pytest.mark.slow
def test_lines_that_wait_behind_a_slow_one_survive_ctrl_c(run, tmp_path):
    (tmp_path / "out").touch(0o600)
    interrupt(run, data := behind_a_slow_line(0, 6), finished=5)
    assert (tmp_path / "out.pending").stat().st_mode & 0o777 == 0o600
    assert not (tmp_path / "out").read_bytes()
    assert names(run(data)) == [name for name, _ in wanted(6)]
    assert len(run.states) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


@pytest.mark.slow
def test_the_files_hold_every_finished_line_after_any_step(run, tmp_path, monkeypatch):
    """They are copied while the run is going, which is all that `kill -9` would leave."""
    monkeypatch.setattr(pending, "_SPARE_BYTES", 0)
    copies, finished = {}, 0

    def copy():
        nonlocal finished
        copies[finished] = {path.suffix: path.read_bytes() for path in tmp_path.glob("out*")}
        finished = sum(state.finish_reason is not None for state in run.states)

    run(data := behind_a_slow_line(1, 12), after_step=copy)
    assert len(copies) > 2
    for count, files in copies.items():
        for suffix, content in files.items():
            (tmp_path / f"copy{suffix}").write_bytes(content)
        assert names(run(data, "copy")) == [name for name, _ in wanted(12)]
        assert len(run.states) == 12 - count


@pytest.fixture
def stopped(run, tmp_path):
    """What a run of `behind_a_slow_line(1, 4)` left: the first result, and two that wait."""
    run.hub_folder = TINY  # Unlike the demo, it never changes.
    out, side = tmp_path / "out", tmp_path / "out.pending"
    shutil.copy(DATA / "batch-tagged-format-1.jsonl", out)
    shutil.copy(DATA / "batch-tagged-format-1.jsonl.pending", side)
    return out, side


@pytest.mark.parametrize(
    ("damage", "computed"),
    [("none", 1), ("cut", 2), ("zeroed", 2), ("deleted", 4), ("emptied", 4), ("replaced", 1)],
)
@pytest.mark.slow_if(damage=["zeroed", "emptied", "replaced"])
def test_pending_results_in_format_1(run, stopped, damage, computed):
    out, side = stopped
    header, one, other = side.read_bytes().splitlines(keepends=True)
    {
        "none": lambda: None,
        "cut": lambda: side.write_bytes(header + one + other[:-9]),
        "zeroed": lambda: side.write_bytes(header + bytes(99) + one[99:] + other),
        "deleted": lambda: (out.unlink(), side.write_bytes(b"flashjax-pending 1 -\n" + one)),
        "emptied": lambda: out.write_bytes(b""),
        "replaced": lambda: shutil.copy(DATA / "batch-results-format-1.jsonl", out),
    }[damage]()
    assert answers(run(first(4), model="demo" if damage == "replaced" else "a/tiny")) == wanted(4)
    assert len(run.states) == computed
    assert not side.exists()


def test_pending_results_are_tied_to_their_input_and_model(run, stopped):
    out, side = stopped
    out.write_bytes(b"")
    header, *records = side.read_bytes().splitlines(keepends=True)
    before = b"".join([b"flashjax-pending 1 - ", header.split(b" ")[-1], *records])
    side.write_bytes(before)
    for data, model, cause in [
        (first(4), "demo", "resume with that model"),
        (f"{first(3)}\n{line(9)}", "a/tiny", "not the result of request 4"),
        (first(3), "a/tiny", "ends at 3"),
    ]:
        with pytest.raises(FlashjaxError, match=cause):
            run(data, model=model)
        assert (out.read_bytes(), side.read_bytes()) == (b"", before)
    assert answers(run(first(4), model="a/tiny")) == wanted(4)
    assert len(run.states) == 2


@pytest.mark.slow
def test_a_run_goes_on_where_no_side_file_can_be_made(run, caplog):
    assert answers(run(first(2), "o" * 250)) == wanted(2)
    assert "an interruption will lose" in caplog.text


@pytest.mark.exhaustive
def test_a_killed_command_is_resumed(tmp_path):
    (source := tmp_path / "in").write_text("\n".join(map(line, range(400))), encoding="utf-8")
    sizes = "--max-num-batched-tokens=32 --max-num-seqs=8 --max-model-len=4096 --num-pages=128"
    command = [
        sys.executable,
        "-m",
        "flashjax",
        "batch",
        source,
        out := tmp_path / "out",
        *sizes.split(),
    ]
    with subprocess.Popen(command) as process:
        servers.wait_until(lambda: out.exists() and out.stat().st_size > 5000, 300)
        process.send_signal(signal.SIGKILL)
    kept = out.read_bytes().rpartition(b"\n")[0]
    assert kept.count(b"\n") < 399
    subprocess.run(command, check=True)
    assert out.read_bytes().startswith(kept)
    assert answers(out) == wanted(400)
