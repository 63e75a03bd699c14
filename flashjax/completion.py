"""What a request returns."""

import dataclasses
from typing import TYPE_CHECKING, Any, Literal

from flashjax.utils.notebook import html_table

if TYPE_CHECKING:
    import numpy as np
    from jaxtyping import Int32

type FinishReason = Literal["stop", "length", "tool_calls", "abort"]
type Logprobs = dict[int, float]


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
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
    """Prompt tokens that hit the prefix cache, and were not run again."""

    drafted_tokens: int = 0
    """Draft tokens that speculative decoding verified."""

    accepted_tokens: int = 0
    """Draft tokens that became part of the reply."""

    prompt_token_ids: list[int] = dataclasses.field(default_factory=list, compare=False)
    """The prompt as the model saw it."""

    routed_experts: 'Int32[np.ndarray, "tokens layers top_k"] | None' = dataclasses.field(
        default=None, compare=False
    )
    """With `return_routed_experts`, for the prompt's and the reply's tokens but the last."""

    def __repr__(self) -> str:
        """Leaves out the token ids and logprobs, which can run to millions of numbers."""
        return f"Completion({', '.join(f'{k}={value!r}' for k, value in self._shown().items())})"

    def _repr_html_(self) -> str:
        return html_table(self._shown())

    def _shown(self) -> dict[str, Any]:
        shown = {"text": self.text, "finish_reason": self.finish_reason}
        counts = ("prompt_tokens", "cached_tokens", "drafted_tokens", "accepted_tokens")
        extras = {name: getattr(self, name) for name in ("reasoning", "tool_calls", *counts)}
        extras["len(token_ids)"] = len(self.token_ids)
        return shown | {name: value for name, value in extras.items() if value}
