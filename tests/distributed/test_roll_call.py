"""Hosts wait for one another, and say who is missing."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import servers

from sharding.roll_call import roll_call


def test_all_go_on_once_the_last_has_come_whatever_else_connects(caplog):
    port = servers.free_port()
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(roll_call, "127.0.0.1", port, 3, rank, 60) for rank in (2, 0)]
        servers.wait_until(lambda: caplog.messages.count("waiting for --node-rank 1") == 2)
        with socket.create_connection(("127.0.0.1", port)) as probe:
            probe.sendall(b"GET /health HTTP/1.1\r\n")
        for count, rank, cause in (3, 2, "another host has --node-rank 2"), (4, 1, "--nnodes 3"):
            with pytest.raises(ValueError, match=cause):
                roll_call("127.0.0.1", port, count, rank, 60)
        assert not any(call.done() for call in calls)
        roll_call("127.0.0.1", port, 3, 1, 60)
        assert [call.result() for call in calls] == [None, None]


@pytest.mark.parametrize(("rank", "missing"), [(0, "1, 2"), (1, "0")])
def test_the_wait_ends_with_who_is_missing(rank, missing):
    with pytest.raises(TimeoutError, match=f"--node-rank {missing}$"):
        roll_call("127.0.0.1", servers.free_port(), 3, rank, 0.2)
