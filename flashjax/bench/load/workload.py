"""Which requests a benchmark makes, and when."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class Workload:
    num_prompts: int
    input_len: int  # After the prefix.
    output_len: int
    _: dataclasses.KW_ONLY
    prefix_len: int = 0
    request_rate: float = math.inf
    max_concurrency: int | None = None
    seed: int = 0

    @property
    def prompt_len(self) -> int:
        return self.prefix_len + self.input_len

    @property
    def concurrency(self) -> int:
        return min(self.max_concurrency or self.num_prompts, self.num_prompts)

    @property
    def facts(self) -> dict[str, float | None]:
        rate = self.request_rate if math.isfinite(self.request_rate) else None  # JSON has no inf.
        return {"request_rate": rate, "max_concurrency": self.max_concurrency}

    def arrivals(self) -> list[float]:
        """Draw each request's arrival time, in seconds from the start, from a Poisson process.

        Given how many arrive in a span, their times are uniform in it. Drawn that way, even a short
        run has just the rate that was asked for.
        """
        import numpy as np  # Not at the top, since `--help` imports this module.

        span = self.num_prompts / self.request_rate
        inner = np.random.default_rng(self.seed).random(max(self.num_prompts - 2, 0))
        shares = [0.0, *np.sort(inner).tolist(), 1.0][: self.num_prompts]
        return [share * span for share in shares]

    def prompts(self, ids: range, seed: int | None) -> list[list[int]]:
        """Draw random token ids after a shared prefix. With no seed, they are new each time."""
        import numpy as np

        rng = np.random.default_rng(seed)
        prefix = rng.integers(ids.start, ids.stop, self.prefix_len).tolist()
        own = rng.integers(ids.start, ids.stop, (self.num_prompts, self.input_len)).tolist()
        return [prefix + each for each in own]
