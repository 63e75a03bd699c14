"""vLLM's --kv-transfer-config, which chooses NIXL and a role."""

from typing import Any, Literal, NamedTuple

from flashjax.errors import FlashjaxError, require, require_known
from serving.flag_values import json_object

type Role = Literal["prefill", "decode", "both"]

_FLAG, _EXTRA, _POLICY = (
    "--kv-transfer-config",
    "kv_connector_extra_config",
    "kv_load_failure_policy",
)
_CONNECTORS = "NixlConnector", "NixlPullConnector"
_ROLES: dict[str, Role] = {"kv_both": "both", "kv_producer": "prefill", "kv_consumer": "decode"}
_READ = "kv_connector", "kv_role", _EXTRA, _POLICY
# These tune vLLM's insides. Some are from its earlier releases, whose launch lines are still about.
_IGNORED = (
    "enable_kv_checksum",
    "enable_permute_local_kv",
    "engine_id",
    "kv_buffer_device",
    "kv_buffer_size",
    "kv_connector_module_path",
    "kv_ip",
    "kv_parallel_size",
    "kv_port",
    "kv_rank",
)
_IGNORED_EXTRA = (
    "bidirectional_kv_xfer",
    "decoder_kv_blocks_ttl",
    "enforce_handshake_compat",
    "engine_ttl",
    "kv_lease_duration",
    "kv_recompute_threshold",
    "mamba_checkpoint_backoff",
    "num_threads",
    "push_registration_timeout",
    "transfer_mode",
    "ucx_backend_params",
)


class VllmConfig(NamedTuple):
    role: Role
    notices: list[str]


def read_vllm_config(text: str, flag_role: Role | None) -> VllmConfig:
    """`flag_role` is --kv-role, which may stand in for the key kv_role, or narrow kv_both."""
    config = json_object(_FLAG, text)
    require_known(f"{_FLAG} key", config, _READ + _IGNORED)
    connector = config.get("kv_connector")
    wanted = "NixlConnector; for JAX's transport, use --kv-role alone"
    require(connector in _CONNECTORS, f"kv_connector in {_FLAG}", connector, wanted)

    extra = config.get(_EXTRA, {})
    require(isinstance(extra, dict), _EXTRA, extra, "a JSON object")
    require_known(f"{_EXTRA} key", extra, ("backends", *_IGNORED_EXTRA))
    backends = extra.get("backends", ["UCX"])
    wanted = '["UCX"], the only NIXL back end that flashjax uses'
    require(backends == ["UCX"], f"backends in {_EXTRA}", backends, wanted)
    policy = config.get(_POLICY, "recompute")
    require(policy in ("recompute", "fail"), _POLICY, policy, "recompute or fail")

    notices = []
    ignored = [key for key in config if key in _IGNORED]
    if ignored := ignored + [key for key in extra if key in _IGNORED_EXTRA]:
        names = ", ".join(ignored)
        notices.append(f"these keys of {_FLAG} have no meaning here, and are ignored: {names}")
    if policy == "fail":
        notices.append(f"{_POLICY} is fail, but a prompt whose transfer fails is always recomputed")
    return VllmConfig(_role(config.get("kv_role"), flag_role), notices)


def _role(name: Any, flag_role: Role | None) -> Role:
    if name is None and flag_role:
        return flag_role
    wanted = "kv_both, kv_producer or kv_consumer"
    require(isinstance(name, str) and name in _ROLES, f"kv_role in {_FLAG}", name, wanted)
    if flag_role and _ROLES[name] not in (flag_role, "both"):
        raise FlashjaxError(f"--kv-role is {flag_role}, but {_FLAG} says {name}; drop one of them")
    return flag_role or _ROLES[name]
