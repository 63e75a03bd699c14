"""The flags of prefill/decode disaggregation. Nothing here imports JAX."""

import dataclasses
import importlib.util
import ipaddress
import os
import socket
from typing import Any, Literal

from flashjax.errors import FlashjaxError, explaining, is_number, require
from flashjax.options import Options
from flashjax.utils.log import logger
from serving.kv_transfer.handles import key_of_this_user
from serving.kv_transfer.vllm_config import Role, read_vllm_config
from serving.settings import KVTransferConfig

_KEY_VARIABLE = "FLASHJAX_KV_TRANSFER_KEY"
_HOST_VARIABLE = "VLLM_NIXL_SIDE_CHANNEL_HOST"
_DAY = 86_400


@dataclasses.dataclass(frozen=True, kw_only=True)
class KVTransferFlags:
    kv_role: Literal["prefill", "decode"] | None = None
    """This worker's role behind vllm-router --vllm-pd-disaggregation."""

    kv_transfer_config: str | None = None
    """vLLM's JSON, which chooses NIXL as the transport:
    {"kv_connector": "NixlConnector", "kv_role": "kv_both"}."""

    kv_transfer_key: str | None = None
    """Signs KV transfers; the same on every worker, and required off loopback.
    FLASHJAX_KV_TRANSFER_KEY sets it too."""

    kv_ip: str | None = None
    """The address at which other workers reach this one. By default, that of --host."""

    kv_transfer_expiry: float = KVTransferConfig.expiry_seconds
    """Seconds for which a prefill worker holds a KV cache that nobody has pulled."""

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        """A worker with both roles keeps its options, since a drafter would change its decoding."""
        if self._role() != "prefill" or Options(**given).wants_drafter:
            return given
        logger.info("a prefill worker loads the drafter anyway, to transfer its KV cache too")
        return given | {"speculative_method": "dspark", "num_speculative_tokens": None}

    def kv_transfer(self, listening: str) -> KVTransferConfig | None:
        """The KV connector's config, for a server that listens on this address."""
        if (role := self._role()) is None:
            if self != KVTransferFlags():
                raise FlashjaxError(
                    "--kv-ip and the --kv-transfer flags need --kv-role or --kv-transfer-config; "
                    "add one"
                )
            return None
        transport, host = self._transport(), self.kv_ip
        if transport == "nixl":
            host = host or os.environ.get(_HOST_VARIABLE)
        seconds = self.kv_transfer_expiry
        holds = is_number(seconds) and 0 < seconds <= _DAY
        require(holds, "--kv-transfer-expiry", seconds, f"above 0 and at most {_DAY}")
        require(self.kv_transfer_key != "", "--kv-transfer-key", "", "text that is not empty")
        key = os.fsencode(self.kv_transfer_key or os.environ.get(_KEY_VARIABLE, ""))
        ip = _own_address(host or listening)
        if not key and not (is_loopback(listening) and is_loopback(ip)):
            raise FlashjaxError(
                "off loopback, KV transfers must be signed; give every worker the same "
                f"--kv-transfer-key or {_KEY_VARIABLE}"
            )
        if is_loopback(ip) and not is_loopback(listening):
            logger.warning("only workers on this machine can reach %s; set --kv-ip", ip)
        key = key or key_of_this_user()
        return KVTransferConfig(
            role=role, key=key, ip=ip, expiry_seconds=seconds, transport=transport
        )

    def _role(self) -> Role | None:
        if self.kv_transfer_config is None:
            return self.kv_role
        return read_vllm_config(self.kv_transfer_config, self.kv_role).role

    def _transport(self) -> Literal["jax", "nixl"]:
        """The chosen transport, which is checked here as the model has not been loaded yet."""
        if self.kv_transfer_config is None:
            listed = os.environ.get("JAX_PLATFORMS") or "cpu"
            require("cpu" in listed, "JAX_PLATFORMS", listed, "unset or include cpu, for --kv-role")
            return "jax"
        if importlib.util.find_spec("nixl_cu13") is None:
            raise FlashjaxError(
                "NixlConnector needs NIXL, which is for Linux; add --extra nixl to `uv run`, run "
                "`pip install --no-deps nixl-cu13`, or use --kv-role in place of the JSON"
            )
        for notice in read_vllm_config(self.kv_transfer_config, self.kv_role).notices:
            logger.info("%s", notice)
        return "nixl"


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _own_address(host: str) -> str:
    """An address of this machine that other workers can connect to, unlike 0.0.0.0."""
    fix = "set --kv-ip to an address of this machine"
    with explaining(f"the KV connector cannot listen on {host}", fix, OSError, UnicodeError):
        name = socket.gethostname() if host in ("0.0.0.0", "::") else host
        family, *_, (ip, *_) = socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)[0]
        socket.create_server((ip, 0), family=family).close()
    return str(ip)
