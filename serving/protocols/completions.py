"""OpenAI's Completions: texts or token ids, continued as they are."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from flashjax.engine.output_processor import OutputDelta
from flashjax.engine.request import Request
from flashjax.engine.step import RankedLogprobs
from flashjax.inputs.detokenizer import TokenDecoder, Vocabulary, decode_pieces
from serving.errors import ApiError
from serving.protocols.base import DONE, RequestHandler, event
from serving.protocols.json_writer import Lazy, LazyText
from serving.protocols.logprobs import ROWS_AT_ONCE, LogprobsWriter, finite, likeliest
from serving.protocols.sampling import checked, prompt_logprobs_of, sampling_params
from serving.protocols.schemas import CompletionBody, Object
from serving.settings import MAX_SEQUENCES


class CompletionHandler(RequestHandler):
    Body, id_prefix = CompletionBody, "cmpl-"
    body: CompletionBody

    def prepare(self, body: CompletionBody) -> list[Request]:
        served, prompts = self.served, _as_list(body.prompt)
        if len(prompts) * body.n > MAX_SEQUENCES:
            raise ApiError(400, f"prompts times n is over {MAX_SEQUENCES}; send several requests")
        counts = [prompt_logprobs_of(body), body.logprobs if body.echo else None]
        scored = max((count for count in counts if count is not None), default=None)
        if not (body.max_tokens or body.echo or scored is not None):
            message = "max_tokens can be 0 only with echo or prompt_logprobs"
            raise ApiError(400, message, "max_tokens")
        params = sampling_params(
            *(served, body, body.response_format, body.max_tokens),
            n=body.n,
            logprobs=body.logprobs,
            prompt_logprobs=scored,
        )
        cuts = body.truncate_prompt_tokens is not None
        named = {
            f"prompt {index}" if len(prompts) > 1 else "the prompt": (
                served.inputs.encode(prompt, body.add_special_tokens, cuts)
                if isinstance(prompt, str)
                else prompt
            )
            for index, prompt in enumerate(prompts)
        }
        self._prompts = prompts
        self._writer = LogprobsWriter(served.vocabulary, body.return_tokens_as_token_ids)
        self._offsets = defaultdict[int, _Offsets](lambda: _Offsets(served.vocabulary))
        return checked(served.inputs.process_all(named, params), body.max_tokens)

    def events(self) -> Iterator[str]:
        body, options = self.body, self.body.stream_options
        per_token = body.logprobs is not None or body.return_token_ids
        for index, delta in self.deltas():
            if (
                delta.text
                or delta.finish_reason
                or per_token
                or (body.echo and not delta.tokens.start)
            ):
                counted = options.include_usage and options.continuous_usage_stats
                yield from event(self._envelope([self._choice(index, delta)], counted))
        if self.ended:
            if options.include_usage:
                yield from event(self._envelope([], counted=True))
            yield DONE

    def full_response(self) -> Object:
        choices = Lazy(itertools.starmap(self._choice, list(self.deltas())), batch=16)
        return self._envelope(choices, counted=True)

    def _envelope(self, choices: list[Object] | Lazy, counted: bool) -> Object:
        names = {"id": self.id, "object": "text_completion", "model": self.model}
        usage = self.usage(self.body.n) if counted else None
        return {**names, "created": self.created, "choices": choices, "usage": usage}

    def _choice(self, index: int, delta: OutputDelta) -> Object:
        body, state, is_first = self.body, self.states[index], not delta.tokens.start
        echoes = body.echo and is_first
        choice: Object = {
            "index": index,
            "text": LazyText(itertools.chain(self._echo(index), [delta.text]))
            if echoes
            else delta.text,
            "logprobs": None if body.logprobs is None else self._logprobs(index, delta, echoes),
            "finish_reason": delta.finish_reason,
        }
        if not body.stream:
            choice["prompt_logprobs"] = self._writer.prompt(state, body.prompt_logprobs)
        if body.return_token_ids:
            choice["prompt_token_ids"] = Lazy(state.prompt_token_ids) if is_first else None
            choice["token_ids"] = Lazy(map(state.token_ids.__getitem__, delta.tokens))
        return choice

    def _echo(self, index: int) -> Iterator[str]:
        prompt = self._prompts[index // self.body.n]
        if isinstance(prompt, str) and self.body.truncate_prompt_tokens is None:
            return iter([prompt])
        return decode_pieces(self.served.vocabulary, self.states[index].prompt_token_ids)

    def _logprobs(self, index: int, delta: OutputDelta, echoes: bool) -> Object:
        state, text_of = self.states[index], self._writer.token_text

        def ids() -> Iterator[int]:
            yield from state.prompt_token_ids if echoes else ()
            yield from map(state.token_ids.__getitem__, delta.tokens)

        def rows() -> Iterator[tuple[int, RankedLogprobs | None]]:
            before = itertools.chain([None], state.prompt_logprobs) if echoes else ()
            own = map(state.logprobs.__getitem__, delta.tokens)
            return zip(ids(), itertools.chain(before, own), strict=True)

        def by_text(token: int, row: RankedLogprobs) -> dict[str, float]:
            shown = token, *likeliest(row, self.body.logprobs or 0)
            return {text_of(each): finite(row[each]) for each in shown}

        return {
            "tokens": Lazy(map(text_of, ids())),
            "token_logprobs": Lazy((row and finite(row[i]) for i, row in rows()), 8 * ROWS_AT_ONCE),
            "top_logprobs": Lazy((row and by_text(i, row) for i, row in rows()), ROWS_AT_ONCE),
            "text_offset": Lazy(map(self._offsets[index].next, ids())),
        }


def _as_list(prompts: Any) -> list[Any]:
    is_one = isinstance(prompts, str) or not prompts or isinstance(prompts[0], int)
    return [prompts] if is_one else prompts


class _Offsets:
    """Where each token starts in the text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._decoder, self._length = TokenDecoder(vocabulary, skip_special_tokens=False), 0

    def next(self, token: int) -> int:
        start = self._length
        self._length += len(self._decoder.step(token))
        return start
