"""The names and buckets of the metrics that each data-parallel rank has."""

from collections.abc import Callable, Sequence
from typing import Any

from prometheus_client import Counter, Gauge, Histogram

# vLLM's buckets, as its dashboards and alerts name their bounds.
_REQUEST_SECONDS = (
    *(0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60),
    *(120, 240, 480, 960, 1920, 7680),
)
_TTFT_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
    *(20, 40, 80, 160, 640, 2560),
)
_ITL_SECONDS = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
    *(20, 40, 80),
)
_STEP_TOKENS = 1, *(2**power for power in range(3, 15))
_CHOICES = 1, 2, 5, 10, 20
_TOKENS = [step * 10**power for power in range(10) for step in (1, 2, 5)]  # Up to max_model_len.
_FINISH_REASONS = "stop", "length", "abort"


class RankMetrics:
    """The metrics of one data-parallel rank, which vLLM calls an engine."""

    def __init__(self, family: Callable[..., Any], max_model_len: int) -> None:
        def gauge(name: str, about: str) -> Any:
            return family(Gauge, f"vllm:{name}", about)()

        def counter(name: str, about: str, *labels: str) -> Any:
            """With labels, the result is a function from their values to the counter."""
            by_labels = family(Counter, f"vllm:{name}", about, *labels)
            return by_labels if labels else by_labels()

        def histogram(name: str, about: str, buckets: Sequence[float] = ()) -> Any:
            lengths = [bound for bound in _TOKENS if bound <= max_model_len]
            buckets = buckets or (_REQUEST_SECONDS if name.endswith("seconds") else lengths)
            return family(Histogram, f"vllm:{name}", about, buckets=buckets)()

        self.running = gauge("num_requests_running", "Sequences that hold a slot.")
        self.waiting = gauge("num_requests_waiting", "Sequences that wait for a slot.")
        self.usage = gauge("kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.")
        self.preemptions = counter("num_preemptions", "Preemptions of running sequences.")
        self.prompt = counter("prompt_tokens", "Prompt tokens processed.")
        self.generated = counter("generation_tokens", "Tokens generated.")
        self.queries = counter("prefix_cache_queries", "Tokens looked up in the prefix cache.")
        self.hits = counter("prefix_cache_hits", "Tokens found on the device.")
        self.external_queries = counter(
            "external_prefix_cache_queries", "Tokens sought in offloading or from a prefill worker."
        )
        self.external_hits = counter("external_prefix_cache_hits", "Tokens found there.")
        self.cached = counter("prompt_tokens_cached", "Prompt tokens found in either.")
        self.drafts = counter("spec_decode_num_drafts", "Speculative drafts verified.")
        self.drafted = counter("spec_decode_num_draft_tokens", "Draft tokens verified.")
        self.accepted = counter("spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        self.accepted_at = counter(
            "spec_decode_num_accepted_tokens_per_pos", "Accepted, by draft position.", "position"
        )
        self.finished = counter("request_success", "Finished sequences.", "finished_reason")
        self.ttft = histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _TTFT_SECONDS
        )
        self.itl = histogram(
            "inter_token_latency_seconds", "Between a sequence's steps.", _ITL_SECONDS
        )
        self.tpot = histogram(
            "request_time_per_output_token_seconds", "After the first token.", _ITL_SECONDS
        )
        self.e2e = histogram("e2e_request_latency_seconds", "From arrival to the end.")
        self.queue = histogram("request_queue_time_seconds", "From arrival to the first step.")
        self.prefill = histogram("request_prefill_time_seconds", "From the first step to a token.")
        self.decode = histogram("request_decode_time_seconds", "From the first token to the end.")
        self.inference = histogram("request_inference_time_seconds", "From the first step on.")
        self.step = histogram("iteration_tokens_total", "The tokens of a step.", _STEP_TOKENS)
        self.max_tokens = histogram("request_params_max_tokens", "The most that a reply may have.")
        self.n = histogram("request_params_n", "Each prompt's completions.", _CHOICES)
        self.longest = histogram("request_max_num_generation_tokens", "The longest of those.")
        self.prompt_length = histogram("request_prompt_tokens", "Each prompt's length.")
        self.reply_length = histogram("request_generation_tokens", "Each reply's length.")
        self.pages = family(Gauge, "flashjax_kv_cache_pages", "Pages in the KV cache.")()
        self.preempted = self.step_tokens = 0
        for reason in _FINISH_REASONS:  # An alert on a rate misses a series that starts at 1.
            self.finished(reason)

    def count_drafts(self, drafted: int, accepted: int, sequences: int = 1) -> None:
        if drafted:
            self.drafts.inc(sequences)
            self.drafted.inc(drafted * sequences)
            self.accepted.inc(accepted * sequences)
            for position in range(accepted):
                self.accepted_at(str(position)).inc(sequences)
