"""The signed handle that a prefill worker's reply carries, and the key that signs it."""

import base64
import contextlib
import hmac
import json
import os
import secrets
import tempfile
from typing import Any, NamedTuple

from flashjax.errors import explaining
from flashjax.utils.paths import cache_folder

# Version 2 adds the transport. JAX's handles stay at version 1, which every release reads.
_JAX_VERSION, _VERSION = 1, 2


class KVTransferError(Exception):
    """A KV transfer failed, so the decode worker runs the prompt. `kind` is the metric's label."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


class Handle(NamedTuple):
    address: str
    nonce: str
    expires: float  # Unix time.
    fingerprint: str  # Of the model and its KV cache settings.
    prompts: str  # One hash of all the prompts.
    sizes: list[int]  # Bytes in each prompt's encoded KV cache.
    cached: list[int]  # Each prompt's prefix cache hit, in tokens.
    transport: str = "jax"


class Signer:
    def __init__(self, key: bytes) -> None:
        self._key = key

    def sign(self, handle: Handle) -> str:
        fields = [_JAX_VERSION, *handle[:-1]] if handle.transport == "jax" else [_VERSION, *handle]
        text = json.dumps(fields, separators=(",", ":"))
        claims = base64.urlsafe_b64encode(text.encode()).decode()
        return f"{claims}.{self._mac('handle', claims).hex()}"

    def verify(self, signed: Any) -> Handle:
        """Nothing in the handle is parsed until its signature has been verified."""
        is_text = isinstance(signed, str) and signed.isascii()
        claims, _, signature = signed.partition(".") if is_text else ("", "", "")
        if not hmac.compare_digest(signature, self._mac("handle", claims).hex()):
            raise KVTransferError("forged", "its handle was not signed with this worker's key")
        version, *fields = json.loads(base64.urlsafe_b64decode(claims))
        if version not in (_JAX_VERSION, _VERSION):
            raise KVTransferError("mismatched", "the prefill worker runs another flashjax version")
        return Handle(*fields)

    def transfer_id(self, nonce: str) -> int:
        """The transport's id for a KV transfer. It cannot be derived without the key."""
        return int.from_bytes(self._mac("ticket", nonce)[:8]) >> 1

    def _mac(self, purpose: str, text: str) -> bytes:
        return hmac.digest(self._key, f"{purpose} {text}".encode(), "sha256")


def key_of_this_user() -> bytes:
    """Workers on loopback share a machine, so a private file can hold their key."""
    path = cache_folder() / "kv-transfer-key"
    with explaining(f"no key can be kept in {path}", "set --kv-transfer-key", OSError):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as new:
                new.write(secrets.token_hex(32).encode())
                with contextlib.suppress(FileExistsError):  # Another worker was first.
                    os.link(new.name, path)
        if key := path.read_bytes().strip():
            return key
        raise OSError("it is empty")
