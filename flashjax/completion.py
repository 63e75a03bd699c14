"""What a request returns."""

import dataclasses
from typing import Any, Literal

type FinishReason = Literal["stop", "length", "tool_calls", "abort"]
type Logprobs = dict[int, float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    """The reply. From `chat`, the answer alone, without reasoning or tool calls."""

    token_ids: list[int]
    """Every generated token, the one that ended the reply included."""

    finish_reason: FinishReason
    prompt_tokens: int

    reasoning: str | None = None
    """From `chat` with thinking on."""

    tool_calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """From `chat`, in OpenAI's form."""

    logprobs: list[Logprobs] | None = None
    """`{token_id: logprob}` for each generated token, before penalties and temperature."""

    prompt_logprobs: list[Logprobs | None] | None = None
    """The same for each token of the prompt. Nothing predicts the first, so it has None."""

    cached_tokens: int = 0
    """Tokens of the prompt that were not run again."""

    drafted_tokens: int = 0
    """Drafts that were verified."""

    accepted_tokens: int = 0
    """Drafts that became part of the reply."""
