"""The scheduler and the allocator, with a stand-in for the device."""

import ast
import pickle
import random
import re
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from fakes import sampled, scheduler_for

import flashjax
from flashjax import SamplingParams
from flashjax.cache.allocator import Allocator
from flashjax.cache.pools import PagePool
from flashjax.config import RELEASE
from flashjax.engine.request import Request
from flashjax.engine.runner.request_table import RequestTable
from flashjax.engine.runner.slots import SlotLayout
from flashjax.planning.limits import SchedulerConfig


def request(prompt, reply, token=0, **more):
    return Request([token] * prompt, SamplingParams(), max_length=prompt + reply, **more)


class Device:
    """Steps a scheduler. Like a follower host, it knows only what it has been sent."""

    def __init__(self, limits, runs_ahead=False, seed=0):
        self.scheduler, self._runs_ahead = scheduler_for(limits), runs_ahead
        self._table = RequestTable(SlotLayout.of(RELEASE, limits), limits, 10)
        self._lengths, self._results, self._rng = {}, deque(), random.Random(seed)

    def step(self):
        """Returns the chunks that it scheduled, and the number of decoding rows."""
        scheduler, plan = self.scheduler, self.scheduler.schedule()
        self._table.update(plan)
        rows = sum(map(sum, plan.decoding[1:3])) if plan.decoding else 0
        self._check(plan, rows)
        if plan.scheduled or rows:
            self._results.append(self._run(plan))
        if len(self._results) > (self._runs_ahead and bool(plan.scheduled or rows)):
            scheduler.update(self._results.popleft())
            scheduler.acknowledge({})
            scheduler.free_finished()
        return plan.scheduled, rows

    def _run(self, plan):
        """Any number of a request's drafts may be accepted."""
        limits, tokens, verified = self.scheduler.limits, {}, {}
        (budget,) = plan.decoding.num_drafts if plan.decoding else [0]
        for slot in np.flatnonzero(plan.decoding.slots) if plan.decoding else ():
            entry, length = self._table.entries[slot], self._lengths[slot]
            if length < entry["max_length"]:
                assert length <= entry["limit"]
                verified[slot] = min(budget, limits.num_drafts, entry["limit"] - length)
                budget -= verified[slot]
                pages = self._allocation(self.scheduler.decoding.ids[slot]).pages
                for page in np.arange(length - 1, length + verified[slot]) // limits.block_size:
                    assert entry["pages"][page % len(entry["pages"])] == pages[page]
                tokens[slot] = [0] * self._rng.randint(1, 1 + verified[slot])
                self._lengths[slot] += len(tokens[slot])
        for chunk in filter(lambda chunk: chunk.samples, plan.scheduled):
            slot = self._table[chunk.id].slot
            tokens[slot], self._lengths[slot] = [0], chunk.end + 1
        return sampled(limits, tokens, verified)

    def _allocation(self, key):
        return self.scheduler.ranks[0].kv_cache.allocations[key]

    def _check(self, plan, rows):
        limits, (rank,) = self.scheduler.limits, self.scheduler.ranks
        own = [self._allocation(request.id) for request in rank.running]
        held, stats = [page for each in own for page in each.pages], rank.stats()
        assert len(set(held)) == stats.num_used_pages
        assert all(0 <= page < limits.num_pages for page in held)
        assert len({each.slot for each in own}) == stats.num_running == stats.num_used_slots
        assert not any(self._allocation(r.id).pages or r.num_computed_tokens for r in rank.waiting)
        rows += sum(each.end - each.start for each in plan.scheduled)
        assert rows <= limits.max_num_batched_tokens
        for key, start, end, _, _ in plan.scheduled:
            copy, allocation = self._table[key], self._allocation(key)
            assert copy.token_ids[:] == self.scheduler.requests[key].token_ids[:]
            assert (copy.slot, list(copy.pages)) == (allocation.slot, allocation.pages)
            assert copy.replay_plan == allocation.replay_plan
            first = max(start, copy.replay_plan.shared) // limits.block_size
            assert all(held.count(page) == 1 for page in copy.pages[first:])  # Nobody else has it.
            assert start < end <= len(copy.pages) * limits.block_size
            assert end - start <= (limits.long_prefill_token_threshold or end)


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 300), marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize("runs_ahead", [True, False], ids=["async", "sync"])
@pytest.mark.slow_if(runs_ahead=False)
def test_random_arrivals_and_cancellations_leak_no_page_and_starve_no_request(seeds, runs_ahead):
    preemptions = 0
    for seed in seeds:
        rng = random.Random(seed)
        block_size, pages = rng.choice([2, 4, 8]), rng.randint(4, 12)
        length, budget = block_size * pages, rng.randint(1, 24)
        sizes = length, rng.randint(1, 6), budget, rng.choice([0, 3]), block_size, pages
        limits = SchedulerConfig(*sizes, num_snapshots=rng.choice([0, 3]), num_drafts=seed % 6)
        device = Device(limits, runs_ahead, seed)
        scheduler, running = device.scheduler, device.scheduler.ranks[0].running
        live, cancelled, everyone, idle_steps = [], set(), [], 0
        for now in range(10_000):
            while now < 60 and rng.random() < 0.3:
                prompt = rng.randint(1, length - 1)
                live.append(request(prompt, rng.randint(1, length - prompt), rng.randint(0, 1)))
                live[-1].priority = rng.randint(-1, 1) if seed // 6 % 2 else 0
                everyone.append(live[-1])
                scheduler.add(live[-1])
            if live and now < 100 and rng.random() < 0.08:
                cancelled.add(victim := live.pop(rng.randrange(len(live))))
                scheduler.abort([victim.id])
                scheduler.free_finished()
            oldest = running[0] if running else None
            progress = oldest and (oldest.num_computed_tokens, len(oldest.token_ids))
            assert not {each.id for each in device.step()[0]} & {r.id for r in cancelled}
            for queue in running, scheduler.ranks[0].waiting:
                assert [r.priority for r in queue] == sorted(r.priority for r in queue)
            if oldest and any(r.priority < oldest.priority for r in live):
                idle_steps = 0
            elif oldest and not oldest.finish_reason:  # It keeps gaining, so waits are bounded.
                has_gained = (oldest.num_computed_tokens, len(oldest.token_ids)) > progress
                idle_steps = 0 if has_gained else idle_steps + 1
                assert idle_steps <= runs_ahead  # It may have sat out a step while it was youngest.
            if not live and now >= 60:
                break
            live = [request for request in live if not request.finish_reason]
        assert not live
        stats = scheduler.ranks[0].stats()
        assert not any((scheduler.requests, *stats[:2], stats.num_used_pages))
        assert all(len(r.token_ids) == r.max_length for r in everyone if r not in cancelled)
        preemptions += stats.num_preemptions
    assert preemptions > 100


