"""--kv-transfer-config, and the handles of the two transports."""

import base64
import importlib.util
import json
import sys

import pytest

from flashjax import FlashjaxError
from serving.kv_transfer.flags import KVTransferFlags
from serving.kv_transfer.handles import Handle, Signer

EXTRA = "kv_connector_extra_config"
needs_nixl = pytest.mark.skipif(not importlib.util.find_spec("nixl_cu13"), reason="it needs NIXL")


def flags_with(config, **flags):
    text = json.dumps({"kv_connector": "NixlConnector", "kv_role": "kv_both"} | config)
    return KVTransferFlags(kv_transfer_config=text, kv_transfer_key="key", **flags)


@needs_nixl
@pytest.mark.parametrize(
    ("config", "flag", "role"),
    [
        ({}, None, "both"),
        ({}, "prefill", "prefill"),
        ({"kv_role": None}, "decode", "decode"),
        ({"kv_role": "kv_producer", EXTRA: {"backends": ["UCX"]}}, None, "prefill"),
        ({"kv_role": "kv_consumer", "kv_connector": "NixlPullConnector"}, "decode", "decode"),
    ],
)
def test_the_config_chooses_nixl_and_a_role(config, flag, role):
    flags = flags_with(config, kv_role=flag)
    settings = flags.kv_transfer("127.0.0.1")
    assert (settings.transport, settings.role) == ("nixl", role)
    loads_drafter = flags.options({"num_speculative_tokens": 0})["num_speculative_tokens"] is None
    assert loads_drafter == (role == "prefill")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"kv_connector": "LMCacheConnectorV1"}, "must be NixlConnector"),
        ({"kv_connector": None}, "must be NixlConnector"),
        ({"kv_role": ["kv_both"]}, "must be kv_both, kv_producer or kv_consumer"),
        ({"kv_role": "kv_producer"}, "--kv-role is decode, but"),
        ({"kv_rol": "kv_both"}, "did you mean kv_role"),
        ({EXTRA: {"backend": ["UCX"]}}, "did you mean backends"),
        ({EXTRA: {"backends": ["LIBFABRIC"]}}, "the only NIXL back end"),
        ({EXTRA: []}, "must be a JSON object"),
        ({"kv_load_failure_policy": "retry"}, "must be recompute or fail"),
    ],
)
def test_a_bad_config_is_refused(config, message):
    with pytest.raises(FlashjaxError, match=message):
        flags_with(config, kv_role="decode").options({})


@needs_nixl
def test_keys_for_vllms_insides_get_one_notice(caplog):
    config = {"engine_id": "a", "kv_load_failure_policy": "fail", EXTRA: {"num_threads": 4}}
    flags = flags_with(config)
    flags.options({})
    flags.kv_transfer("127.0.0.1")
    ignored, policy = caplog.messages
    assert ignored.endswith("are ignored: engine_id, num_threads")
    assert "always recomputed" in policy


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl_cu13", None)
    with pytest.raises(FlashjaxError, match="--extra nixl"):
        flags_with({}).kv_transfer("127.0.0.1")


@needs_nixl
def test_vllms_side_channel_host_is_the_default_address_for_nixl(monkeypatch):
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.2")
    assert flags_with({}).kv_transfer("127.0.0.1").ip == "127.0.0.2"
    assert flags_with({}, kv_ip="127.0.0.3").kv_transfer("127.0.0.1").ip == "127.0.0.3"
    settings = KVTransferFlags(kv_role="decode", kv_transfer_key="key").kv_transfer("127.0.0.1")
    assert (settings.transport, settings.ip) == ("jax", "127.0.0.1")


def test_only_nixls_handles_have_a_new_version():
    """An earlier release reads version 1, and counts any other as mismatched."""
    signer, fields = Signer(b"key"), ["127.0.0.1:1", "nonce", 2.5, "model", "prompts", [3], [4]]
    for transport, claims in ("jax", [1, *fields]), ("nixl", [2, *fields, "nixl"]):
        signed = signer.sign(handle := Handle(*fields, transport))
        assert json.loads(base64.urlsafe_b64decode(signed.split(".")[0])) == claims
        assert signer.verify(signed) == handle
