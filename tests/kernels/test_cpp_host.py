"""The C++ experts on threads of their own, against the reference."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from pallas_kernels.cpp import library
from pallas_kernels.formats import MXFP4
from pallas_kernels.moe import host
from pallas_kernels.moe.reference import float_experts
from pallas_kernels.moe.types import ExpertWeights

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a compiler")
# Large enough to be shared between threads, and with rows that two or three nodes do not divide.
EXPERTS, TOP_K, HIDDEN, WIDTH, LIMIT = 60, 3, 416, 352, 2.0


@pytest.fixture(scope="module")
def stacks():
    rng, shapes = np.random.default_rng(0), [(WIDTH, HIDDEN)] * 2 + [(HIDDEN, WIDTH)]
    floats = (rng.standard_normal((EXPERTS, *shape), np.float32) / 20 for shape in shapes)
    return jax.tree.map(np.asarray, ExpertWeights(*map(jax.jit(MXFP4.quantize), floats)))


@pytest.fixture
def experts_on(stacks, monkeypatch):
    def make(nodes, on_disk=False, most_threads=None):
        """Made-up nodes, each with two threads. The system has a node 0, and no node 999."""
        cpu = host.usable_cpus()[0][0]
        monkeypatch.setattr(host, "usable_cpus", lambda: [(cpu, n) for n in nodes for _ in "ab"])
        parts = jax.tree.leaves(stacks)
        addresses = np.array([[a[i].ctypes.data for a in parts] for i in range(EXPERTS)], np.uint64)
        layer = host.HostLayer(addresses, TOP_K, HIDDEN, WIDTH, LIMIT)
        return host.HostExperts({7: layer}, stacks, library.fastest(True), on_disk, most_threads)

    return make


def rows_and_sums(stacks, tokens):
    rng = np.random.default_rng(tokens)
    x, gates = rng.standard_normal((tokens, HIDDEN), "f4"), rng.random((tokens, TOP_K), "f4")
    ids = (rng.random((tokens, EXPERTS + 9)).argsort(1)[:, :TOP_K] - 9).astype(np.int32)
    floats = ExpertWeights(*(MXFP4.dequantize(stack, np.float32) for stack in stacks))
    rows = np.hstack([x.view(np.int32), ids, gates.view(np.int32)])
    return rows, float_experts(x, (ids, gates), floats, LIMIT)


@pytest.mark.parametrize("tokens", [1, 90])
def test_the_sum_is_the_same_on_any_nodes_and_from_disk(experts_on, stacks, tokens):
    rows, wanted = rows_and_sums(stacks, tokens)
    alone = experts_on([0]).run(7, rows)
    np.testing.assert_allclose(alone, wanted, atol=1e-5)
    for nodes, on_disk in ([0], True), ([0, 1], False), ([0, 1, 2], True), (range(8), False):
        np.testing.assert_array_equal(experts_on(nodes, on_disk).run(7, rows), alone)


def test_threads_may_share_it_and_it_gathers_each_experts_bytes(experts_on, stacks):
    experts, (rows, _) = experts_on([0, 1], on_disk=True), rows_and_sums(stacks, 1)
    wanted = experts.run(7, rows)

    def use(seed):
        ids = np.random.default_rng(seed).choice(EXPERTS, seed % 4, replace=False).tolist()
        for own, whole in zip(
            *map(jax.tree.leaves, (experts.gather(7, ids, 3), stacks)), strict=True
        ):
            assert own.shape == (3, *whole.shape[1:])
            np.testing.assert_array_equal(own[: len(ids)], whole[ids])
        np.testing.assert_array_equal(experts.run(7, rows), wanted)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(use, range(40)))


def test_a_quota_limits_the_threads_of_every_node(experts_on):
    for most, wanted in (None, (6, 3)), (3, (3, 3)), (1, (1, 1)), (9, (6, 3)):
        experts = experts_on([0, 1, 2], most_threads=most)
        assert (experts.num_threads, experts.num_nodes) == wanted


def test_bad_ids_and_shapes_are_refused(experts_on, stacks):
    experts, (rows, _) = experts_on([0]), rows_and_sums(stacks, 1)
    rows[0, HIDDEN] = EXPERTS
    for call, cause in [
        (lambda: experts.run(7, rows), "out of range"),
        (lambda: experts.run(7, rows[:, 1:]), "not this layer's"),
        (lambda: experts.gather(7, [-1], 1), "out of range"),
        (lambda: experts.gather(7, [0, 1], 1), "do not fit"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux moves pages")
def test_pages_that_cannot_reach_their_node_are_counted(experts_on, stacks):
    node = host.usable_cpus()[0][1]
    if experts_on([node]).place(7):
        pytest.skip("this container may not move pages")
    size = sum(array.nbytes for array in jax.tree.leaves(stacks))
    assert experts_on([node, 999]).place(7) == pytest.approx(size / 2, rel=0.1)


def test_cpus_are_grouped_by_node(tmp_path, monkeypatch):
    for cpu in range(12):
        (tmp_path / f"cpu{cpu}/node{cpu % 2 * 10}").mkdir(parents=True)
    monkeypatch.setattr(host, "_CPUS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 2, 10, 11, 40}, raising=False)
    assert host.usable_cpus() == [(2, 0), (10, 0), (40, 0), (1, 10), (11, 10)]