@pytest.mark.parametrize("long_prompts", [1, 5])
@pytest.mark.slow_if(long_prompts=5)
def test_a_short_request_overtakes_long_prefills(long_prompts):
    device = Device(SchedulerConfig(2**17, 16, 512, 0, 64, 2**14))
    for _ in range(long_prompts):
        device.scheduler.add(request(100_000, 10))
    device.step()
    device.scheduler.add(short := request(300, 10))
    device.step()
    assert short.num_output_tokens == 1
    for generated in range(2, 11):  # And the prefills never hold up its decoding.
        chunks, rows = device.step()
        assert (sum(chunk.end - chunk.start for chunk in chunks), rows) == (511, 1)
        assert short.num_output_tokens == generated


def test_a_stream_of_short_requests_does_not_stall_a_long_prefill():
    device = Device(SchedulerConfig(2048, 64, 64, 0, 16, 1024))
    device.scheduler.add(long := request(1000, 1))
    for _ in range(70):
        device.scheduler.add(request(48, 1))
        device.step()
    assert long.finish_reason == "length"


@pytest.mark.parametrize("runs_ahead", [True, False], ids=["async", "sync"])
@pytest.mark.parametrize(("slots", "pages"), [(2, 64), (8, 8)], ids=["slots", "pages"])
def test_an_urgent_request_preempts_the_least_urgent(slots, pages, runs_ahead):
    device = Device(SchedulerConfig(32, slots, 64, 0, 4, pages), runs_ahead)
    (rank,), low, middle = (
        device.scheduler.ranks,
        request(9, 7, priority=2),
        request(9, 7, priority=1),
    )
    for each in low, middle:
        device.scheduler.add(each)
        device.step()
    device.scheduler.add(equal := request(9, 3, priority=2))
    device.step()
    assert (rank.running, rank.stats().num_preemptions) == ([middle, low], 0)
    device.scheduler.add(urgent := request(9, 3, priority=-5))
    device.step()
    assert (rank.running, list(rank.waiting)) == ([urgent, middle], [low, equal])
    while device.scheduler.requests:
        device.step()
    assert all(len(r.token_ids) == r.max_length for r in (low, middle, equal, urgent))


