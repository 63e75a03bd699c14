"""The routed experts' two matmuls in `humming-kernels`, for `gpu.py` to time beside ours.

It needs PyTorch, and so a process of its own. It was written for version 0.1.21, and has not run.
Sorting the tokens, the SwiGLU and the weighted sum are left out, though our time includes them.
"""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

_MXFP4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
_ROUTINGS = 16  # So that one token's experts are not in the GPU's cache when their turn comes.
_REPLAYS = 5


def measure(experts: int, top_k: int, hidden: int, width: int, tokens: int) -> dict[str, Any]:
    torch = importlib.import_module("torch")
    gate_and_up, down = _layer(experts, 2 * width, hidden), _layer(experts, hidden, width)
    calls = []
    for _ in range(_ROUTINGS):
        topk_ids = torch.rand(tokens, experts, device="cuda").topk(top_k).indices.int()
        calls += [_call(gate_and_up, topk_ids, top_k), _call(down, topk_ids, 1)]
    return {"ms": _milliseconds(calls) / _ROUTINGS}


@functools.cache
def _layer(experts: int, out: int, inner: int) -> Any:
    torch, layers = map(importlib.import_module, ("torch", "humming.layer"))
    layer = layers.HummingLayer(
        out, inner, dict(_MXFP4), num_experts=experts, torch_dtype=torch.bfloat16
    ).cuda()
    layer.weight.view(torch.uint8).random_(256)
    layer.weight_scale.view(torch.uint8).random_(118, 121)
    layer.transform()
    return layer


def _call(layer: Any, topk_ids: Any, top_k: int) -> Callable[[], Any]:
    """Each row of the input serves `top_k` (token, expert) pairs."""
    torch, tune, data = map(
        importlib.import_module, ("torch", "humming.tune", "humming.testing.data")
    )
    pairs = topk_ids.numel()
    tuning = tune.get_heuristics_config(layer.humming_config, pairs, gemm_type="indexed")
    *_, sorted_ids, expert_ids, padded = data.generate_moe_tensors(
        topk_ids, layer.num_experts, "indexed", tuning["block_shape"][0]
    )
    return functools.partial(
        layer,
        torch.randn(pairs // top_k, layer.shape_k, dtype=torch.bfloat16, device="cuda"),
        sorted_ids=sorted_ids,
        expert_ids=expert_ids,
        num_tokens_padded=padded,
        top_k=top_k,
        compute_config={"gemm_type": "indexed"},
        tuning_config=tuning,
    )


def _milliseconds(calls: list[Callable[[], Any]]) -> float:
    """For all the calls, as a CUDA graph, which hides Python's dispatch."""
    cuda = importlib.import_module("torch").cuda
    for call in calls:  # This compiles.
        call()
    with cuda.graph(graph := cuda.CUDAGraph()):
        for call in calls:
            call()
    best = math.inf
    for _ in range(_REPLAYS):
        start, end = (cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        best = min(best, start.elapsed_time(end))
    return best
