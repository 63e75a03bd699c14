"""The flags of `flashjax serve` for its API and its engine. Nothing here imports JAX."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from flashjax.cli.flags import OptionFlags
from flashjax.errors import FlashjaxError, require, require_integer, require_known
from flashjax.options import DEMO, HUB_ID
from serving.flag_values import json_object
from serving.settings import ServerConfig

Several = Annotated[tuple[str, ...], Parameter(consume_multiple=True)]
_CacheDtype = Literal["packed", "float32", "auto", "fp8", "fp8_e4m3", "fp8_ds_mla"]
_KEY_VARIABLES = ("FLASHJAX_API_KEY", "VLLM_API_KEY")
_TEMPLATE_SETTINGS = ("thinking", "enable_thinking", "reasoning_effort")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerFlags:
    served_model_name: Several = ()
    """The names that requests may give. By default, MODEL as it was typed."""

    api_key: Several = ()
    """Require one of these keys. FLASHJAX_API_KEY or VLLM_API_KEY sets one too."""

    default_chat_template_kwargs: str = "{}"
    """JSON with thinking or reasoning_effort, for requests that do not say."""

    stop_in_reasoning: bool = ServerConfig.stop_in_reasoning
    """Whether stop strings apply while the model thinks, for requests that do not say."""

    generation_config: str | None = None
    """Where sampling defaults come from: auto is the checkpoint's generation_config.json, vllm is
    nowhere, and anything else is a folder with that file. By default, nowhere."""

    override_generation_config: str = "{}"
    """JSON with sampling defaults, such as temperature. max_new_tokens is a limit."""

    seed: int | None = None
    """Requests with no seed draw theirs from this one, as they arrive. By default, at random."""

    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    """With priority, a request with a lower `priority` is admitted first and preempted last."""

    max_logprobs: int = ServerConfig.max_logprobs
    """The most alternatives for a token; -1 for no limit."""

    return_tokens_as_token_ids: bool = False
    """Spell tokens in logprobs as token_id:5, for requests that do not say."""

    enable_force_include_usage: bool = False
    """Put usage in every chunk of a Completions or Chat Completions stream."""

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

    max_num_queued_reqs: int | None = None
    """The most sequences that are waiting or running. Past it, a request gets 503."""

    max_num_queued_tokens: int | None = None
    """With this many tokens in prompts that have no reply yet, a request gets 503."""

    disable_log_stats: bool = False
    """Do not log the line of rates."""

    step_timeout: float = ServerConfig.step_timeout
    """Seconds after which a step counts as hung, and /live and /health fail."""

    shutdown_timeout: int | None = None
    """Seconds that SIGTERM waits for running requests. By default, until they end."""

    def settings(self, model: str) -> ServerConfig:
        from flashjax.inputs.chat import check_effort

        for name in "max_body_mb", "max_queued_requests":
            require_integer(_flag(name), getattr(self, name), 1)
        require_integer("--shutdown-timeout", self.shutdown_timeout, 0, optional=True)
        for name in "max_num_queued_reqs", "max_num_queued_tokens":
            require_integer(_flag(name), getattr(self, name), 1, optional=True)
        require_integer("--max-logprobs", self.max_logprobs, -1)
        require_integer("--seed", self.seed, 0, optional=True)
        require(self.step_timeout > 0, "--step-timeout", self.step_timeout, "above 0")
        require(all(self.api_key), "--api-key", "", "text that is not empty")
        if any(map(os.path.isdir, self.api_key[1:])):
            raise FlashjaxError("--api-key has taken a folder for a key; name the model first")
        if model == DEMO and any(map(HUB_ID.fullmatch, self.api_key[1:])):
            raise FlashjaxError("--api-key has taken a Hub id for a key; name the model first")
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
            max_sequences_in_flight=self.max_num_queued_reqs,
            max_queued_tokens=self.max_num_queued_tokens,
            max_logprobs=self.max_logprobs,
            step_timeout=self.step_timeout,
            scheduling_policy=self.scheduling_policy,
            seed=self.seed,
            generation_config=self.generation_config or "vllm",
            generation_overrides=_json(self, "override_generation_config"),
            return_tokens_as_token_ids=self.return_tokens_as_token_ids,
            force_include_usage=self.enable_force_include_usage,
            log_seconds=math.inf if self.disable_log_stats else ServerConfig.log_seconds,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServeOptions(OptionFlags):
    kv_cache_dtype: _CacheDtype = "packed"  # type: ignore[assignment]
    """packed is the KV cache that the model was trained with. vLLM's names all mean that."""

    warmup: bool = True
    """Compile every batch bucket before /health turns 200."""


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _json(flags: object, name: str) -> dict[str, Any]:
    return json_object(_flag(name), getattr(flags, name))
