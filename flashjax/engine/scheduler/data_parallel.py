"""Data-parallel attention: a scheduler for each rank, which the engine sees as one."""

from collections.abc import Sequence
from typing import NamedTuple

from flashjax.engine.request import Request
from flashjax.engine.scheduler.scheduler import ScheduledRequest, Scheduler
from flashjax.engine.step import CacheOp

_LEAD, _TOKENS_WORTH_A_REQUEST = 4, 1024


class PageCount(NamedTuple):
    capacity: int
    available: int


class DataParallelScheduler:
    def __init__(self, schedulers: Sequence[Scheduler]) -> None:
        self.schedulers, self.limits = schedulers, schedulers[0].limits

    def add(self, request: Request) -> None:
        """To the rank that holds the most of its prefix, else to the least loaded.

        A rank that is full, or much busier than another, loses its claim. Otherwise one system
        prompt would leave the other ranks idle.
        """
        loads = [len(each.running) + len(each.waiting) for each in self.schedulers]

        def cost(rank: int) -> tuple[int, int]:
            scheduler, load = self.schedulers[rank], loads[rank]
            cached = len(scheduler.kv_cache.cached_pages(request)) * self.limits.block_size
            allowed_lead = _LEAD + cached // _TOKENS_WORTH_A_REQUEST
            claims = load < scheduler.slots.capacity and load <= min(loads) + allowed_lead
            return -cached if claims else 0, load

        request.rank = min(range(len(self.schedulers)), key=cost)
        self.schedulers[request.rank].add(request)

    def schedule(self) -> list[ScheduledRequest]:
        return [chunk for scheduler in self.schedulers for chunk in scheduler.schedule()]

    def drain(self) -> list[CacheOp]:
        ranked = enumerate(self.schedulers)
        return [work._replace(rank=rank) for rank, each in ranked for work in each.drain()]

    def record(self, request: Request) -> None:
        self.schedulers[request.rank].record(request)

    def retire(self) -> None:
        for scheduler in self.schedulers:
            scheduler.retire()

    def restart(self) -> None:
        for scheduler in self.schedulers:
            scheduler.restart()

    @property
    def running(self) -> list[Request]:
        return [request for scheduler in self.schedulers for request in scheduler.running]

    @property
    def waiting(self) -> list[Request]:
        return [request for scheduler in self.schedulers for request in scheduler.waiting]

    @property
    def preemptions(self) -> int:
        return sum(scheduler.preemptions for scheduler in self.schedulers)

    @property
    def pages(self) -> PageCount:
        pools = [scheduler.pages for scheduler in self.schedulers]
        return PageCount(sum(p.capacity for p in pools), sum(p.available for p in pools))
