"""Waiting until every host has started, on the port that JAX's coordinator will take next.

JAX's own wait logs nothing, and at its end aborts the process without saying who is missing.
A host sends its rank and the number of hosts. The first host answers with lines of text: who is
missing, or an error, and at last an empty one.
"""

import contextlib
import logging
import select
import socket
import time

_logger = logging.getLogger("flashjax")
_NOTICE_SECONDS, _RETRY_SECONDS, _GREETING_SECONDS = 30, 0.5, 5
_GREETING, _ERROR = "flashjax", "error: "


def roll_call(address: str, port: int, count: int, rank: int, seconds: float) -> None:
    """Raises TimeoutError, which names the missing, or ValueError if the hosts' flags clash."""
    deadline = time.monotonic() + seconds
    if rank:
        _answer(address, port, count, rank, deadline)
    else:
        _call(address, port, count, deadline)


def _call(address: str, port: int, count: int, deadline: float) -> None:
    present: dict[int, socket.socket] = {}

    def tell(line: str) -> None:
        for connection in present.values():
            with contextlib.suppress(OSError):
                connection.sendall(f"{line}\n".encode())

    family, *_ = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
    notice = time.monotonic() + 1
    with contextlib.ExitStack() as stack:
        with socket.create_server((address, port), family=family, backlog=count) as listener:
            while ranks := [str(rank) for rank in range(1, count) if rank not in present]:
                missing, now = f"waiting for --node-rank {', '.join(ranks)}", time.monotonic()
                if now > deadline:
                    raise TimeoutError(missing)
                if now > notice:
                    _logger.info(missing)
                    tell(missing)
                    notice = now + _NOTICE_SECONDS
                ready, _, _ = select.select([listener, *present.values()], [], [], _RETRY_SECONDS)
                # A host says nothing more, so one that can be read has left, and may come again.
                present = {rank: each for rank, each in present.items() if each not in ready}
                if listener in ready:
                    _admit(stack.enter_context(listener.accept()[0]), count, present)
        tell("")


def _admit(connection: socket.socket, count: int, present: dict[int, socket.socket]) -> None:
    connection.settimeout(_GREETING_SECONDS)
    with contextlib.suppress(OSError, ValueError), connection.makefile("rb") as lines:
        greeting, rank, their_count = lines.readline(100).decode().split()
        if greeting == _GREETING and int(their_count) != count:
            connection.sendall(f"{_ERROR}the first host has --nnodes {count}\n".encode())
        elif greeting == _GREETING and int(rank) in present:
            connection.sendall(f"{_ERROR}another host has --node-rank {rank}\n".encode())
        elif greeting == _GREETING:
            present[int(rank)] = connection
            return
    connection.close()  # Refused, or not a host at all, such as a probe.


def _answer(address: str, port: int, count: int, rank: int, deadline: float) -> None:
    notice, missing = time.monotonic() + 1, "waiting for --node-rank 0"
    while (left := deadline - time.monotonic()) > 0:
        # The first host's name may not resolve until it is up.
        with (
            contextlib.suppress(OSError),
            socket.create_connection((address, port), min(left, _NOTICE_SECONDS)) as connection,
            connection.makefile("rb") as lines,
        ):
            connection.sendall(f"{_GREETING} {rank} {count}\n".encode())
            connection.settimeout(left)
            while line := lines.readline(10_000).decode("ascii", "replace"):
                if line == "\n":
                    return
                if line.startswith(_ERROR):
                    raise ValueError(line.removeprefix(_ERROR).strip())
                if line.startswith("waiting for"):
                    _logger.info(missing := line.strip())
        if notice < time.monotonic() < deadline:
            _logger.info(missing := "waiting for --node-rank 0")
            notice = time.monotonic() + _NOTICE_SECONDS
        time.sleep(_RETRY_SECONDS)
    raise TimeoutError(missing)
