"""Count the instructions that `flashjax plan` estimates speed from, and print them as JSON.

    uv run --isolated --group offline python benchmarks/aot/instructions.py [TARGET ...]

`pallas_kernels/instruction_counts.py` has the results. Run this again when a kernel changes.
"""

import json
import sys

from flashjax.bench.kernels.aot import Job, compile_kernels
from flashjax.config import RELEASE
from pallas_kernels.gpus import GPUS
from pallas_kernels.instruction_counts import Counts
from pallas_kernels.offline.devices import start_on_cpu

_FEW, _MOST_UNSPLIT, _MANY = 8, 224, 4096  # Tokens in a step, at TP 8.


def count(target: str) -> Counts:
    def kernels(operation: str, tokens: int) -> list[tuple[str, float]]:
        job = Job(RELEASE, (operation,), RELEASE.max_position_embeddings)
        rows = (row for row in compile_kernels(job, [target], [8], [tokens]) if row["default"])
        return [(row["op"], row["instructions_per_weight"] or 0) for row in rows]

    def most(operation: str, tokens: int) -> float:
        return max(each for _, each in kernels(operation, tokens))

    def total(launches: list[tuple[str, float]]) -> int:
        return round(sum(each for _, each in launches))

    # The launches for a short context come first, and those for a long one start as they do.
    prompt, listed = kernels("indexer", _MANY), kernels("indexer-candidates", _MANY)
    scan = [name for name, _ in prompt].index("indexer_scan")
    last_scoring = max(i for i, (name, _) in enumerate(listed) if name == "indexer_candidates")
    return Counts(
        dense=(most("fp8-queries", _FEW), most("fp8-queries", _MANY)),
        experts=(most("experts", _FEW), most("experts", _MANY)),
        attention=(round(most("attention", _MOST_UNSPLIT)), round(most("attention", _MANY))),
        hyper_connection=total(kernels("seam", _MANY)),
        first_keys=total(prompt[:scan]),
        later_keys=total([each for each in prompt[scan:] if each[0] != "indexer_mixed"]),
        own_keys=total(listed[last_scoring:]),
    )


if __name__ == "__main__":
    start_on_cpu()
    print(json.dumps({target: count(target) for target in sys.argv[1:] or GPUS}))
