"""The scheduler and the allocator, with a stand-in for the device."""

import dataclasses
import random

import pytest

from flashjax import SamplingParams
from flashjax.cache.allocator import Allocator
from flashjax.cache.pools import PagePool
from flashjax.cache.replay import Replay
from flashjax.config import RELEASE
from flashjax.engine.request import DraftTokens, Request, RunnerOutput
from flashjax.engine.scheduler.kv_cache_manager import KVCacheManager
from flashjax.engine.scheduler.scheduler import Scheduler
from flashjax.planning.limits import SchedulerConfig


def scheduler_for(limits, snapshots=0):
    replay = Replay(dataclasses.replace(RELEASE, sliding_window=2), "exact")
    return Scheduler(limits, KVCacheManager(replay, limits.block_size, limits.num_pages, snapshots))


def request(prompt, reply, token=0):
    return Request([token] * prompt, SamplingParams(), max_length=prompt + reply)


def step(scheduler):
    chunks = scheduler.schedule()
    for chunk in chunks:
        request = chunk.request
        tokens = [0] * (1 + (chunk.end - len(request.token_ids)) // 2) if chunk.samples else []
        room = request.max_length - len(request.token_ids) - len(tokens) - 1
        drafts = DraftTokens([0] * min(scheduler.limits.num_drafts, room) if tokens else ())
        request.advance(chunk.end, RunnerOutput(tokens, drafts=drafts))
        scheduler.kv_cache.record(request)
    return chunks


def check_books(scheduler, chunks):
    limits, running = scheduler.limits, scheduler.running
    held = [page for request in running for page in request.pages]
    assert len(set(held)) == limits.num_pages - scheduler.pages.available
    for chunk in chunks:  # A page that is written is nobody else's.
        first = max(chunk.start, chunk.request.route.shared) // limits.block_size
        assert all(held.count(page) == 1 for page in chunk.request.pages[first:])
    assert all(0 <= page < limits.num_pages for page in held)
    slots = {request.slot for request in running}
    assert len(slots) == len(running) == scheduler.slots.capacity - scheduler.slots.available
    assert not any(request.pages or request.computed for request in scheduler.waiting)
    assert sum(chunk.end - chunk.start for chunk in chunks) <= limits.max_num_batched_tokens
    for chunk in chunks:
        assert chunk.start < chunk.end <= len(chunk.request.pages) * limits.block_size
        most = (limits.long_prefill_token_threshold or chunk.end) + limits.num_drafts
        assert chunk.end - chunk.start <= most


def test_random_arrivals_and_cancellations_leak_no_page_and_starve_no_request():
    preemptions = 0
    for seed in range(300):
        rng = random.Random(seed)
        block_size, pages = rng.choice([2, 4, 8]), rng.randint(4, 12)
        length, budget = block_size * pages, rng.randint(1, 24)
        scheduler = scheduler_for(
            SchedulerConfig(
                length,
                rng.randint(1, 6),
                budget,
                rng.choice([0, 3]),
                block_size,
                pages,
                num_drafts=seed % 4,
            ),
            snapshots=rng.choice([0, 3]),
        )
        live, cancelled, everyone = [], set(), []
        for now in range(10_000):
            while now < 60 and rng.random() < 0.3:
                prompt = rng.randint(1, length - 1)
                live.append(request(prompt, rng.randint(1, length - prompt), rng.randint(0, 1)))
                everyone.append(live[-1])
                scheduler.add(live[-1])
            if live and now < 100 and rng.random() < 0.08:
                cancelled.add(victim := live.pop(rng.randrange(len(live))))
                victim.finish("abort")
            progress = live[0].computed if live else None
            chunks = step(scheduler)
            check_books(scheduler, chunks)
            assert not any(chunk.request in cancelled for chunk in chunks)
            if live:  # The oldest gains in every step, so each one's wait is bounded.
                assert live[0].computed > progress
            elif now >= 60:
                break
            live = [request for request in live if not request.finish_reason]
        assert not live
        assert not scheduler.running
        assert not scheduler.waiting
        assert scheduler.pages.available == pages
        assert all(len(r.token_ids) == r.max_length for r in everyone if r not in cancelled)
        preemptions += scheduler.preemptions
    assert preemptions > 100


@pytest.mark.parametrize("long_prompts", [1, 5])
def test_a_short_request_overtakes_long_prefills(long_prompts):
    scheduler = scheduler_for(SchedulerConfig(2**17, 16, 512, 0, 64, 2**14))
    for _ in range(long_prompts):
        scheduler.add(request(100_000, 10))
    step(scheduler)
    scheduler.add(short := request(300, 10))
    step(scheduler)
    assert short.generated == 1
    for generated in range(2, 11):  # And the prefills never hold up its decoding.
        assert sum(chunk.end - chunk.start for chunk in step(scheduler)) == 512
        assert short.generated == generated


def test_a_stream_of_short_requests_does_not_stall_a_long_prefill():
    scheduler = scheduler_for(SchedulerConfig(2048, 64, 64, 0, 16, 1024))
    scheduler.add(long := request(1000, 1))
    for _ in range(70):
        scheduler.add(request(48, 1))
        step(scheduler)
    assert long.finish_reason == "length"


def test_the_allocator_never_lends_a_number_twice():
    rng, allocator, held = random.Random(0), Allocator(20), []
    for _ in range(2000):
        held += allocator.take(rng.randint(0, allocator.available))
        assert len(set(held)) == len(held) == 20 - allocator.available
        assert set(held) <= set(range(20))
        rng.shuffle(held)
        keep = rng.randint(0, len(held))
        allocator.release(held[keep:])
        del held[keep:]
    with pytest.raises(RuntimeError):
        allocator.take(allocator.available + 1)


def test_cached_pages_go_least_recently_used_first_and_tails_before_heads():
    pool = PagePool(5)
    for name in b"a", b"b":
        pages = pool.take(2)
        for index, page in enumerate(pages):
            pool.cache_page(page, name * (index + 1))
        pool.release(pages)
    pool.release(pool.take(0, pool.find([b"a", b"aa"])))
    kept = []
    for _ in range(5):
        pool.take(1)
        kept.append([len(pool.find([name, name * 2])) for name in (b"a", b"b")])
    assert kept == [[2, 2], [2, 1], [2, 0], [1, 0], [0, 0]]
    assert pool.take(1) is None
