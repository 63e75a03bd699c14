"""The load generator for an OpenAI-compatible server."""

import asyncio
import dataclasses
import json
import time
from collections import deque
from typing import Any

import aiohttp

from flashjax.bench.load.workload import Workload
from flashjax.bench.metrics import RequestResult
from flashjax.errors import FlashjaxError, first_line

# The server's vocabulary is unknown. Every one has these ids, and most have each word as a token.
_IDS = range(32, 256)
_WORDS = (  # noqa: SIM905
    "the of and to in is that it for on with as at by from or an be this not but all one two "
    "you we they he she was are has had can will what when who how up out so if no more new"
).split()
_OUTPUT_FIELDS = "content", "reasoning_content", "reasoning", "tool_calls"
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=3600)


class Refused(Exception):
    """The server gave an error, a malformed response or none at all."""


_FAILURES = (Refused, aiohttp.ClientError, TimeoutError)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


@dataclasses.dataclass(frozen=True)
class Client:
    """The HTTP client of `bench serve` and `selftest`. Each call runs its own event loop."""

    base_url: str
    endpoint: str
    api_key: str | None = dataclasses.field(default=None, repr=False)

    def models(self) -> list[str]:
        try:
            first, *others = (str(model["id"]) for model in self._fetch("/v1/models")["data"])
        except _FAILURES + _MALFORMED as error:
            raise FlashjaxError(
                f"cannot list the models at {self.base_url} ({first_line(error)}); "
                "check the URL and --api-key, or give --served-model-name"
            ) from error
        return [first, *others]

    def post(self, body: dict[str, Any]) -> Any:
        """Send one request, and return its non-streamed response."""
        try:
            return self._fetch(self.endpoint, body)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise Refused(first_line(error)[:200]) from error

    def _fetch(self, path: str, body: dict[str, Any] | None = None) -> Any:
        async def ask() -> Any:
            method, url = "GET" if body is None else "POST", self._url(path)
            async with self._session() as session, session.request(method, url, json=body) as reply:
                await _check_status(reply)
                return json.loads(await reply.read())

        return asyncio.run(ask())

    def run(self, model: str, workload: Workload) -> list[RequestResult]:
        """Send a workload. Prompts ignore the seed, as the server's prefix cache outlives a run."""
        chats = self.endpoint.endswith("chat/completions")
        common = {
            "model": model,
            "max_tokens": workload.output_len,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        bodies = [
            json.dumps(common | (_message(ids) if chats else {"prompt": ids})).encode()
            for ids in workload.prompts(range(len(_WORDS)) if chats else _IDS, seed=None)
        ]
        return asyncio.run(self._send_all(bodies, workload))

    async def _send_all(self, bodies: list[bytes], workload: Workload) -> list[RequestResult]:
        pending = deque(zip(workload.arrivals(), bodies, strict=True))
        results: list[RequestResult] = []

        async def send_pending(session: aiohttp.ClientSession) -> None:
            while pending:
                arrival, body = pending.popleft()
                await asyncio.sleep(start + arrival - time.perf_counter())
                results.append(await self._send(session, body))

        async with self._session() as session:
            start = time.perf_counter()
            await asyncio.gather(*(send_pending(session) for _ in range(workload.concurrency)))
        return results

    async def _send(self, session: aiohttp.ClientSession, body: bytes) -> RequestResult:
        result = RequestResult(sent=time.perf_counter())
        try:
            async with session.post(self._url(self.endpoint), data=body) as reply:
                await _check_status(reply)
                await _read_stream(reply, result)
        except _FAILURES as error:
            result.error = first_line(error)[:200]
        except _MALFORMED as error:
            result.error = f"the stream is not in OpenAI's form ({type(error).__name__})"
        if result.error:
            result.ended = time.perf_counter()
        return result

    def _url(self, path: str) -> str:
        """OpenAI's clients take a URL that ends in /v1, and vLLM's one that does not."""
        return self.base_url.rstrip("/").removesuffix("/v1") + path

    def _session(self) -> aiohttp.ClientSession:
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        connector = aiohttp.TCPConnector(limit=0)  # The default would cap the load at 100.
        return aiohttp.ClientSession(connector=connector, headers=headers, timeout=_TIMEOUT)


def _message(words: list[int]) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": " ".join(_WORDS[word] for word in words)}]}


async def _check_status(reply: aiohttp.ClientResponse) -> None:
    if reply.status != 200:
        text = await reply.text(errors="replace")
        try:
            text = _error_message(json.loads(text)["error"])
        except _MALFORMED:
            text = " ".join(text.split())
        raise Refused(f"HTTP {reply.status}: {text[:200]}")


def _error_message(error: Any) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)


async def _read_stream(reply: aiohttp.ClientResponse, result: RequestResult) -> None:
    """Time a stream's events. An event is not a token, so the counts come from its `usage`."""
    usage, finished = None, None
    async for line in reply.content:
        now, (field, _, data) = time.perf_counter(), line.partition(b":")
        if field != b"data" or data.strip() == b"[DONE]":
            continue
        event = json.loads(data)
        if event.get("error"):
            raise Refused(_error_message(event["error"]))
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            if choice.get("text") or any(map(delta.get, _OUTPUT_FIELDS)):
                result.deliveries.append(now)
            if choice.get("finish_reason") in ("abort", "error"):
                raise Refused("the server aborted the reply")
            finished = now if choice.get("finish_reason") else finished
    if finished is None:
        raise Refused("the stream ended before the reply did")
    if not usage or not usage["completion_tokens"]:
        raise Refused("the stream's usage counts no tokens; the server must honour include_usage")
    # Some tokens have no text, so a reply may go on after its last delivery, or have none.
    result.ended, result.deliveries = finished, result.deliveries or [finished]
    result.prompt_tokens = int(usage["prompt_tokens"])
    result.output_tokens = int(usage["completion_tokens"])
    result.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
