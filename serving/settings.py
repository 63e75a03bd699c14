"""The server's configuration, and its limits on requests."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

MAX_N = 128
MAX_SEQUENCES = 2048  # Prompts times `n`, in one request.
MAX_PROMPT_LOGPROBS = 8_000_000  # Of all the sequences of a request.
MAX_STOPS, MAX_STOP_LENGTH = 64, 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class KVTransferConfig:
    role: Literal["prefill", "decode", "both"]
    key: bytes = dataclasses.field(repr=False)
    ip: str = "127.0.0.1"
    expiry_seconds: float = 60
    transport: Literal["jax", "nixl"] = "jax"


@dataclasses.dataclass(frozen=True, kw_only=True)
class HttpConfig:
    root_path: str = ""
    cors: Mapping[str, Any] | None = None  # Keywords for Starlette's middleware.
    tls: Mapping[str, Any] | None = None  # Keywords for uvicorn.
    has_openapi: bool = True
    uvicorn_log_level: str = "warning"
    logs_successes: bool = True
    quiet_paths: tuple[str, ...] = ()  # Beside the probes.
    traces_endpoint: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerConfig:
    names: tuple[str, ...]  # The served model names. The first is the default.
    api_keys: tuple[str, ...] = ()
    template_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    stop_in_reasoning: bool = True  # For requests that do not say.
    media_domains: tuple[str, ...] = ()
    profile_dir: Path | None = None
    kv_transfer: KVTransferConfig | None = None
    http: HttpConfig = HttpConfig()
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    seed: int | None = None  # Of the seeds of requests that bring none.
    generation_config: str = "vllm"  # Or auto, or a folder.
    generation_overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    return_tokens_as_token_ids: bool = False
    force_include_usage: bool = False

    max_images: int = 600
    max_body_bytes: int = 128 * 2**20
    max_queued_requests: int = 2048
    max_sequences_in_flight: int | None = None
    max_queued_tokens: int | None = None
    max_logprobs: int = 20  # -1 is no limit.
    step_timeout: float = 600
    stalled_reader_seconds: float = 15  # How long a shutdown waits for a client that does not read.
    keep_alive_seconds: float = 5
    log_seconds: float = 10  # Between lines of rates.
