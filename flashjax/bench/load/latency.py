"""The latency benchmark: one batch at a time, with prefill and decode timed separately."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Sequence

from flashjax.bench.load.driver import BatchRun, run_batch
from flashjax.bench.load.engines import Engines, without_compiling
from flashjax.bench.load.workload import Workload
from flashjax.bench.metrics import Row, latencies
from flashjax.bench.roofline import Roofline
from flashjax.cache.replay import PrefixHit, Replay
from flashjax.errors import FlashjaxError
from flashjax.planning.flops import Work
from flashjax.planning.limits import SchedulerConfig
from flashjax.utils.log import logger

_WARM_UP_TOKENS = 3


def measure_latency(
    engines: Engines, batches: Sequence[Workload], iterations: int, warm_ups: int
) -> list[Row]:
    for batch in batches:
        engines.check(batch)
        _check_runs_at_once(batch, engines.limits)
    rows, replay = [], Replay(engines.config, engines.options.decoder_replay)
    with engines.running(engines.options) as engine:
        for batch in batches:
            for _ in range(warm_ups):
                logger.info("batch %d: warming up", batch.num_prompts)
                run_batch(engine, warmup_workload(batch, engines.limits, replay))
            runs = []
            for index in range(iterations):
                logger.info("batch %d: run %d of %d", batch.num_prompts, index + 1, iterations)
                # New prompts choose new experts, which matters if those are read from a disk.
                fresh = dataclasses.replace(batch, seed=batch.seed + 1 + index)
                run = functools.partial(run_batch, engine, fresh)
                runs.append(without_compiling(run))
            rows.append(latency_row(runs, engines.roofline))
    return rows


def warmup_workload(batch: Workload, limits: SchedulerConfig, replay: Replay) -> Workload:
    """Make a shorter workload that is likely to need the same batch buckets.

    Whole prefill chunks are cut from each prompt, except those that run the decoder.
    """
    budget, length = limits.max_num_batched_tokens, batch.input_len
    skipped = replay.plan(length, length - limits.block_size, PrefixHit()).decoder_from
    least = max(budget, length - skipped + 1 if skipped else 0)
    input_len = min(length, least + (length - least) % budget)
    output_len = min(batch.output_len, _WARM_UP_TOKENS)
    return dataclasses.replace(batch, input_len=input_len, output_len=output_len)


def latency_row(runs: Sequence[BatchRun], roofline: Roofline) -> Row:
    """Summarize the runs of one batch. Each rate is the median over the runs."""
    prompts = [(result.prompt_tokens, result.cached_tokens) for result in runs[0].results]
    tokens = sum(length for length, _ in prompts)
    rates = [tokens / run.prefill_seconds for run in runs]
    prefill, decode = _phase(rates, roofline, roofline.work.prefill(prompts), tokens), None
    if steps := sum(run.decode_steps for run in runs):
        tokens = sum(run.decode_tokens for run in runs)
        rates = [run.decode_tokens / run.decode_seconds for run in runs if run.decode_steps]
        decode = _phase(rates, roofline, roofline.work.decode(tokens, steps), tokens)
        decode["tokens_per_sequence_step"] = tokens / steps / len(prompts)
    spreads = latencies(result for run in runs for result in run.results)
    return {"batch_size": len(prompts), "prefill": prefill, "decode": decode, **spreads}


def _phase(rates: list[float], roofline: Roofline, work: Work, tokens: int) -> Row:
    rate = statistics.median(rates)
    return {"tokens_per_s": rate, "runs": rates, "roofline": roofline.compare(work, tokens, rate)}


def _check_runs_at_once(batch: Workload, limits: SchedulerConfig) -> None:
    each_rank = math.ceil(batch.num_prompts / limits.ranks)
    pages = math.ceil((batch.prompt_len + batch.output_len) / limits.block_size)
    for flag, needed, there in (
        ("--max-num-seqs", each_rank, limits.max_num_seqs),
        ("--max-num-batched-tokens", each_rank, limits.max_num_batched_tokens),
        ("--num-pages", each_rank * pages, limits.num_pages),
    ):
        if needed > there:
            raise FlashjaxError(
                f"a batch of {batch.num_prompts} cannot run at once; "
                f"raise {flag} from {there} to at least {needed}"
            )
