"""The TCP connection on which two workers direct a NIXL transfer. Every message has a MAC."""

import contextlib
import hmac
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator

_MAC_BYTES, _LENGTH_BYTES, _NONCE_BYTES = 32, 4, 16
_FIRST_MESSAGE_SECONDS = 5
_MOST_CONNECTIONS = 32  # Each takes a thread. Others wait to be accepted.


class SideChannel:
    """Its methods raise OSError, as when `deadline`, on the monotonic clock, has passed."""

    def __init__(self, connection: socket.socket, key: bytes, deadline: float) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._key, self.deadline = connection, key, deadline
        # Each MAC covers the one before, and the first a nonce, so no message can be replayed.
        self._received = secrets.token_bytes(_NONCE_BYTES)
        self._write(self._received)
        self._sent = self._read(_NONCE_BYTES)
        if self._sent == self._received:
            raise ConnectionError("the other end only echoes")

    def send(self, message: bytes = b"") -> None:
        data = b""
        for part in len(message).to_bytes(_LENGTH_BYTES), message:
            self._sent = self._mac(self._sent, part)
            data += self._sent + part
        self._write(data)

    def receive(self) -> bytes:
        return self._verified(int.from_bytes(self._verified(_LENGTH_BYTES)))

    def _verified(self, size: int) -> bytes:
        data = self._read(_MAC_BYTES + size)
        mac, part = data[:_MAC_BYTES], data[_MAC_BYTES:]
        self._received = self._mac(self._received, part)
        if not hmac.compare_digest(mac, self._received):
            raise ConnectionError("a message was not signed with this worker's key")
        return part

    def _mac(self, previous: bytes, part: bytes) -> bytes:
        return hmac.digest(self._key, b"side-channel " + previous + part, "sha256")

    def _write(self, data: bytes) -> None:
        self._limit_wait()
        self._connection.sendall(data)

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            self._limit_wait()
            if not (more := self._connection.recv(size - len(data))):
                raise ConnectionError("the other worker hung up")
            data += more
        return data

    def _limit_wait(self) -> None:
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self._connection.settimeout(seconds)


@contextlib.contextmanager
def connect(address: str, key: bytes, seconds: float) -> Iterator[SideChannel]:
    deadline, (host, _, port) = time.monotonic() + seconds, address.rpartition(":")
    with socket.create_connection((host.strip("[]"), int(port)), seconds) as connection:
        yield SideChannel(connection, key, deadline)


class Listener:
    """Calls `serve` on a new thread for each side channel that is opened to `address`."""

    def __init__(self, ip: str, key: bytes, serve: Callable[[SideChannel], None]) -> None:
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        self._socket = socket.create_server((ip, 0), family=family)
        port = self._socket.getsockname()[1]
        self.address = f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"
        self._key, self._serve, self._closed = key, serve, False
        self._connections: set[socket.socket] = set()
        self._changed = threading.Condition()  # Guards the connections.
        threading.Thread(target=self._accept, name="side-channels", daemon=True).start()

    def close(self) -> None:
        """Hang up on every peer, and wait for the calls of `serve` to end."""
        with self._changed:
            self._closed = True
            for each in self._socket, *self._connections:
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
            self._changed.wait_for(lambda: not self._connections)
        self._socket.close()

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection, _ = self._socket.accept()
            except OSError:  # It is closing, or is out of file descriptors for now.
                time.sleep(0.1)
                continue
            with self._changed:
                self._changed.wait_for(lambda: len(self._connections) < _MOST_CONNECTIONS)
                if self._closed:
                    connection.close()
                    return
                self._connections.add(connection)
            threading.Thread(target=self._run, args=[connection], daemon=True).start()

    def _run(self, connection: socket.socket) -> None:
        deadline = time.monotonic() + _FIRST_MESSAGE_SECONDS
        try:
            with contextlib.suppress(OSError):  # The other worker counts and logs the failure.
                self._serve(SideChannel(connection, self._key, deadline))
        finally:
            with self._changed:
                connection.close()
                self._connections.remove(connection)
                self._changed.notify_all()