def test_a_full_kv_cache_preempts_by_priority_and_not_by_age():
    device = Device(SchedulerConfig(32, 4, 64, 0, 4, 8))
    for each in (old := request(8, 20, priority=1)), (young := request(8, 20)):
        device.scheduler.add(each)
        device.step()
    while not (rank := device.scheduler.ranks[0]).stats().num_preemptions:
        device.step()
    assert (rank.running, list(rank.waiting)) == ([young], [old])


def test_nothing_is_preempted_in_vain():
    device = Device(SchedulerConfig(32, 4, 64, 0, 4, 8))
    for each in request(17, 3), request(1, 3, priority=9):
        device.scheduler.add(each)
    device.step()
    device.scheduler.add(request(17, 3, priority=1))  # The last one's page would not be enough.
    device.step()
    assert device.scheduler.ranks[0].stats()[:3] == (2, 1, 0)


def test_room_after_a_release_is_foreseen_exactly():
    rng = random.Random(0)
    for _ in range(500):
        pool, holders = PagePool(12), []
        for _ in range(5):
            shared = pool.find(bytes([i]) for i in range(rng.randint(0, 3)))
            holders.append(pages := pool.take(rng.randint(0, 4), shared) or [])
            for index in range(len(shared), min(len(pages), 3)):
                pool.cache_page(pages[index], bytes([index]))
        pool.release(holders.pop())
        count, shared = rng.randint(0, 12), pool.find(bytes([i]) for i in range(rng.randint(0, 3)))
        leaving = [page for pages in holders[rng.randint(0, 4) :] for page in pages]
        foreseen = pool.has_room(count, shared, leaving)
        pool.release(leaving)
        assert foreseen == (pool.take(count, shared) is not None)


def test_an_urgent_prompt_gets_the_token_budget():
    device = Device(SchedulerConfig(2048, 4, 64, 0, 16, 1024))
    device.scheduler.add(request(200, 1, priority=1))
    device.step()
    device.scheduler.add(urgent := request(1000, 1))
    assert [(chunk.id, chunk.end) for chunk in device.step()[0]] == [(urgent.id, 64)]


def test_an_urgent_request_does_not_wait_for_a_less_urgent_ones_prefill():
    device = Device(SchedulerConfig(2048, 4, 64, 0, 16, 1024, num_snapshots=4))
    device.scheduler.add(request(1000, 1, priority=9))
    device.step()
    device.scheduler.add(urgent := request(1000, 1, priority=-9))
    device.scheduler.add(request(2000, 1, token=1))
    for _ in range(20):
        device.step()
    assert urgent.finish_reason == "length"


def test_a_request_may_name_its_rank():
    scheduler = scheduler_for(SchedulerConfig(64, 2, 64, 0, 4, 16, ranks=3))
    for _ in range(3):
        scheduler.add(request(4, 1, data_parallel_rank=2))
    assert [len(rank.waiting) for rank in scheduler.ranks] == [0, 0, 3]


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
