"""The loaded model, as the protocols see it."""

import contextlib
import random
from collections.abc import Callable

from PIL import Image

from flashjax.engine.core import Engine
from flashjax.errors import FlashjaxError
from flashjax.sampling_params import SamplingParams
from serving.errors import ApiError
from serving.generation_config import GenerationConfig
from serving.protocols.schemas import TemplateKeywords
from serving.settings import ServerConfig

type LoadEngine = Callable[[], Engine]


class ServedModel:
    """The engine, tokenizer, chat template and settings. Handlers call it from any thread."""

    def __init__(self, engine: Engine, settings: ServerConfig) -> None:
        self.engine, self.settings, self.inputs = engine, settings, engine.input_processor
        self.template, self.tokenizer = engine.chat_template, self.inputs.tokenizer
        self.template_defaults = TemplateKeywords.read(dict(settings.template_defaults))
        self.generation_config = GenerationConfig.read(settings, engine.checkpoint_folder)
        self.seeds = None if settings.seed is None else random.Random(settings.seed)
        self.vocabulary = self.inputs.vocabulary
        self.end_of_thinking = self.inputs.grammars.end_think

    def name_for(self, asked: str | None) -> str:
        names = self.settings.names
        if asked and asked not in names:
            message = f"there is no model {asked[:200]!r}; this server has {', '.join(names)}"
            raise ApiError(404, message, "model", "model_not_found")
        return asked or names[0]


def warm_up_inputs(engine: Engine) -> None:
    """The first grammar, chat and image each build something slow, with the GIL held."""
    Image.init()
    with contextlib.suppress(FlashjaxError):  # A tokenizer may lack the chat tokens.
        engine.input_processor.process([0], SamplingParams(json_schema={}))
        engine.chat_template.render([{"role": "user", "content": "Hello"}])
