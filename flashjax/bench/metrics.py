"""Latencies, throughput and goodput, computed from the times at which tokens arrived."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flashjax.errors import require

type Row = dict[str, Any]
"""One result, as `--json` prints it."""

type Targets = Mapping[str, float]
"""The latency SLOs in milliseconds, by metric."""

_PERCENTILES = 50, 90, 99
_TARGETED = "ttft", "tpot", "e2el"


@dataclasses.dataclass
class RequestResult:
    """The timings and token counts of one request. Times are in seconds, on any one clock."""

    sent: float
    ended: float = math.nan  # When the reply finished, or failed.
    # When tokens arrived. Speculative decoding brings several at once, and so may a server.
    deliveries: list[float] = dataclasses.field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None

    def milliseconds(self) -> dict[str, list[float]]:
        first, last, later = self.deliveries[0], self.ended, self.output_tokens - 1
        seconds = {
            "ttft": [first - self.sent],
            "tpot": [(last - first) / later] if later else [],
            "itl": [after - before for before, after in itertools.pairwise(self.deliveries)],
            "e2el": [last - self.sent],
        }
        return {name: [1000 * value for value in values] for name, values in seconds.items()}

    def slo_ratio(self, targets: Targets) -> float:
        """The request's worst latency as a multiple of its SLO: at most 1 if it meets them all."""
        if self.error:
            return math.inf
        taken = self.milliseconds()
        return max((ms / most for name, most in targets.items() for ms in taken[name]), default=0)


def parse_targets(pairs: Iterable[str]) -> Targets:
    targets: dict[str, float] = {}
    for pair in pairs:
        name, _, number = pair.partition(":")
        try:
            most = float(number)
        except ValueError:
            most = math.nan
        holds = name in _TARGETED and 0 < most < math.inf
        require(holds, "--goodput", pair, "ttft:MS, tpot:MS or e2el:MS, with MS above 0")
        require(name not in targets, "--goodput", pair, f"the only target for {name}")
        targets[name] = most
    return targets


def latencies(results: Iterable[RequestResult]) -> Row:
    """Summarize the latencies of successful requests. A metric with no samples is None."""
    each = [result.milliseconds() for result in results if not result.error]
    return {
        f"{name}_ms": _distribution([value for taken in each for value in taken[name]])
        for name in ("ttft", "tpot", "itl", "e2el")
    }


def summarize(results: Sequence[RequestResult], targets: Targets) -> Row:
    """Summarize a run. A failed request takes up time, gives no tokens and misses every SLO."""
    answered = [result for result in results if not result.error]
    seconds = max(t.ended for t in results) - min(t.sent for t in results)
    prompt = sum(result.prompt_tokens for result in answered)
    output = sum(result.output_tokens for result in answered)
    good = sum(result.slo_ratio(targets) <= 1 for result in results)
    return {
        "completed": len(answered),
        "failed": len(results) - len(answered),
        "errors": dict(Counter(result.error for result in results if result.error)),
        "duration_s": seconds,
        "peak_concurrency": peak_concurrency(answered),
        "prompt_tokens": prompt,
        "cached_tokens": sum(result.cached_tokens for result in answered),
        "output_tokens": output,
        "requests_per_s": len(answered) / seconds,
        "output_tokens_per_s": output / seconds,
        "total_tokens_per_s": (prompt + output) / seconds,
        "good_requests": good if targets else None,
        "goodput_per_s": good / seconds if targets else None,
        **latencies(results),
    }


def peak_concurrency(results: Sequence[RequestResult]) -> int:
    """Count the most requests in flight. One that starts as another ends does not overlap it."""
    changes = sorted([(t.sent, 1) for t in results] + [(t.ended, -1) for t in results])
    return max(itertools.accumulate(change for _, change in changes), default=0)


def _distribution(values: Sequence[float]) -> dict[str, float] | None:
    import numpy as np  # Not at the top, since `--help` imports this module.

    if not values:
        return None
    percentiles = {f"p{rank}": float(np.percentile(values, rank)) for rank in _PERCENTILES}
    return {"mean": float(np.mean(values)), **percentiles}
