"""Logprobs in the forms of OpenAI and vLLM. They are made as they are written."""

from collections.abc import Iterable

from flashjax.engine.output_processor import RequestState
from flashjax.engine.step import RankedLogprobs
from flashjax.inputs.detokenizer import Vocabulary
from serving.protocols.json_writer import Lazy
from serving.protocols.schemas import Object

ROWS_AT_ONCE = 32


class LogprobsWriter:
    def __init__(self, vocabulary: Vocabulary, as_token_ids: bool = False) -> None:
        self._bytes_of, self._as_token_ids = vocabulary.token_bytes, as_token_ids

    def token_text(self, token: int) -> str:
        """Part of a character is spelt as OpenAI does, so that no two tokens share a text."""
        if self._as_token_ids:
            return f"token_id:{token}"
        try:
            return (raw := self._bytes_of(token)).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def content(self, state: RequestState, positions: Iterable[int], count: int) -> Lazy:
        """For these tokens of a reply, as in Chat Completions and Responses."""

        def entry(position: int) -> Object:
            row, token = state.logprobs[position], state.token_ids[position]
            top = [self._entry(each, row) for each in likeliest(row, count)]
            return self._entry(token, row) | {"top_logprobs": top}

        return Lazy(map(entry, positions), ROWS_AT_ONCE)

    def prompt(self, state: RequestState, count: int | None) -> Lazy | None:
        """vLLM's `prompt_logprobs`. Nothing predicts the first token, so it has null."""

        def entries(position: int) -> Object | None:
            if not position:
                return None
            row, own = state.prompt_logprobs[position - 1], state.prompt_token_ids[position]
            ranks = {token: rank for rank, token in enumerate(likeliest(row, count or 0), 1)}
            return {
                str(token): {
                    "logprob": finite(row[token]),
                    "rank": rank,
                    "decoded_token": self._text(token),
                }
                for token, rank in ({own: row.rank} | ranks).items()
            }

        scored = count is not None and state.params.prompt_logprobs is not None
        return Lazy(map(entries, range(state.prompt_length)), ROWS_AT_ONCE) if scored else None

    def _entry(self, token: int, row: RankedLogprobs) -> Object:
        text = self.token_text(token) if self._as_token_ids else self._text(token)
        return {"token": text, "logprob": finite(row[token]), "bytes": list(self._bytes_of(token))}

    def _text(self, token: int) -> str:
        return self._bytes_of(token).decode(errors="replace")


def likeliest(row: RankedLogprobs, count: int) -> list[int]:
    return sorted(row, key=row.__getitem__, reverse=True)[:count]


def finite(logprob: float) -> float:
    """Clamp a logprob, as JSON has no infinity and no NaN."""
    return logprob if logprob > -9999 else -9999.0
