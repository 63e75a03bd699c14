"""The kernels compile for real GPUs at the release's shapes. This shows nothing of their speed."""

import functools

import jax
import pytest
from jax import ShapeDtypeStruct as Abstract

from flashjax.cache.layout import CacheLayout
from flashjax.config import RELEASE
from flashjax.model.moe import RoutedExperts
from pallas_kernels.experts import gpu as experts
from pallas_kernels.indexer import gpu as indexer
from pallas_kernels.indexer.common import PagedKeys, Queries
from pallas_kernels.indexer.select import FIRST_SPAN, TILE_ROWS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("target", ["h100", "b200", "mi300x", "mi355x"]),
]


def check(function, *arguments, target, dtype, names):
    from pallas_kernels.offline import compile_offline  # Needs the `offline` dependency group.

    reports = compile_offline(function, *arguments, target=target)
    assert [report.name for report in reports] == names
    for report in reports:
        assert report.fits
        assert report.spill_bytes == 0
        # NVIDIA's matrix instructions cannot keep all of a float32.
        assert report.matrix_instructions or dtype == "float32"


@pytest.mark.parametrize(("tokens", "dtype"), [(1, "bfloat16"), (4096, "bfloat16"), (8, "float32")])
def test_expert_kernels(target, tokens, dtype):
    choices = (tokens, RELEASE.num_experts_per_tok)
    check(
        functools.partial(experts.packed_experts, limit=RELEASE.swiglu_limit, interpret=False),
        Abstract((tokens, RELEASE.hidden_size), dtype),
        Abstract(choices, "int32"),
        Abstract(choices, "float32"),
        RoutedExperts(RELEASE).weights,
        target=target,
        dtype=dtype,
        names=["experts_swiglu", "experts_down"],
    )


@pytest.mark.parametrize("form", ["scan", "candidates"])
@pytest.mark.parametrize(
    ("rows", "dtype", "pages"),
    # A million pages take the keys past 4 GiB, where offsets are 64 bits wide.
    [(1, "bfloat16", 1_100_000), (TILE_ROWS, "bfloat16", 600_000), (8, "float32", 20_000)],
)
def test_indexer_kernels(target, form, rows, dtype, pages):
    cache = CacheLayout(RELEASE, dtype != "float32", 64, pages, 256, 2**20).abstract()
    keys = PagedKeys(cache.pages[20].index_keys, cache.page_table)
    queries = Queries(
        Abstract((rows, RELEASE.index_n_heads, RELEASE.index_head_dim), dtype),
        Abstract((rows, RELEASE.index_n_heads), "float32"),
        Abstract((rows,), "int32"),
        Abstract((rows,), "int32"),
        Abstract((rows, RELEASE.candidate_topk_blocks), "int32") if form == "candidates" else None,
    )
    check(
        functools.partial(
            indexer.score, span=FIRST_SPAN, block_size=RELEASE.candidate_block_size, interpret=False
        ),
        queries,
        jax.tree.map(lambda array: Abstract(array.shape[1:], array.dtype), keys),
        Abstract((), "int32"),
        target=target,
        dtype=dtype,
        names=[f"indexer_{form}"],
    )
