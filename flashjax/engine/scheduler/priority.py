"""Priority scheduling. A lower number goes first, as in vLLM, and equals keep their order.

Both of a scheduler's queues are sorted by it, so the first waiting request is the one to admit, and
the last running one is the one to preempt. With one priority, that is first come, first served.
"""

import bisect
import itertools
import operator
from collections.abc import MutableSequence, Sequence

from flashjax.engine.request import Request
from flashjax.engine.scheduler.kv_cache_manager import KVCacheManager

priority_of = operator.attrgetter("priority")


def put_behind_equals(queue: MutableSequence[Request], request: Request) -> None:
    if queue and queue[-1].priority > request.priority:
        bisect.insort_right(queue, request, key=priority_of)
    else:
        queue.append(request)


def put_before_equals(queue: MutableSequence[Request], request: Request) -> None:
    bisect.insort_left(queue, request, key=priority_of)


def may_preempt(
    kv_cache: KVCacheManager, request: Request, running: Sequence[Request], num_ahead: int
) -> bool:
    """Whether it lacks a slot or pages, and the less urgent requests hold enough of both.

    Slots are kept for the `num_ahead` requests that wait before it.
    """
    others = list(itertools.takewhile(lambda r: r.priority > request.priority, reversed(running)))
    if not others:
        return False
    slots = num_ahead + 1 - kv_cache.slots.available
    if slots <= 0 and kv_cache.has_pages_for(request):  # It waits for something else, like a disk.
        return False
    return slots <= len(others) and kv_cache.has_pages_for(request, others)
