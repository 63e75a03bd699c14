"""A checkpoint's size, by component."""

from collections import Counter

from flashjax.checkpoint.manifest import weights_of
from flashjax.model.transformer import Transformer
from flashjax.planning.flops import active, parameters_in
from flashjax.utils.table import text_table

_KINDS = {"I8": "Experts", "F8_E4M3": "Dense FP8", "F8_E8M0": "Scales"}


def size_table(model: Transformer) -> str:
    sizes, parameters, tensors = Counter[str](), Counter[str](), Counter[str]()
    for weight in weights_of(model):
        kind = _KINDS.get(weight.spec.dtype, "BF16 and F32")
        if weight.names[0].endswith("engram.embed.weight"):
            kind = "Engram tables"
        for row in kind, "Total":
            sizes[row] += weight.size
            parameters[row] += len(weight.names) * parameters_in(weight)
            tensors[row] += len(weight.names)
    unit, scale = ("GiB", 2**30) if sizes["Total"] >= 2**30 else ("MiB", 2**20)
    rows = [["Component", "Tensors", "Parameters", "Bytes", unit]]
    for row in "Experts", "Engram tables", "Dense FP8", "BF16 and F32", "Scales", "Total":
        counts = (f"{count[row]:,}" for count in (tensors, parameters, sizes))
        rows.append([row, *counts, f"{sizes[row] / scale:.1f}"])
    prompt, output, _ = active(model)
    unit, scale = ("B", 10**9) if output >= 10**9 else ("M", 10**6)
    return (
        f"{text_table(rows)}\nActive: {prompt / scale:.1f}{unit} parameters for a prompt token, "
        f"{output / scale:.1f}{unit} for an output token"
    )
