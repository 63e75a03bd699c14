"""The listening socket. It opens before anything slow is imported."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path

from flashjax.errors import explaining

_BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    failure, fix = f"cannot listen on {host}:{port}", "choose another --host or --port"
    with explaining(failure, fix, OSError, OverflowError, UnicodeError):
        family, *_ = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        both = host == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=both
        )
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


@contextlib.contextmanager
def listen_on_file(path: Path) -> Iterator[socket.socket]:
    """A Unix socket. It replaces one that a dead server has left, and no other file."""
    with socket.socket(socket.AF_UNIX) as listener:
        with explaining(f"cannot listen on {path}", "choose another --uds", OSError, ValueError):
            if path.is_socket() and _is_abandoned(path):
                path.unlink()
            listener.bind(str(path))
            listener.listen(_BACKLOG)
        try:
            yield listener
        finally:
            if path.is_socket() and (listener.fileno() >= 0 or _is_abandoned(path)):
                path.unlink()  # Unless the next server has taken it during the drain.


def url_of(listener: socket.socket, has_tls: bool) -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix:{listener.getsockname()}"
    host, port, *_ = listener.getsockname()
    return f"http{'s' * has_tls}://{f'[{host}]' if ':' in host else host}:{port}"


def _is_abandoned(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(str(path))
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
    return False
