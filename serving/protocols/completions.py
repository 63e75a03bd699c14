"""OpenAI's Completions: texts or token ids, continued as they are."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from tokenizers.decoders import DecodeStream

from flashjax.engine.output_processor import OutputDelta
from flashjax.engine.request import Request
from serving.errors import ApiError
from serving.protocols.base import DONE, RequestHandler, event, finite
from serving.protocols.sampling import sampling_params, schema_of
from serving.protocols.schemas import CompletionBody, Object
from serving.settings import MAX_SEQUENCES


class CompletionHandler(RequestHandler):
    Body, id_prefix = CompletionBody, "cmpl-"
    body: CompletionBody

    def prepare(self, body: CompletionBody) -> list[Request]:
        prompts: Any = body.prompt
        if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
            prompts = [prompts]
        if len(prompts) * body.n > MAX_SEQUENCES:
            raise ApiError(400, f"prompts times n is over {MAX_SEQUENCES}; send several requests")
        if not (body.max_tokens or body.echo):
            raise ApiError(400, "max_tokens can be 0 only with echo", "max_tokens")
        params = sampling_params(
            body,
            schema_of(body.response_format),
            n=body.n,
            max_tokens=body.max_tokens or None,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
        )
        requests, tokenizer = [], self.served.tokenizer
        for index, prompt in enumerate(prompts):
            is_text = isinstance(prompt, str)
            ids = self.served.encode(prompt, body.add_special_tokens) if is_text else prompt
            name = f"prompt {index}" if len(prompts) > 1 else "the prompt"
            requests += self.served.inputs.process(ids, params, name=name)
        if not body.max_tokens:
            requests = [dataclasses.replace(r, max_length=r.prompt_length) for r in requests]
        self._echoes = [
            prompt if isinstance(prompt, str) else tokenizer.decode(prompt, False)
            for prompt in (prompts if body.echo else ())
        ]
        self._offsets = [_Offsets(tokenizer) for _ in requests if body.logprobs is not None]
        return requests

    def events(self) -> Iterator[str]:
        options = self.body.stream_options
        for index, delta in self.deltas():
            choice = self._choice(index, delta)
            if choice["text"] or choice["logprobs"] or delta.finish_reason:
                counted = options.include_usage and options.continuous_usage_stats
                yield event(self._envelope([choice], counted))
        if self.ended:
            if options.include_usage:
                yield event(self._envelope([], counted=True))
            yield DONE

    def full_response(self) -> Object:
        return self._envelope([self._choice(*each) for each in self.deltas()], counted=True)

    def _envelope(self, choices: list[Object], counted: bool) -> Object:
        names = {"id": self.id, "object": "text_completion", "model": self.model}
        usage = self.usage(self.body.n) if counted else None
        return {**names, "created": self.created, "choices": choices, "usage": usage}

    def _choice(self, index: int, delta: OutputDelta) -> Object:
        echoes = self.body.echo and not delta.tokens.start
        text = self._echoes[index // self.body.n] + delta.text if echoes else delta.text
        logprobs = None if self.body.logprobs is None else self._logprobs(index, delta, echoes)
        reason = delta.finish_reason
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, index: int, delta: OutputDelta, echoes: bool) -> Object:
        state, own = self.states[index], slice(delta.tokens.start, delta.tokens.stop)
        ids = state.token_ids[own]
        rows: list[Any] = state.logprobs[own]
        if echoes:
            ids, rows = [*state.prompt_token_ids, *ids], [None, *state.prompt_logprobs, *rows]

        def by_text(row: dict[int, float]) -> dict[str, float]:
            return {self.served.token_text(token): finite(value) for token, value in row.items()}

        return {
            "tokens": list(map(self.served.token_text, ids)),
            "token_logprobs": [row and finite(row[i]) for i, row in zip(ids, rows, strict=True)],
            "top_logprobs": [row and by_text(row) for row in rows],
            "text_offset": list(map(self._offsets[index].next, ids)),
        }


class _Offsets:
    """Where each token starts in the text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._decoder, self._length = tokenizer, DecodeStream(), 0

    def next(self, token: int) -> int:
        start = self._length
        self._length += len(self._decoder.step(self._tokenizer, token) or "")
        return start
