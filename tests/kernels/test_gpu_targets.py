"""The kernels that only some GPUs take, interpreted with those GPUs' tiles."""

import dataclasses
import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_helpers import assert_agree, random_mxfp4, relative_error

from flashjax import FlashjaxError
from flashjax.options import Options
from flashjax.runtime import device
from pallas_kernels.defaults import backend_for
from pallas_kernels.formats import quantize_tiles
from pallas_kernels.matmul import matmuls
from pallas_kernels.moe import routed_experts
from pallas_kernels.moe.types import ExpertWeights
from pallas_kernels.split_k import SplitKPartials

pytestmark = pytest.mark.usefixtures("checked_accesses")


@pytest.fixture(
    params=["h100-pallas", "a100-pallas", "a100-triton", "b200-triton", "mi355x-triton"]
)
def target(request):
    name, kernels = request.param.split("-")
    if kernels == "triton":
        pytest.importorskip("triton")
    if jax.default_backend() != "cpu":
        pytest.skip("these stand in for a GPU")
    return dataclasses.replace(backend_for(name, kernels), platform="cpu")


def assert_matches_its_reference(function, backend, *operands):
    """Rounding to MXFP8 moves a result by more than the tolerance, so the reference rounds too."""
    actual, wanted, exact = (
        jax.jit(functools.partial(function, backend=each))(*operands)
        for each in (backend, backend.reference, backend.xla)
    )
    assert_agree(actual, wanted, "bfloat16")
    assert relative_error(actual, exact) < 0.1
    if backend.mxfp8_for:
        assert np.abs(actual - wanted).mean() < np.abs(actual - exact).mean() / 2


@pytest.mark.parametrize(
    ("tokens", "width"), [(1, 288), (5, 288), (140, 288), (2, 704), (140, 768)]
)
@pytest.mark.slow
@pytest.mark.exhaustive_if(tokens=[5, 2])
@pytest.mark.exhaustive_if(target=["a100-pallas", "a100-triton", "mi355x-triton"], tokens=140)
def test_experts(target, normal, tokens, width):
    """288 is the full checkpoint's width at TP 8, and those over 640 have another down kernel."""
    assert_experts_match(target, normal, tokens, width)


@pytest.mark.parametrize("target", ["rtx4090-pallas"], indirect=True)
@pytest.mark.slow
def test_experts_whose_input_is_too_large_for_shared_memory(target, normal):
    assert_experts_match(target, normal, 140, 576)


def assert_experts_match(target, normal, tokens, width):
    rng, shapes = np.random.default_rng(0), [(3, width, 256), (3, width, 256), (3, 256, width)]
    weights = ExpertWeights(*(random_mxfp4(rng, shape, -5)[0] for shape in shapes))
    topk_ids = np.argsort(rng.random((tokens, 3)), 1)[:, :2].astype(np.int32)
    operands = jnp.asarray(normal((tokens, 256)), "bfloat16"), topk_ids, normal((tokens, 2))
    experts = functools.partial(routed_experts, limit=2.5)
    assert_matches_its_reference(experts, target, *operands, weights)


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.slow
@pytest.mark.exhaustive_if(target=["h100-pallas", "a100-pallas", "a100-triton"], tokens=70)
def test_fp8_matmuls(target, normal, tokens):
    """Two weights in a launch, and their SwiGLU read from split-K partials."""
    shapes = (288, 608), (288, 608), (72, 288)
    weights = [jax.jit(quantize_tiles)(normal(shape) / shape[1] ** 0.5) for shape in shapes]

    def feed_forward(x, weights, backend):
        gate, up = matmuls(SplitKPartials.of(x), weights[:2], backend, jnp.float32)
        inner = SplitKPartials(gate.parts, x.dtype, up.parts, 1.5)
        return matmuls(inner, weights[2:], backend, jnp.float32)[0].value()

    x = jnp.asarray(normal((tokens, 608)), "bfloat16")
    assert_matches_its_reference(feed_forward, target, x, weights)


@pytest.fixture
def choose(monkeypatch):
    def backend(name, capability, installed=True, **options):
        client = SimpleNamespace(platform_version="rocm 7" if "AMD" in name else "cuda 13000")
        gpu = SimpleNamespace(client=client, device_kind=name, compute_capability=capability)
        monkeypatch.setattr(device.jax, "local_devices", lambda: [gpu])
        monkeypatch.setattr(device, "util", SimpleNamespace(find_spec=lambda _: installed or None))
        return device._gpu_backend(Options(**options))

    return backend


@pytest.mark.parametrize(
    ("name", "capability", "wanted", "experts"),
    [
        ("NVIDIA A100", "8.0", "a100", "pallas"),
        ("NVIDIA GeForce RTX 3090", "8.6", "rtx3090", "pallas"),
        ("NVIDIA L40S", "8.9", "rtx4090", "pallas"),
        ("NVIDIA H200", "9.0", "h100", "pallas"),
        ("NVIDIA B300", "10.3", "b200", "triton"),
        ("NVIDIA GeForce RTX 5090", "12.0", "rtx6000", "pallas"),
        ("NVIDIA GB10", "12.1", "gb10", "pallas"),
        ("AMD Instinct MI325X", "gfx942", "mi300x", "triton"),
        ("AMD Radeon Graphics", "gfx950", "mi355x", "triton"),
    ],
)
def test_auto_chooses_by_gpu_and_operation(choose, name, capability, wanted, experts):
    backend = choose(name, capability)
    assert (backend.target, backend.kernels_for("experts")) == (wanted, experts)
    assert backend.kernels_for("attention") == "pallas"
    assert not choose(name, capability, kernels="pallas").triton_for
    assert choose(name, capability, kernels="triton").kernels_for("matmul") == "triton"


def test_only_a_block_scaled_gpu_rounds_and_only_if_it_may(choose):
    assert choose("NVIDIA B200", "10.0").mxfp8_for == ("experts",)
    assert not choose("NVIDIA H100", "9.0", kernels="triton").mxfp8_for
    for options in {"activations": "full"}, {"dtype": "float32"}, {"kv_cache_dtype": "float32"}:
        assert not choose("NVIDIA B200", "10.0", kernels="triton", **options).mxfp8_for


def test_without_the_triton_extra(choose, caplog):
    assert choose("NVIDIA H100", "9.0", installed=False).kernels == "pallas"
    assert not caplog.text
    backend = choose("NVIDIA B200", "10.0", installed=False)
    assert (backend.kernels_for("experts"), backend.mxfp8_for) == ("pallas", ())
    assert "not the faster triton" in caplog.text
    with pytest.raises(FlashjaxError, match="its triton extra"):
        choose("NVIDIA B200", "10.0", installed=False, kernels="triton")


def test_a_gpu_before_ampere_gets_xla_and_is_told(choose, caplog):
    assert choose("Tesla T4", "7.5").kernels == "xla"
    assert "T4 has compute capability 7.5" in caplog.text
    with pytest.raises(FlashjaxError, match="set it to xla"):
        choose("Tesla T4", "7.5", kernels="pallas")
