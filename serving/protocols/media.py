"""The bytes of a request's images. Local files are never read."""

import contextlib
import http.client
import string
import time
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

from flashjax.errors import FlashjaxError, explaining
from flashjax.inputs.costly_work import run_costly
from flashjax.inputs.images import ChatImage, decode_data_url
from serving.settings import ServerConfig

MAX_FETCHED_BYTES = 32 * 2**20  # For each image.
FETCH_SECONDS = 30  # For all the images of a request.
_REDIRECTS = 5
_CONNECTIONS: dict[str, Any] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


class Media:
    """Decodes or fetches one request's images, within its limits on count, size and time."""

    def __init__(self, settings: ServerConfig) -> None:
        self._settings = settings
        self._deadline = time.monotonic() + FETCH_SECONDS
        self._room = settings.max_body_bytes

    def load(self, images: Sequence[ChatImage]) -> list[ChatImage]:
        """The same images, each with its bytes in place of its URL."""
        if len(images) > (most := self._settings.max_images):
            fix = "send fewer, or raise --limit-mm-per-prompt"
            raise FlashjaxError(f"the request has more than {most} images; {fix}")
        return [self._load(image, number) for number, image in enumerate(images, 1)]

    def _load(self, image: ChatImage, number: int) -> ChatImage:
        failure = f"cannot get image {number} (in {image.where})"
        errors = OSError, ValueError, http.client.HTTPException
        url = str(image.data)
        read = decode_data_url if url[:5].lower() == "data:" else self._fetch
        with explaining(failure, "send it as a base64 data URL", *errors):
            return image._replace(data=run_costly(lambda: read(url)))

    def _fetch(self, url: str) -> bytes:
        """Redirects are followed here, so that each one's host is checked before any connection."""
        for _ in range(1 + _REDIRECTS):
            parts = urllib.parse.urlsplit(url)
            host = parts.hostname or ""
            if parts.scheme not in _CONNECTIONS:
                raise ValueError("only http and https addresses are fetched")
            if host not in map(str.lower, self._settings.media_domains):
                raise ValueError(f"{host} is not in --allowed-media-domains")
            kind = _CONNECTIONS[parts.scheme]
            connection = kind(host, parts.port or kind.default_port, timeout=self._seconds_left())
            with contextlib.closing(connection):
                target = urllib.parse.urlunsplit(("", "", parts.path or "/", parts.query, ""))
                target = urllib.parse.quote(target, safe=string.punctuation)
                connection.request("GET", target, headers={"User-Agent": "flashjax"})
                with connection.getresponse() as reply:
                    if 300 <= reply.status < 400 and (place := reply.getheader("Location")):
                        url = urllib.parse.urljoin(url, place)
                        continue
                    if reply.status != 200:
                        raise ValueError(f"its server answered {reply.status}")
                    return b"".join(self._pieces(reply))
        raise ValueError(f"it is redirected more than {_REDIRECTS} times")

    def _pieces(self, reply: http.client.HTTPResponse) -> Iterator[bytes]:
        size = 0
        while self._seconds_left() and (piece := reply.read1(2**16)):
            size, self._room = size + len(piece), self._room - len(piece)
            if size > MAX_FETCHED_BYTES or self._room < 0:
                raise ValueError("it is too large")
            yield piece

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError(f"the images took over {FETCH_SECONDS} seconds")
        return left
