import tarfile

import pytest
from conformance import DATA

from flashjax.checkpoint import quick_fingerprint as module
from flashjax.checkpoint.quick_fingerprint import quick_fingerprint
from flashjax.checkpoint.safetensors_format import Tensor
from flashjax.checkpoint.tensors import open_tensors


@pytest.fixture(autouse=True)
def every_checkpoint_is_large(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(module, "_WHOLE_CHECKPOINT", 0)


def test_a_conversion_is_the_same_model_and_another_config_is_not(tmp_path):
    with tarfile.open(DATA / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    configs = list(tmp_path.rglob("config.json"))
    one, other = (quick_fingerprint(path.parent) for path in configs)
    assert one.content == other.content
    assert one.files != other.files
    configs[0].write_text(configs[0].read_text().replace("{", '{"rope_theta": 5,', 1))
    assert quick_fingerprint(configs[0].parent).content != one.content


def test_a_large_checkpoint_is_sampled_once(checkpoint, monkeypatch):
    sizes, read = [], Tensor.read_into
    monkeypatch.setattr(
        Tensor, "read_into", lambda t, b, at: sizes.append(len(b)) or read(t, b, at)
    )
    before = quick_fingerprint(checkpoint)
    assert before.content == "308d8d0e95af8118"  # Stored results hold such hashes.
    tensors = open_tensors(checkpoint).values()
    largest = max(tensors, key=lambda tensor: tensor.spec.size)
    assert len(sizes) == len(tensors)
    assert max(sizes) <= 2**16 < largest.spec.size
    assert (quick_fingerprint(checkpoint), len(sizes)) == (before, len(tensors))

    data = bytearray(largest.path.read_bytes())
    data[largest.end - 1] ^= 1
    largest.path.write_bytes(data)
    assert quick_fingerprint(checkpoint).content != before.content
