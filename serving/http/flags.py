"""The flags for listening, TLS, CORS, logs and traces. Nothing here imports JAX."""

import dataclasses
import importlib.util
import os
import re
import ssl
from pathlib import Path
from typing import Any, Literal, get_args

from flashjax.errors import FlashjaxError, explaining, require, require_known
from serving.flag_values import json_object, json_value
from serving.flags import Several
from serving.settings import HttpConfig

_Level = Literal["notset", "debug", "info", "warning", "error", "critical"]
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+")


@dataclasses.dataclass(frozen=True, kw_only=True)
class HttpFlags:
    host: str = "127.0.0.1"
    """The address to listen on."""

    port: int = 8000
    """The port; 0 takes a free one."""

    uds: Path | None = None
    """A Unix socket to listen on, in place of --host and --port."""

    root_path: str = ""
    """The prefix under which a proxy serves the routes. They answer with it and without it."""

    ssl_certfile: Path | None = None
    """Serve HTTPS with this PEM certificate chain."""

    ssl_keyfile: Path | None = None
    """Its private key, unless that is in the same file."""

    ssl_ca_certs: Path | None = None
    """The authorities that sign clients' certificates."""

    ssl_cert_reqs: Literal[0, 1, 2] = 0
    """A client's certificate is not asked for (0), is optional (1), or is required (2)."""

    ssl_ciphers: str | None = None
    """An OpenSSL cipher list, for TLS 1.2."""

    allowed_origins: Several = ()
    """For CORS: the origins whose pages may call the server, or a JSON list. By default, none."""

    allowed_methods: Several = ("*",)
    """For CORS."""

    allowed_headers: Several = ("*",)
    """For CORS."""

    allow_credentials: bool = False
    """For CORS."""

    disable_fastapi_docs: bool = False
    """Do not serve /openapi.json."""

    log_format: Literal["text", "json"] | None = None
    """By default, text. json writes an object on each line."""

    log_level: _Level | None = None
    """The least severe lines that are logged: by default, info. Refusals are warnings."""

    logging_config: str = "{}"
    """vLLM's JSON: formatter is --log-format, and log_level is --log-level."""

    uvicorn_log_level: Literal["trace", "debug", "info", "warning", "error", "critical"] = "warning"
    """As --log-level, for uvicorn's own lines."""

    enable_log_requests: bool = True
    """Log a line for each request that succeeds. The others always have one."""

    disable_uvicorn_access_log: bool = False
    """The same as --no-enable-log-requests."""

    disable_access_log_for_endpoints: str = ""
    """Paths that are never logged, with commas between them. Probes never are."""

    otlp_traces_endpoint: str | None = None
    """Send a span for each request to this OpenTelemetry collector. It needs the otel extra."""

    def log_format_and_level(self) -> tuple[str, str]:
        config = json_object("--logging-config", self.logging_config)
        require_known("key of --logging-config", config, ("formatter", "log_level"))
        format = self.log_format or str(config.get("formatter", "text"))
        level = self.log_level or str(config.get("log_level", "info")).lower()
        require_known("log format", [format], ("text", "json"))
        require_known("log level", [level], get_args(_Level))
        return format, "debug" if level == "notset" else level

    def config(self) -> HttpConfig:
        root = "/".join(["", *filter(None, self.root_path.split("/"))])
        require(not re.search(r"[\s?#:%]", root), "--root-path", self.root_path, "like /llm")
        if self.otlp_traces_endpoint:
            _require_opentelemetry()
        quiet = self.disable_access_log_for_endpoints.replace(",", " ").split()
        return HttpConfig(
            root_path=root,
            cors=self._cors(),
            tls=self._tls(),
            has_openapi=not self.disable_fastapi_docs,
            uvicorn_log_level=self.uvicorn_log_level,
            logs_successes=self.enable_log_requests and not self.disable_uvicorn_access_log,
            quiet_paths=tuple(quiet),
            traces_endpoint=self.otlp_traces_endpoint or None,
        )

    def _cors(self) -> dict[str, Any] | None:
        # A browser sends an origin in lower case, with no slash at its end.
        origins = [each.rstrip("/").lower() for each in _items("origins", self.allowed_origins)]
        for origin in origins:
            holds = _ORIGIN.fullmatch(origin)
            require(holds, "--allowed-origins", origin, "* or like https://example.org")
        methods = [each.upper() for each in _items("methods", self.allowed_methods)]
        rules = {"allow_methods": methods, "allow_headers": _items("headers", self.allowed_headers)}
        cors = {"allow_origins": origins, "allow_credentials": self.allow_credentials, **rules}
        return cors if origins else None

    def _tls(self) -> dict[str, Any] | None:
        """The files are tried now, so that a wrong one is named before the model loads."""
        given = {k: value for k, value in vars(self).items() if k.startswith("ssl_") and value}
        if not given:
            return None
        if not self.ssl_certfile:
            raise FlashjaxError("the other --ssl flags need --ssl-certfile; add it")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise FlashjaxError("--ssl-cert-reqs needs --ssl-ca-certs to check clients by; add it")
        for name, path in given.items():
            if isinstance(path, Path):
                require(os.path.exists(path), f"--{name.replace('_', '-')}", str(path), "a file")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        fix = "give a PEM certificate, and its own key with no passphrase"
        with explaining("cannot use --ssl-certfile and --ssl-keyfile", fix, OSError):
            context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile, password="")
        if self.ssl_ca_certs:
            with explaining("cannot use --ssl-ca-certs", "give PEM certificates", OSError):
                context.load_verify_locations(self.ssl_ca_certs)
        if self.ssl_ciphers:
            with explaining("cannot use --ssl-ciphers", "see `openssl ciphers`", OSError):
                context.set_ciphers(self.ssl_ciphers)
        return {name: str(v) if isinstance(v, Path) else v for name, v in given.items()}


def _items(kind: str, texts: tuple[str, ...]) -> list[str]:
    flag, items = f"--allowed-{kind}", list[Any]()
    for text in texts:
        items += json_value(flag, text) if text.lstrip().startswith("[") else text.split(",")
    require(all(isinstance(item, str) for item in items), flag, items, "a list of strings")
    return [item.strip() for item in items if item.strip()]


def _require_opentelemetry() -> None:
    try:
        found = all(
            map(importlib.util.find_spec, ("opentelemetry.sdk", "opentelemetry.exporter.otlp"))
        )
    except ModuleNotFoundError:
        found = False
    if not found:
        raise FlashjaxError("--otlp-traces-endpoint needs OpenTelemetry; install flashjax[otel]")
