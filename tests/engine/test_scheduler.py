"""The scheduler and the allocator, with a stand-in for the device."""

import ast
import functools
import pickle
import random
import re
from pathlib import Path

import pytest
from fakes import scheduler_for

import flashjax
from flashjax import SamplingParams
from flashjax.cache.allocator import Allocator
from flashjax.cache.pools import PagePool
from flashjax.engine.request import Request
from flashjax.engine.runner.request_table import RequestTable
from flashjax.engine.step import DraftTokens, RunnerOutput
from flashjax.planning.limits import SchedulerConfig


def request(prompt, reply, token=0):
    return Request([token] * prompt, SamplingParams(), max_length=prompt + reply)


def step(scheduler, check=lambda plan: None):
    """Half of the drafts are accepted."""
    plan, tokens, drafts = scheduler.schedule(), {}, {}
    check(plan)
    for each in plan.scheduled:
        if each.samples:
            request = scheduler.requests[each.id]
            tokens[each.id] = [0] * (1 + len(each.draft_token_ids) // 2)
            room = request.max_length - len(request.token_ids) - len(tokens[each.id]) - 1
            drafts[each.id] = DraftTokens([0] * min(scheduler.limits.num_drafts, room))
    scheduler.update(plan, RunnerOutput(tokens, drafts=drafts))
    scheduler.acknowledge({})
    scheduler.free_finished()
    return plan.scheduled


def check_plan(scheduler, table, plan):
    """`table` is a follower host's: it knows only what it has been sent."""
    limits, (rank,) = scheduler.limits, scheduler.ranks
    own = {request.id: rank.kv_cache.allocations[request.id] for request in rank.running}
    held, stats = [page for each in own.values() for page in each.pages], rank.stats()
    assert len(set(held)) == stats.num_used_pages
    assert all(0 <= page < limits.num_pages for page in held)
    assert len({each.slot for each in own.values()}) == stats.num_running == stats.num_used_slots
    assert not any(
        rank.kv_cache.allocations[r.id].pages or r.num_computed_tokens for r in rank.waiting
    )
    assert sum(each.end - each.start for each in plan.scheduled) <= limits.max_num_batched_tokens
    for copy, start, end in table.update(plan):
        assert copy.token_ids[:] == scheduler.requests[copy.id].token_ids[:]
        assert (copy.slot, copy.pages) == (own[copy.id].slot, own[copy.id].pages)
        first = max(start, copy.replay_plan.shared) // limits.block_size
        assert all(held.count(page) == 1 for page in copy.pages[first:])  # Nobody else writes it.
        assert start < end <= len(copy.pages) * limits.block_size
        assert end - start <= (limits.long_prefill_token_threshold or end) + limits.num_drafts


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 300), marks=pytest.mark.slow)])
def test_random_arrivals_and_cancellations_leak_no_page_and_starve_no_request(seeds):
    preemptions = 0
    for seed in seeds:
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
                num_snapshots=rng.choice([0, 3]),
                num_drafts=seed % 4,
            )
        )
        check = functools.partial(check_plan, scheduler, RequestTable())
        live, cancelled, everyone = [], set(), []
        for now in range(10_000):
            while now < 60 and rng.random() < 0.3:
                prompt = rng.randint(1, length - 1)
                live.append(request(prompt, rng.randint(1, length - prompt), rng.randint(0, 1)))
                everyone.append(live[-1])
                scheduler.add(live[-1])
            if live and now < 100 and rng.random() < 0.08:
                cancelled.add(victim := live.pop(rng.randrange(len(live))))
                scheduler.abort([victim.id])
                scheduler.free_finished()
            progress = live[0].num_computed_tokens if live else None
            assert not {each.id for each in step(scheduler, check)} & {r.id for r in cancelled}
            if live:  # The oldest gains in every step, so each one's wait is bounded.
                assert live[0].finish_reason or live[0].num_computed_tokens > progress
            elif now >= 60:
                break
            live = [request for request in live if not request.finish_reason]
        assert not live
        stats = scheduler.ranks[0].stats()
        assert not any((scheduler.requests, *stats[:2], stats.num_used_pages))
        assert all(len(r.token_ids) == r.max_length for r in everyone if r not in cancelled)
        preemptions += stats.num_preemptions
    assert preemptions > 100


@pytest.mark.parametrize("long_prompts", [1, 5])
def test_a_short_request_overtakes_long_prefills(long_prompts):
    scheduler = scheduler_for(SchedulerConfig(2**17, 16, 512, 0, 64, 2**14))
    for _ in range(long_prompts):
        scheduler.add(request(100_000, 10))
    step(scheduler)
    scheduler.add(short := request(300, 10))
    step(scheduler)
    assert short.num_output_tokens == 1
    for generated in range(2, 11):  # And the prefills never hold up its decoding.
        assert sum(chunk.end - chunk.start for chunk in step(scheduler)) == 512
        assert short.num_output_tokens == generated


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


def test_a_step_can_be_pickled_and_names_no_request():
    scheduler = scheduler_for(SchedulerConfig(64, 2, 8, 0, 4, 16, num_snapshots=2))
    scheduler.add(request(5, 3))
    data = pickle.dumps(plan := scheduler.schedule())
    assert pickle.loads(data) == plan
    assert b"engine.request" not in data


def test_only_the_scheduler_writes_to_a_request():
    """No other source assigns to, or extends, anything that is reached through a `Request`."""
    fields, root = set(vars(request(1, 1))), Path(flashjax.__file__).parents[1]
    sources = [
        p for top in ("flashjax", "serving", "benchmarks") for p in (root / top).rglob("*.py")
    ]
    writers = set()
    for path in sources:
        if "runner" in path.parts:  # Its requests are its own copies, as import-linter checks.
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in (
                "append",
                "extend",
            ):
                node = node.func.value
            elif not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
                continue
            target = node.value if isinstance(node, ast.Subscript) else node
            is_field = isinstance(target, ast.Attribute) and target.attr in fields
            if is_field and re.search(r"requests?\b|^r$", ast.unparse(target.value)):
                writers.add(path.parent.name)
    assert writers == {"scheduler"}
