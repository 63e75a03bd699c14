"""Downloads, against a mock Hub on loopback."""

import hashlib
import http.server
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import urllib.parse
from types import SimpleNamespace

import pytest
from conformance import TINY

import flashjax
from flashjax import LLM, FlashjaxError
from flashjax.checkpoint.source import Source

pytest.importorskip("huggingface_hub")
from huggingface_hub import constants

pytest.importorskip("filelock")
import filelock
from servers import wait_until

NAME, OLD, NEW = "someone/tiny", "a" * 40, "b" * 40
SHARD = "model-00002-of-00003.safetensors"
FILES = {path.name: path.read_bytes() for path in TINY.iterdir()}
_CHANGED = FILES["config.json"].replace(b'"swiglu_limit": 2.5', b'"swiglu_limit": 7.0')
COMMITS = {OLD: FILES, NEW: FILES | {"config.json": _CHANGED}}
REVISIONS = {"v1": OLD, "main": NEW, OLD: OLD, NEW: NEW}


def etag(data):
    return hashlib.sha256(data).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        _, found, rest = path.partition(f"/{NAME}")
        kind, revision, *name = rest.strip("/").split("/") if rest else ("revision", "main")
        if not found or revision not in REVISIONS:
            code = "RevisionNotFound" if found else "RepoNotFound"
            return self.answer(b"{}", 404, {"X-Error-Code": code})
        files = COMMITS[commit := REVISIONS[revision]]
        if kind == "revision":
            return self.answer(json.dumps({"id": NAME, "sha": commit}).encode())
        if kind == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": etag(data)}
                for name, data in files.items()
            ]
            return self.answer(json.dumps(tree).encode())
        data = files[name[0]]
        self.server.fetched += name if self.command == "GET" else []
        headers = {"X-Repo-Commit": commit, "ETag": f'"{etag(data)}"'}
        return self.answer(data, 200, headers, stalls=name == [SHARD])

    do_HEAD = do_GET

    def answer(self, data, status=200, headers=(), stalls=False):
        self.send_response(status)
        for header in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[:-1])
            if not stalls or self.server.flowing.wait(120):
                self.wfile.write(data[-1:])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fetched, server.flowing = [], threading.Event()
        server.flowing.set()
        server.handle_error = lambda *_: None  # A client has left.
        server.blobs = tmp_path / "models--someone--tiny/blobs"
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        server.environment = os.environ | {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path)}
        server.environment |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.flowing.set()
        server.shutdown()


def shards_of(hub):
    return [name for name in hub.fetched if name.endswith(".safetensors")]


def partial_files(hub):
    return list(hub.blobs.glob("*.incomplete"))


@pytest.mark.slow
def test_a_pinned_revision_works_online_and_offline(hub, monkeypatch):
    def limit(**options):
        return flashjax.load(NAME, **options).config.swiglu_limit

    assert limit(revision="v1") == 2.5
    assert len(shards_of(hub)) == 3
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        hub.fetched.clear()
        assert limit(revision="v1") == limit(revision=OLD) == 2.5
        with pytest.raises(FlashjaxError, match="unset HF_HUB_OFFLINE"):
            limit()
        assert not hub.fetched
    assert limit() == 7
    assert not shards_of(hub)  # The two commits share them.


def test_download_dir_takes_the_place_of_the_cache(hub, tmp_path):
    flashjax.load(NAME, download_dir=tmp_path / "elsewhere")
    assert len(list((tmp_path / "elsewhere").rglob("*.safetensors"))) == 3
    assert not hub.blobs.exists()


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("someone/else", {}, "Hub failed.*404.*check the name"),
        (NAME, {"revision": "v9"}, "check the revision, 'v9'"),
        (NAME, {"max_model_len": 10**6}, "max_model_len"),
        (NAME, {"tensor_parallel_size": 3}, "cannot divide"),
        (NAME, {"num_pages": 10**12}, "of memory"),
        (NAME, {"kv_offloading_size": 10**6}, "host memory is free"),
    ],
)
def test_a_start_is_refused_before_any_weight_is_fetched(hub, name, options, cause):
    with pytest.raises(FlashjaxError, match=cause):
        LLM(name, **options)
    assert not shards_of(hub)


def test_too_little_disk_is_refused_up_front(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    with pytest.raises(FlashjaxError, match=r"more on disk, but 1\.0 MB is free.*HF_HOME"):
        flashjax.load(NAME)
    assert not shards_of(hub)


@pytest.mark.slow
def test_a_killed_downloads_files_are_removed_but_not_a_running_ones(hub, tmp_path):
    Source(NAME)
    orphan, running = (hub.blobs / f"{name}.0123abcd.incomplete" for name in ("dead", "alive"))
    for path in orphan, running:
        path.write_bytes(b"half")
    with filelock.FileLock(tmp_path / ".locks" / hub.blobs.parent.name / "alive.lock"):
        flashjax.load(NAME)
    assert partial_files(hub) == [running]


@pytest.mark.parametrize(
    ("command", "stop"),
    [
        (["serve", NAME, "--port=0"], signal.SIGTERM),
        (["inspect", NAME], signal.SIGTERM),
        (["inspect", NAME], signal.SIGINT),
    ],
)
@pytest.mark.slow
def test_a_stopped_download_leaves_nothing_behind(hub, command, stop):
    hub.flowing.clear()
    with subprocess.Popen([sys.executable, "-m", "flashjax", *command], env=hub.environment) as run:
        try:
            wait_until(lambda: SHARD in hub.fetched or run.poll() is not None)
            assert partial_files(hub)
            run.send_signal(stop)
            assert run.wait(30) == (0 if command[0] == "serve" else 128 + stop)
        finally:
            run.kill()
    assert not partial_files(hub)
