"""The NIXL transport with no engine. Every address is a loopback transport's own."""

import contextlib
import gc
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("nixl_cu13")
from servers import wait_until

from serving.kv_transfer import nixl_agents, nixl_transport
from serving.kv_transfer.nixl_transport import NixlTransport
from serving.kv_transfer.side_channel import SideChannel

pytestmark = pytest.mark.slow
KEY, SLOT = b"shared", nixl_transport._SLOT_BYTES
# A worker's transport in its own process. It runs each line that it is given, and answers it.
PEER = f"""
import os, signal, sys
import numpy as np
from serving.kv_transfer import nixl_agents, side_channel
from serving.kv_transfer.nixl_transport import NixlTransport

def signal_before(owner, method, call, number):
    original, calls = getattr(owner, method), iter(range(1, 10**6))
    def wrapped(*given):
        if next(calls) == call:
            signal.raise_signal(number)
        return original(*given)
    setattr(owner, method, wrapped)

def offer(transfer_id, size):
    transport.offer(transfer_id, [np.resize(np.arange(251, dtype=np.uint8), size)], 60)

transport = NixlTransport("127.0.0.1", {KEY})
for line in sys.stdin:
    print(eval(line), flush=True)
"""


def pattern(size, period=251):
    return np.resize(np.arange(period, dtype=np.uint8), size)


@contextlib.contextmanager
def started(key=KEY):
    with contextlib.closing(NixlTransport("127.0.0.1", key)) as transport:
        yield transport


