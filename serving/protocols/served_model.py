"""The loaded model, as the protocols see it."""

import contextlib
import functools
import json
import re
from collections.abc import Callable
from typing import Any

import deepseek_recipe as recipe
from PIL import Image

from flashjax.engine.core import Engine
from flashjax.errors import FlashjaxError
from flashjax.inputs.tokenizer import encode, token_bytes
from flashjax.sampling_params import SamplingParams
from serving.errors import ApiError
from serving.protocols.schemas import TemplateKeywords
from serving.settings import ServerConfig

type LoadEngine = Callable[[], Engine]

_SURROGATE = re.compile("[\ud800-\udfff]")


class ServedModel:
    """The engine, tokenizer, chat template and settings. Handlers call it from any thread."""

    def __init__(self, engine: Engine, settings: ServerConfig) -> None:
        self.engine, self.settings, self.inputs = engine, settings, engine.input_processor
        self.template, self.tokenizer = engine.chat_template, self.inputs.tokenizer
        self.template_defaults = TemplateKeywords.read(dict(settings.template_defaults))
        self.end_of_thinking = self.tokenizer.token_to_id("</think>")
        added = self.tokenizer.get_added_tokens_decoder()
        self.token_bytes = functools.cache(lambda id: token_bytes(self.tokenizer, id, id in added))

    def name_for(self, asked: str | None) -> str:
        names = self.settings.names
        if asked and asked not in names:
            message = f"there is no model {asked[:200]!r}; this server has {', '.join(names)}"
            raise ApiError(404, message, "model", "model_not_found")
        return asked or names[0]

    def encode(self, text: str, add_special: bool) -> list[int]:
        return encode(self.tokenizer, text, add_special, self.inputs.most_tokenized)

    def convert(self, protocol: Any, given: dict[str, Any]) -> recipe.ConversationRequest:
        """Convert a request, replacing lone surrogates: agents cut text inside an emoji."""
        text = json.dumps(given, ensure_ascii=False)
        patched, count = _SURROGATE.subn("\ufffd", text)
        return self.template.convert(protocol, json.loads(patched) if count else given)

    def token_text(self, token: int) -> str:
        """Part of a character is spelt as OpenAI does, so that no two tokens share a text."""
        try:
            return (raw := self.token_bytes(token)).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def warm_up_inputs(engine: Engine) -> None:
    """The first grammar, chat and image each build something slow, with the GIL held."""
    Image.init()
    with contextlib.suppress(FlashjaxError):  # A tokenizer may lack the chat tokens.
        engine.input_processor.process([0], SamplingParams(json_schema={}))
        engine.chat_template.render([{"role": "user", "content": "Hello"}])
