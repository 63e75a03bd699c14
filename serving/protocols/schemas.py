"""The types of request bodies. `fields.py` says what becomes of the fields that they lack."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field

from flashjax.errors import FlashjaxError, first_line
from flashjax.inputs.json_text import load_json
from serving.errors import ApiError
from serving.protocols import fields
from serving.settings import MAX_N, MAX_STOP_LENGTH

Object = dict[str, Any]
# Or pydantic would record an error for each item of a long list, in each branch of a union.
_FAIL_FAST = Field(fail_fast=True)
Objects = Annotated[list[Object], _FAIL_FAST]
Texts = Annotated[list[str], _FAIL_FAST]
TokenIds = Annotated[list[int], _FAIL_FAST]
MaxTokens = Annotated[int, Field(ge=-1)]  # -1 is no limit, and 0 only fills the prefix cache.
Alternatives = Annotated[int, Field(ge=0)]
PRIORITIES = range(-(2**31), 2**31)
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
_BRANCHES = ("str", "int", "bool", "list", "dict", "float", "constrained-str")


def _note_hint(value: Any, info: pydantic.ValidationInfo) -> Any:
    fields.check_others("", {str(info.field_name): value})
    return value


Hint = Annotated[Any, pydantic.AfterValidator(_note_hint)]


def parse_json(raw: bytes) -> Object:
    try:
        content = load_json(raw.decode(json.detect_encoding(raw), "surrogatepass"))
    except FlashjaxError as error:
        raise ApiError(400, str(error)) from None
    except UnicodeDecodeError:
        raise ApiError(400, "the request is not valid UTF-8; encode it as that") from None
    except ValueError as error:
        raise ApiError(400, f"the request is not JSON ({first_line(error)})") from None
    if not isinstance(content, dict):
        raise ApiError(400, "the request must be a JSON object")
    return content


class _Closed(BaseModel):
    """An object in which any unknown field could change the output."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _in_our_spelling(cls, given: Any) -> Any:
        return cls.respelt(fields.without_unset(given)) if isinstance(given, dict) else given

    @classmethod
    def respelt(cls, given: Object) -> Object:
        return given

    @classmethod
    def read(cls, content: Any) -> Self:
        try:
            return cls.model_validate(content)
        except pydantic.ValidationError as error:
            # Of a union's branches, the one that got furthest is the one that was meant.
            fault = max(
                error.errors(include_input=False),
                key=lambda fault: (len(fault["loc"]), [p for p in fault["loc"] if type(p) is int]),
            )
            path = [str(p) for p in fault["loc"] if "[" not in str(p) and p not in _BRANCHES]
            cause = "it is not supported" if fault["type"] == "extra_forbidden" else fault["msg"]
            message = f"{'.'.join(path)[:200]}: {cause}"
            raise ApiError(400, message, next(iter(path), None)) from None


class _Open(_Closed):
    model_config = ConfigDict(extra="allow")


class _Hints(_Open):
    """An object whose other fields are refused by name, or else are hints that have no effect."""

    place: ClassVar[str] = ""  # Where it is in a request.

    @pydantic.model_validator(mode="after")
    def _check_other_fields(self) -> Self:
        fields.check_others(self.place, self.model_extra or {})
        return self


class Body(_Hints):
    model: str | None = None

    @classmethod
    def respelt(cls, given: Object) -> Object:
        return fields.with_our_names(given, cls.model_fields)


class TemplateKeywords(_Hints):
    place = "chat_template_kwargs."
    thinking: bool | None = None
    enable_thinking: bool | None = None
    thinking_mode: Literal["thinking", "chat"] | None = None
    reasoning_effort: str | int | None = None
    thinking_budget: int | None = None
    drop_thinking: bool = True
    clear_thinking: bool = True
    preserve_thinking: bool = False

    model_config = ConfigDict(strict=False)  # A Jinja template would take 0 for false.

    @classmethod
    def respelt(cls, given: Object) -> Object:
        if isinstance(switch := given.get("thinking"), dict):
            return given | {"thinking": switch.get("type") != "disabled"}
        return given


class StructuredOutputs(_Closed):
    json_: Object | str | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Texts | None = None
    json_object: bool = False
    disable_fallback: bool = False
    disable_any_whitespace: bool = False
    whitespace_pattern: Hint = None
    disable_additional_properties: Literal[False] = False


class Format(_Open):
    """Chat Completions nests the schema in `json_schema`; the other protocols do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Object = {}
    schema_: Object | None = Field(default=None, alias="schema")
    strict: bool = False


class Thinking(_Hints):
    place = "thinking."
    type: Literal["enabled", "adaptive", "auto", "disabled"] = "enabled"
    budget_tokens: int | None = None
    clear_thinking: bool = True


class Reasoning(_Hints):
    """OpenAI's, with the fields that OpenRouter adds."""

    place = "reasoning."
    effort: str | int | None = None
    enabled: bool | None = None
    max_tokens: int | None = None


class StreamOptions(_Open):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Generation(Body):
    stream: bool = False
    priority: Any = 0  # It is checked only where it has an effect.
    temperature: float = 1
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    seed: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: Stop | Annotated[list[Stop], _FAIL_FAST] = []
    stop_token_ids: TokenIds = []
    stop_in_reasoning: bool | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logit_bias: Object | None = None
    allowed_token_ids: TokenIds = []
    bad_words: Texts = []
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None
    thinking_token_budget: int | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Object | str | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = None
    response_format: Format | None = None


class OpenAIGeneration(Generation):
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class CompletionBody(OpenAIGeneration):
    prompt: str | TokenIds | Texts | Annotated[list[TokenIds], _FAIL_FAST]
    max_tokens: MaxTokens = 16
    echo: bool = False
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True


class ToolChoice(_Open):
    """Anthropic's fields. `read_tool_choice` knows those of the other protocols too."""

    type: str | None = None
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Conversational(Generation):
    tools: Objects = []
    tool_choice: str | ToolChoice | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateKeywords = TemplateKeywords()
    thinking: bool | Thinking | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | int | None = None
    reasoning: Reasoning = Reasoning()
    continue_final_message: bool = False
    add_generation_prompt: bool = True


class ChatReasoning(Reasoning):
    exclude: bool = False


class ChatBody(OpenAIGeneration, Conversational):
    reasoning: ChatReasoning = ChatReasoning()
    messages: Annotated[Objects, Field(min_length=1)]
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    include_reasoning: bool = True
    echo: bool = False


class TextOptions(_Hints):
    place = "text."
    verbosity: Hint = None
    format: Format | None = None


class ResponsesBody(Conversational):
    input: str | Objects
    instructions: str | None = None
    max_output_tokens: MaxTokens | None = None
    text: TextOptions = TextOptions()
    include: Texts = []
    top_logprobs: Alternatives = 0
    truncation: Literal["auto", "disabled"] = "disabled"


class OutputConfig(_Hints):
    place = "output_config."
    effort: str | int | None = None
    format: Format | None = None


class MessagesBody(Conversational):
    messages: Annotated[Objects, Field(min_length=1)]
    system: str | Annotated[list[Object | str], _FAIL_FAST] | None = None
    max_tokens: MaxTokens | None = None
    stop_sequences: Annotated[list[Stop], _FAIL_FAST] = []
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None
    context_management: Hint = None


class TokenizeBody(_Open):
    """With `messages`, the rest is read as a chat request."""

    model: str | None = None
    prompt: str | None = None
    messages: Objects | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: TokenIds
