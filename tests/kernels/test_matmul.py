"""The dense matmul: every back end against float64 NumPy, and split-K against XLA."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from kernel_helpers import assert_agree, both, relative_error

from pallas_kernels.backend import Backend
from pallas_kernels.formats import QuantizedArray, quantize_tiles
from pallas_kernels.matmul import matmul, matmuls
from pallas_kernels.split_k import SplitKPartials

pytestmark = pytest.mark.usefixtures("checked_accesses")


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize(("kind", "groups"), [("fp8", 1), ("fp8", 4), ("bfloat16", 1)])
@pytest.mark.slow_if(backend=["pallas", "triton"], tokens=5)
@pytest.mark.slow_if(backend="xla", tokens=1)
@pytest.mark.slow_if(backend=["pallas", "triton", "xla"], groups=4)
@pytest.mark.slow_if(backend="triton")
@pytest.mark.exhaustive_if(backend="triton", kind="fp8")
def test_dense_matmul(tokens, kind, groups, backend):
    """Large enough to take the CPU's own forms, in several blocks."""
    rng, out, inner = np.random.default_rng(0), 4096, 1280
    weight = rng.standard_normal((out, inner)).astype(ml_dtypes.bfloat16)
    values = weight.astype(float)
    if kind == "fp8":
        scale = rng.integers(120, 128, (out // 32, inner // 32), np.uint8)
        elements = weight.astype(ml_dtypes.float8_e4m3fn)
        values = elements.astype(float) * np.kron(2.0 ** (scale - 127.0), np.ones((32, 32)))
        weight = QuantizedArray(elements.view(np.uint8), scale)
    x = rng.standard_normal((tokens, groups, inner), np.float32)
    wanted = np.einsum("tgi,goi->tgo", x, values.reshape(groups, -1, inner)).reshape(tokens, -1)
    actual = jax.jit(functools.partial(matmul, backend=backend))(x, weight)
    assert relative_error(actual, wanted) < 1e-5

    # XLA's form for a GPU. On a CPU, `scaled_dot` is JAX's own expansion of it.
    as_on_gpu = jax.jit(matmul, static_argnums=2)
    actual = as_on_gpu(jnp.asarray(x, jnp.bfloat16), weight, Backend("xla", "gpu"))
    assert relative_error(actual, wanted) < 1e-2


@pytest.mark.parametrize(
    ("tokens", "dtype"), [(3, "bfloat16"), (40, "bfloat16"), (130, "bfloat16"), (5, "float32")]
)
@pytest.mark.slow
def test_fp8_matmuls_in_a_chain(gpu_kernels, normal, tokens, dtype):
    """Two weights in a launch, their SwiGLU read from split-K partials, then a grouped matmul."""
    shapes = (96, 608), (96, 608), (3 * 40, 96), (3 * 50, 40)
    weights = [jax.jit(quantize_tiles)(normal(shape) / shape[1] ** 0.5) for shape in shapes]

    def chain(x, weights, backend):
        gate, up = matmuls(SplitKPartials.of(x), weights[:2], backend, jnp.float32)
        (down,) = matmuls(
            SplitKPartials(gate.parts, dtype, up.parts, 1.5), weights[2:3], backend, dtype
        )
        assert len(gate.parts) > 1 or backend.kernels == "xla"
        return matmuls(down, weights[3:], backend, jnp.float32)[0].value()

    x = jnp.asarray(normal((tokens, 608)), dtype)
    assert_agree(*both(chain, gpu_kernels, x, weights), dtype)
