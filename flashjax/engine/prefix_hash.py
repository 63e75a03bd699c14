"""The prefix hash, by which the prefix cache, offloading and KV transfer recognise tokens.

Offloaded files are named after it, so it is part of their format.
"""

import hashlib
from array import array

from flashjax.engine.request import Request
from flashjax.inputs.images import spans_in


def hash_tokens(request: Request, start: int, end: int, parent: bytes | None = None) -> bytes:
    """Covers these tokens, their images' pixels, and the parent's hash or else the cache salt."""
    salt = ascii(request.params.cache_salt).encode()
    digest = hashlib.sha256(parent or hashlib.sha256(salt).digest())
    digest.update(array("q", request.token_ids[start:end]))
    for span in spans_in(request.images, start, end):
        digest.update(span.start.to_bytes(8) + span.digest)
    return digest.digest()


def extend_page_hashes(
    hashes: list[bytes], request: Request, num_pages: int, block_size: int
) -> list[bytes]:
    """Append to the hashes of a request's first pages until there are at least `num_pages`."""
    for start in range(len(hashes) * block_size, num_pages * block_size, block_size):
        parent = hashes[-1] if hashes else None
        hashes.append(hash_tokens(request, start, start + block_size, parent))
    return hashes
