"""The flags of `flashjax serve`, and what vLLM's mean here. Nothing here imports JAX."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from flashjax.cli.flags import OptionFlags
from flashjax.errors import FlashjaxError, explaining, require, require_integer, require_known
from flashjax.options import Options
from flashjax.utils.log import logger
from serving.settings import ServerConfig

Several = Annotated[tuple[str, ...], Parameter(consume_multiple=True)]
_KEY_VARIABLES = ("FLASHJAX_API_KEY", "VLLM_API_KEY")
_TEMPLATE_SETTINGS = ("thinking", "enable_thinking", "reasoning_effort")
_SPECULATIVE_OPTIONS = {
    "method": "speculative_method",
    "num_speculative_tokens": "num_speculative_tokens",
    "enable_adaptive_verification": "adaptive_verification",
    "adaptive_verification": "adaptive_verification",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerFlags:
    host: str = "127.0.0.1"
    """The address to listen on."""

    port: int = 8000
    """The port; 0 takes a free one."""

    served_model_name: Several = ()
    """The names that requests may give. By default, MODEL as it was typed."""

    api_key: Several = ()
    """Require one of these keys. FLASHJAX_API_KEY or VLLM_API_KEY sets one too."""

    default_chat_template_kwargs: str = "{}"
    """JSON with thinking or reasoning_effort, for requests that do not say."""

    stop_in_reasoning: bool = ServerConfig.stop_in_reasoning
    """Whether stop strings apply while the model thinks, for requests that do not say."""

    limit_mm_per_prompt: str = "{}"
    """JSON: {"image": 600} is the most images in a request."""

    allowed_media_domains: Several = ()
    """The hosts that image URLs are fetched from. By default, none."""

    profile_dir: Path | None = None
    """Turns on /start_profile and /stop_profile, which write here."""

    max_body_mb: int = ServerConfig.max_body_bytes // 2**20
    """The largest request."""

    max_queued_requests: int = ServerConfig.max_queued_requests
    """With this many waiting, a request gets 429."""

    step_timeout: float = ServerConfig.step_timeout
    """Seconds after which a step counts as hung."""

    shutdown_timeout: int | None = None
    """Seconds that SIGTERM waits for running requests. By default, until they end."""

    def settings(self, model: str) -> ServerConfig:
        from flashjax.inputs.chat import check_effort

        for name in "max_body_mb", "max_queued_requests":
            require_integer(_flag(name), getattr(self, name), 1)
        require_integer("--shutdown-timeout", self.shutdown_timeout, 0, optional=True)
        require(self.step_timeout > 0, "--step-timeout", self.step_timeout, "above 0")
        require(all(self.api_key), "--api-key", "", "text that is not empty")
        if any(map(os.path.isdir, self.api_key[1:])):
            raise FlashjaxError("--api-key has taken a folder for a key; name the model first")
        defaults = _json(self, "default_chat_template_kwargs")
        require_known("chat template setting", defaults, _TEMPLATE_SETTINGS)
        for name in defaults.keys() & _TEMPLATE_SETTINGS[:2]:
            require(isinstance(defaults[name], bool), name, defaults[name], "true or false")
        check_effort(defaults.get("reasoning_effort"))
        images = _json(self, "limit_mm_per_prompt").get("image", ServerConfig.max_images)
        if isinstance(images, dict):
            images = images.get("count", ServerConfig.max_images)
        require_integer("the image limit", images, 0)
        from_environment = tuple(filter(None, map(os.environ.get, _KEY_VARIABLES)))
        return ServerConfig(
            names=self.served_model_name or (model,),
            api_keys=self.api_key or from_environment,
            template_defaults=defaults,
            stop_in_reasoning=self.stop_in_reasoning,
            media_domains=self.allowed_media_domains,
            profile_dir=self.profile_dir,
            max_images=images,
            max_body_bytes=self.max_body_mb * 2**20,
            max_queued_requests=self.max_queued_requests,
            step_timeout=self.step_timeout,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServeOptions(OptionFlags):
    kv_cache_dtype: Literal["packed", "float32", "fp8", "auto"] = "packed"  # type: ignore[assignment]
    """packed (also fp8 and auto) is the KV cache that the model was trained with."""

    warmup: bool = True
    """Compile every batch bucket before /health turns 200."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class VllmFlags:
    swa_bounded_replay: bool | None = None
    """The same as --decoder-replay bounded; its negation is exact."""

    speculative_config: str = "{}"
    """JSON with method, num_speculative_tokens and enable_adaptive_verification."""

    engram_config: str = "{}"
    """JSON: cpu_offload true is --engram host, and false is device."""

    def options(self, given: ServeOptions) -> dict[str, Any]:
        options = dataclasses.asdict(given)
        if given.kv_cache_dtype in ("fp8", "auto"):
            options["kv_cache_dtype"] = "packed"
        if self.swa_bounded_replay is not None:
            options["decoder_replay"] = "bounded" if self.swa_bounded_replay else "exact"
        speculative, engram = _json(self, "speculative_config"), _json(self, "engram_config")
        if speculative.get("model"):
            raise FlashjaxError('a separate draft model is not supported; remove "model"')
        for key in speculative.keys() & _SPECULATIVE_OPTIONS:
            options[_SPECULATIVE_OPTIONS[key]] = speculative.pop(key)
        if (offload := engram.pop("cpu_offload", None)) is not None:
            require(isinstance(offload, bool), "cpu_offload", offload, "true or false")
            options["engram"] = "host" if offload else "device"
        for flag, rest in ("--speculative-config", speculative), ("--engram-config", engram):
            if rest:
                logger.info("in %s, these have no meaning here: %s", flag, ", ".join(rest))
        Options.from_keywords(options)
        return options


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnusedFlags:
    """vLLM needs these, and flashjax has no use for them."""

    tokenizer_mode: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    enable_auto_tool_choice: bool | None = None
    max_cudagraph_capture_size: str | None = None
    compilation_config: Annotated[str | None, Parameter(alias="-cc")] = None
    attention_config: str | None = None
    kernel_config: str | None = None
    moe_backend: str | None = None
    trust_remote_code: bool | None = None
    enable_tokenizer_info_endpoint: bool | None = None
    enable_prompt_tokens_details: bool | None = None

    def give_notice(self) -> None:
        if given := [_flag(name) for name, value in vars(self).items() if value is not None]:
            logger.info("these flags have no meaning here, and are ignored: %s", ", ".join(given))


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _json(flags: object, name: str) -> dict[str, Any]:
    with explaining(f"{_flag(name)} is not JSON", "fix it", ValueError):
        content = json.loads(text := getattr(flags, name))
    require(isinstance(content, dict), _flag(name), text, "a JSON object")
    return content