@pytest.fixture(autouse=True)
def no_collections():
    """A server seldom collects, so a buffer must not wait for that."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def prefill():
    with started() as transport:
        yield transport


@pytest.fixture
def decode():
    with started() as transport:
        yield transport


@pytest.fixture
def peer():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", PEER], cwd=root, **pipes) as process:

        def run(line, wait=True):
            print(line, file=process.stdin, flush=True)
            return process.stdout.readline().strip() if wait else None

        process.run = run
        try:
            process.address = run("transport.address")
            assert process.address.startswith("127.0.0.1:")  # And NIXL has printed nothing.
            yield process
        finally:
            process.kill()


def offer(transport, transfer_id, size, seconds=60):
    """Returns a function that says whether the buffer has been freed."""
    transport.offer(transfer_id, [buffer := pattern(size)], seconds)
    reference = weakref.ref(buffer)
    return lambda: reference() is None


def assert_transfers(prefill, decode, size=3 * SLOT):
    is_freed = offer(prefill, 99, size)
    assert np.array_equal(*decode.pull(prefill.address, 99, [size], 60), pattern(size))
    wait_until(is_freed, 30)


def test_concurrent_transfers_of_several_buffers(prefill, decode):
    sizes = [1, SLOT, 2_900_000, 2 * SLOT + 1]

    def transfer(number):
        buffers = [pattern(size, 200 + number + index) for index, size in enumerate(sizes)]
        prefill.offer(number, buffers, 60)
        pulled = decode.pull(prefill.address, number, sizes, 60)
        return all(np.array_equal(*pair) for pair in zip(pulled, buffers, strict=True))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(transfer, range(8)))


@pytest.mark.exhaustive
def test_the_full_checkpoints_longest_prompt(peer, decode):
    peer.run(f"offer(1, {(size := 893_000_000)})")
    assert np.array_equal(*decode.pull(peer.address, 1, [size], 60), pattern(size))


def test_an_offer_is_pulled_once_with_its_key_and_sizes_and_in_time(prefill, decode):
    offer(prefill, 1, 100)
    with started(b"other") as stranger, pytest.raises(ConnectionError):
        stranger.pull(prefill.address, 1, [100], 60)
    offer(prefill, 2, 100)
    with pytest.raises(OSError, match="other sizes"):
        decode.pull(prefill.address, 2, [101], 60)
    is_freed = offer(prefill, 3, 100, seconds=-1)
    prefill.sweep()
    assert is_freed()
    assert np.array_equal(*decode.pull(prefill.address, 1, [100], 60), pattern(100))
    for transfer_id in 1, 3:
        with pytest.raises(OSError, match="has expired, or was claimed already"):
            decode.pull(prefill.address, transfer_id, [100], 60)


def test_a_message_that_is_changed_or_replayed_is_refused():
    def exchange(tamper):
        with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
            one, other = socket.create_connection(server.getsockname()), server.accept()[0]
            with one, other:
                opening = pool.submit(SideChannel, one, KEY, deadline := time.monotonic() + 60)
                receiver = SideChannel(other, KEY, deadline)
                opening.result().send(b"claim")
                one.sendall(tamper(sent := other.recv(1000)))
                return receiver.receive(), sent

    message, earlier = exchange(lambda sent: sent)
    assert message == b"claim"
    for tamper in (
        lambda sent: sent[:-1] + b"?",
        lambda sent: sent[:32] + b"\x7f" + sent[33:],  # Its length.
        lambda _: earlier,
    ):
        with pytest.raises(ConnectionError, match="not signed"):
            exchange(tamper)


def test_transfers_leave_no_sockets_behind(prefill, decode):
    counts = []
    for _ in range(40):
        assert_transfers(prefill, decode, 1000)
        counts.append(len(os.listdir("/proc/self/fd")))
    assert counts[-1] < counts[0] + 10


def test_a_sender_that_has_known_many_receivers_is_replaced(prefill, monkeypatch):
    monkeypatch.setattr(nixl_agents, "_MOST_PEERS", 2)
    for known in [1], [], [1]:
        with started() as decode:
            assert_transfers(prefill, decode, 1000)
        assert [len(sender._peers) for sender in prefill._senders._idle] == known


def test_a_prefill_worker_that_is_killed_in_mid_transfer(peer, prefill, decode):
    peer.run(f"offer(1, {4 * SLOT}), signal_before(nixl_agents.Sender, 'write', 3, signal.SIGKILL)")
    for _ in "as it dies", "once it is dead":
        with pytest.raises(ConnectionError):
            decode.pull(peer.address, 1, [4 * SLOT], 60)
    assert_transfers(prefill, decode)


def test_a_frozen_prefill_worker_that_wakes_and_writes_late(peer, decode):
    peer.run(f"offer(1, {4 * SLOT}), offer(2, {3 * SLOT + 1})")
    peer.run("signal_before(nixl_agents.Sender, 'write', 2, signal.SIGSTOP)")
    (receiver,) = decode._receivers._idle
    with pytest.raises(TimeoutError):
        decode.pull(peer.address, 1, [4 * SLOT], 1)
    receiver.staging[:] = 0
    os.waitpid(peer.pid, os.WUNTRACED)
    peer.send_signal(signal.SIGCONT)
    pulled = decode.pull(peer.address, 2, [3 * SLOT + 1], 60)
    assert np.array_equal(*pulled, pattern(3 * SLOT + 1))
    peer.stdin.close()
    assert peer.wait(60) == 0
    assert not receiver.staging.any()


def test_a_decode_worker_that_freezes_in_mid_transfer(peer, prefill, decode):
    is_freed = offer(prefill, 1, 6 * SLOT)
    peer.run("signal_before(side_channel.SideChannel, 'receive', 3, signal.SIGSTOP)")
    peer.run(f"transport.pull({prefill.address!r}, 1, [{6 * SLOT}], 1)", wait=False)
    wait_until(is_freed, 30)
    assert_transfers(prefill, decode)


def test_a_decode_worker_that_is_killed_in_mid_transfer(peer, prefill, decode, monkeypatch, caplog):
    write, calls = nixl_agents.Sender.write, itertools.count(1)

    def kill_and_write(*given):
        if next(calls) == 2:
            peer.kill()
            peer.wait()
        write(*given)

    monkeypatch.setattr(nixl_agents.Sender, "write", kill_and_write)
    is_freed = offer(prefill, 1, 2 * SLOT)
    peer.run(f"transport.pull({prefill.address!r}, 1, [{2 * SLOT}], 60)", wait=False)
    wait_until(is_freed, 30)
    assert "NIXL_ERR" in caplog.text
    assert_transfers(prefill, decode)


def test_ucx_keeps_to_loopback_unless_it_is_told_otherwise(monkeypatch):
    for name in (names := ("UCX_TLS", "UCX_NET_DEVICES")):
        monkeypatch.delenv(name, raising=False)
    assert nixl_agents.ucx_config(loopback=False) == ""
    assert "NET_DEVICES=lo" in nixl_agents.ucx_config(loopback=True)
    for name in names:
        with monkeypatch.context() as patch:
            patch.setenv(name, "all")
            assert nixl_agents.ucx_config(loopback=True) == ""
