"""A trusted server's replies with their logprobs: asking for them, and the file that keeps them."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from flashjax.bench.load.client import Client, Refused
from flashjax.checkpoint.config_file import read_json
from flashjax.errors import FlashjaxError
from flashjax.selftest.prompts import Prompt
from flashjax.utils.log import logger

FORMAT = 1
IMPOSSIBLE = -9999  # What OpenAI's protocol writes for a logprob of minus infinity.
_REPLY_TOKENS, _ALTERNATIVES = 48, 5
# DeepSeek's spelling, and vLLM's and SGLang's.
_NO_THINKING = {"thinking": {"type": "disabled"}, "chat_template_kwargs": {"thinking": False}}

type _Byte = Annotated[int, pydantic.Field(ge=0, le=255)]


class Choice(pydantic.BaseModel):
    """A token and its logprob, as in OpenAI's `logprobs.content`."""

    token: str
    logprob: float
    bytes_: list[_Byte] | None = pydantic.Field(None, alias="bytes")

    @property
    def spelling(self) -> bytes:
        return bytes(self.bytes_) if self.bytes_ else self.token.encode(errors="replace")


class Position(Choice):
    top_logprobs: list[Choice] = pydantic.Field(min_length=1)


class Reply(pydantic.BaseModel):
    name: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    prompt_tokens: int
    positions: list[Position] = pydantic.Field(min_length=1)


class Recording(pydantic.BaseModel):
    format: Literal[1]
    model: str
    replies: list[Reply] = pydantic.Field(min_length=1)
    refused: dict[str, str] = {}  # The server's reason, by the prompt's name.

    def to_json(self) -> str:
        return json.dumps(self.model_dump(by_alias=True))


def read_recording(path: Path) -> Recording:
    if not path.is_file():
        raise FlashjaxError(f"there is no file {str(path)!r}; make one with --record URL")
    content = read_json(path)
    if isinstance(version := content.get("format"), int) and version > FORMAT:
        raise FlashjaxError(f"{path} has the newer format {version}; upgrade flashjax")
    try:
        return Recording.model_validate(content)
    except pydantic.ValidationError as error:
        raise FlashjaxError(
            f"{path} is not a recording ({_first_error(error)}); make one with --record URL"
        ) from None


def record(client: Client, model: str, prompts: Iterable[Prompt]) -> Recording:
    """Record the replies. A server may refuse a prompt if it lacks a vision tower or context."""
    replies, refused = [], {}
    for prompt in prompts:
        logger.info("recording: %s", prompt.name)
        try:
            reply = _ask(client, model, prompt, temperature=0)
            if _shows_no_alternatives(reply):
                # Any reply can be teacher-forced, and at 1 the logprobs are the model's own.
                logger.info("the server's logprobs come after the temperature, so that is set to 1")
                reply = _ask(client, model, prompt, temperature=1)
            replies.append(reply)
        except Refused as error:
            if not replies:  # The first prompt is the simplest, so the rest would fail too.
                raise FlashjaxError(
                    f"{client.base_url} gave no reply with logprobs ({error}); check the URL, "
                    "--api-key and --served-model-name"
                ) from None
            logger.warning("the prompt '%s' is not recorded (%s)", prompt.name, error)
            refused[prompt.name] = str(error)
    return Recording(format=1, model=model, replies=replies, refused=refused)


def _ask(client: Client, model: str, prompt: Prompt, temperature: float) -> Reply:
    body = {"model": model, "messages": prompt.messages, "temperature": temperature, **_NO_THINKING}
    body |= {"max_tokens": _REPLY_TOKENS, "logprobs": True, "top_logprobs": _ALTERNATIVES}
    answer = client.post(body | ({"tools": prompt.tools} if prompt.tools else {}))
    try:
        choice, usage = answer["choices"][0], answer["usage"]
        if choice["message"].get("reasoning_content") or choice["message"].get("reasoning"):
            raise Refused("it did not turn thinking off")
        positions = choice["logprobs"]["content"]
        if choice["message"].get("tool_calls") and len(positions) < usage["completion_tokens"] - 1:
            raise Refused("it called a tool, and left those tokens out of the logprobs")
        return Reply(**prompt._asdict(), prompt_tokens=usage["prompt_tokens"], positions=positions)
    except (LookupError, TypeError, AttributeError, pydantic.ValidationError):
        raise Refused("its reply lacks usage or top_logprobs") from None


def _shows_no_alternatives(reply: Reply) -> bool:
    return all(
        sum(choice.logprob > IMPOSSIBLE for choice in position.top_logprobs) <= 1
        for position in reply.positions
    )


def _first_error(error: pydantic.ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
