import codecs
import fcntl
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import servers
from conformance import DATA

from flashjax import FlashjaxError
from serving.batch.files import open_lines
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
def run(demo, tmp_path):
    def run(data, target="out"):
        (tmp_path / "in").write_bytes(data.encode() if isinstance(data, str) else data)
        run_batch(
            tmp_path / "in", tmp_path / target, ServerConfig(names=("demo",)), lambda: demo.engine
        )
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
    for data, target, cause in [
        (line(1), "out", "not the result"),
        (line(0), "out", "not the result"),
        (line(0), "in", "not the result"),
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
