"""The check that a Pallas kernel reads and writes only in range."""

import functools

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels.backend import Backend
from pallas_kernels.pallas_triton import indexing
from pallas_kernels.pallas_triton.launch import launch
from pallas_kernels.tuning import Tile

pytestmark = pytest.mark.usefixtures("checked_accesses")


def test_an_access_out_of_range_is_caught_unless_it_is_masked(checked_accesses):
    def kernel(x, out, end):
        lanes = indexing.block_range(1, 4, end)
        indexing.write(out, indexing.full_range(4), value=indexing.read(x, lanes))

    def run(end):
        out = jax.ShapeDtypeStruct((4,), jnp.float32)
        body, interpreter = functools.partial(kernel, end=end), Backend("pallas", "cpu")
        launch("test", body, [jnp.ones(6)], out, (1,), interpreter, Tile()).block_until_ready()
        jax.effects_barrier()

    if jax.default_backend() != "cpu":
        pytest.skip("only the interpreter is checked")
    run(end=6)
    assert not checked_accesses
    run(end=7)
    assert checked_accesses.pop() == (6,)
