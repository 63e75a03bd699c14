"""A server's sampling defaults, from `generation_config.json` and its overrides."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from flashjax.checkpoint.config_file import read_json
from flashjax.errors import FlashjaxError, require_integer, require_known
from flashjax.sampling_params import SamplingParams
from flashjax.utils.log import logger
from serving.settings import ServerConfig

_FILE, _MAX_TOKENS = "generation_config.json", "max_new_tokens"
_FIX = f"set --generation-config to auto, vllm or a folder with a valid {_FILE}"
_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "skip_special_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
# vLLM does not use these either, and overrides are often a whole file's content.
_UNUSED = "do_sample", "bos_token_id", "eos_token_id", "pad_token_id", "transformers_version"


class GenerationConfig(NamedTuple):
    fields: Mapping[str, Any]  # For requests that leave them out.
    default_max_tokens: int | None
    max_tokens_limit: int | None

    @classmethod
    def read(cls, settings: ServerConfig, checkpoint: Path | None) -> Self:
        """As in vLLM, `max_new_tokens` is a limit, but only a default if it is the checkpoint's."""
        source, overrides = settings.generation_config, settings.generation_overrides
        known = (*_FIELDS, _MAX_TOKENS, *_UNUSED, "_from_model_config")
        require_known("key of --override-generation-config", overrides, known)
        content = {}
        if source == "auto" and checkpoint and (checkpoint / _FILE).exists():
            content = read_json(checkpoint / _FILE, _FIX)
        elif source not in ("auto", "vllm"):
            path = Path(os.path.expanduser(source))
            content = read_json(path if os.path.isfile(path) else path / _FILE, _FIX)
        content |= overrides
        fields = {name: content[name] for name in _FIELDS if content.get(name) is not None}
        try:
            SamplingParams(**fields)
            require_integer(_MAX_TOKENS, most := content.get(_MAX_TOKENS), 1, optional=True)
        except FlashjaxError as error:
            raise FlashjaxError(f"in the generation config, {error}") from None
        return cls(
            fields, most, None if source == "auto" and _MAX_TOKENS not in overrides else most
        )

    def max_tokens(self, asked: int | None) -> int | None:
        most = asked or self.default_max_tokens
        return min(filter(None, (most, self.max_tokens_limit)), default=None)

    @property
    def changes(self) -> dict[str, Any]:
        """What differs from having no generation config."""
        plain = SamplingParams()
        changes = {k: v for k, v in self.fields.items() if (v or 0) != (getattr(plain, k) or 0)}
        return changes | ({_MAX_TOKENS: most} if (most := self.default_max_tokens) else {})


def log_defaults(settings: ServerConfig, checkpoint: Path | None, flag_was_given: bool) -> None:
    """vLLM reads the checkpoint's file by default, so leaving it unread gets a notice."""
    if changes := GenerationConfig.read(settings, checkpoint).changes:
        logger.info("the sampling defaults are %s", json.dumps(changes))
    if not flag_was_given and checkpoint and (checkpoint / _FILE).exists():
        logger.info("the checkpoint's %s is not used; --generation-config auto uses it", _FILE)
