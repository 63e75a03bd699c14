"""Request bodies: their types, and which fields are honoured, refused or have no effect."""

import functools
import json
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field

from flashjax.errors import first_line
from flashjax.utils.log import logger
from serving.errors import ApiError
from serving.settings import MAX_JSON_DEPTH, MAX_LOGPROBS, MAX_N, MAX_STOP_LENGTH, MAX_STOPS

Object = dict[str, Any]
Count = Annotated[int, Field(ge=1)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS)]

# Fields of other servers that would change the output. Each is refused unless it is null, empty,
# or has the value given here.
_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(
        ("skip_special_tokens", "separate_reasoning", "stream_reasoning", "include_reasoning"), True
    ),
    **dict.fromkeys(
        """no_stop_trim return_hidden_states include_stop_str_in_output use_beam_search echo
        background continue_final_message return_tokens_as_token_ids return_token_ids
        add_special_tokens logprobs""".split(),  # noqa: SIM905
        False,
    ),
    **dict.fromkeys(
        """previous_response_id conversation prompt prompt_embeds suffix functions function_call
        audio web_search_options documents chat_template mm_processor_kwargs truncate_prompt_tokens
        allowed_token_ids bad_words logits_processors custom_logit_processor guided_grammar
        guided_whitespace_pattern structural_tag regex ebnf json_schema stop_regex lora_path
        session_params sampling_params vllm_xargs mcp_servers container kv_transfer_params
        max_tool_calls prompt_logprobs response_format output_format reasoning thinking
        reasoning_effort max_tokens max_completion_tokens max_output_tokens max_new_tokens tools
        stop_sequences repetition_detection system instructions input messages text output_config
        enable_thinking chat_template_kwargs tool_choice context_management""".split()  # noqa: SIM905
    ),
    **dict.fromkeys(("n", "best_of", "length_penalty", "typical_p"), 1),
    **dict.fromkeys(("top_logprobs", "top_a"), 0),
    "add_generation_prompt": True,
    "parallel_tool_calls": True,
    "modalities": ["text"],
    "truncation": "disabled",
    "verbosity": "medium",
}
_REFUSALS = {"kv_transfer_params": "kv_transfer_params needs a server started with --kv-role"}
_NO_EFFECT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
    *("prompt_cache_retention", "prediction", "priority", "request_id", "client_metadata"),
    *("spaces_between_special_tokens", "cache_control", "stream_options"),
}


def parse_json(raw: bytes) -> Object:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a JSON number")

    too_deep = ApiError(400, f"the JSON is nested more than {MAX_JSON_DEPTH} deep; flatten it")
    try:
        content = json.loads(raw, parse_constant=refuse)
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError:
        raise ApiError(400, "the request is not valid UTF-8; encode it as that") from None
    except ValueError as error:
        raise ApiError(400, f"the request is not JSON ({first_line(error)})") from None
    if not isinstance(content, dict):
        raise ApiError(400, "the request must be a JSON object")
    level: list[Any] = [content]
    for _ in range(MAX_JSON_DEPTH):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        if not (level := [c for each in children for c in each if isinstance(c, dict | list)]):
            return content
    raise too_deep


class _Closed(BaseModel):
    """An object in which any unknown field could change the output."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, fields: Any) -> Any:
        is_object = isinstance(fields, dict)
        return {k: v for k, v in fields.items() if v is not None} if is_object else fields

    @classmethod
    def read(cls, content: Any) -> Self:
        try:
            return cls.model_validate(content)
        except pydantic.ValidationError as error:
            fault = max(error.errors(), key=lambda fault: len(fault["loc"]))
            # The place also names the branches of unions, which mean nothing to a client.
            path = [str(p) for p in fault["loc"] if "[" not in str(p) and p not in ("str", "int")]
            cause = "it is not supported" if fault["type"] == "extra_forbidden" else fault["msg"]
            message = f"{'.'.join(path)[:200]}: {cause}"
            raise ApiError(400, message, next(iter(path), None)) from None


class _Open(_Closed):
    model_config = ConfigDict(extra="allow")


class Body(_Open):
    model: str | None = None

    @classmethod
    def read(cls, content: Any) -> Self:
        body = super().read(content)
        for name, value in (body.model_extra or {}).items():
            if name in _UNSUPPORTED:
                if value != _UNSUPPORTED[name] and value not in ([], {}, ""):
                    usual = f"{name} is not supported on this route; remove it"
                    raise ApiError(400, _REFUSALS.get(name, usual), name)
            elif name not in _NO_EFFECT:
                _note_unknown(name[:40])
        return body


@functools.lru_cache(1024)
def _note_unknown(name: str) -> None:
    logger.warning("a request has the unknown field %a, which has no effect", name)


class TemplateKeywords(_Closed):
    thinking: bool | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | int | None = None


class StructuredOutputs(_Closed):
    json_: Object | str | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: list[str] | None = None
    json_object: bool = False
    disable_fallback: bool = False
    disable_any_whitespace: bool = False
    disable_additional_properties: Literal[False] = False


class Format(_Open):
    """Chat Completions nests the schema in `json_schema`; the other protocols do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Object = {}
    schema_: Object | None = Field(default=None, alias="schema")


class Thinking(_Open):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class StreamOptions(_Open):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Generation(Body):
    stream: bool = False
    temperature: float = 1
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    seed: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: Stop | Stops = []
    stop_token_ids: list[int] = []
    logit_bias: dict[str, float] | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    cache_salt: str | None = None
    thinking_token_budget: int | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Object | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None


class _OpenAIGeneration(Generation):
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    response_format: Format | None = None
    stream_options: StreamOptions = StreamOptions()


class CompletionBody(_OpenAIGeneration):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    echo: bool = False
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True


class Conversational(Generation):
    tools: list[Object] = []
    chat_template_kwargs: TemplateKeywords = TemplateKeywords()
    continue_final_message: bool = False


class ChatBody(_OpenAIGeneration, Conversational):
    messages: Annotated[list[Object], Field(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool = True
    thinking: Thinking | None = None
    reasoning_effort: str | int | None = None
    add_generation_prompt: bool = True


class Reasoning(_Open):
    effort: str | int | None = None


class TextOptions(_Open):
    format: Format | None = None
    verbosity: Literal["medium"] = "medium"


class ResponsesBody(Conversational):
    input: str | list[Object]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: list[str] = []


class ToolChoice(_Open):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputConfig(_Closed):
    effort: str | int | None = None
    format: Format | None = None


class MessagesBody(Conversational):
    messages: Annotated[list[Object], Field(min_length=1)]
    system: str | list[Object] | None = None
    max_tokens: Count | None = None
    stop_sequences: Stops = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None
    context_management: Object = {}


class TokenizeBody(_Open):
    """With `messages`, the rest is read as a chat request."""

    model: str | None = None
    prompt: str | None = None
    messages: list[Object] | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[int]
