"""Shared prefill: a request waits for a prefix that a running one is about to compute.

It then has an ordinary prefix cache hit. So `n` samples of a prompt run it once, and so do prompts
with a common start that arrive together.
"""

import bisect
import itertools
from collections.abc import Collection, Sequence

from flashjax.engine.request import Request
from flashjax.engine.scheduler.kv_cache_manager import KVCacheManager

_DECODER_ROWS_TO_A_TOKEN = 2  # The decoder is about half of the model.


def common_pages(ours: Sequence[bytes], theirs: Sequence[bytes]) -> int:
    """Each page's hash covers the pages before it, so lists that part never agree again."""
    pages = range(min(len(ours), len(theirs)))
    return bisect.bisect(pages, False, key=lambda page: ours[page] != theirs[page])


def must_wait(
    kv_cache: KVCacheManager,
    request: Request,
    prefilling: Collection[Request],
    waiting: Collection[Request],
) -> bool:
    """Whether to leave a request in the queue for now. It may have another save its windows."""
    own = kv_cache.allocations[request.id]
    if own.awaits:
        leader, position = own.awaits
        if leader in prefilling and leader.num_computed_tokens < position:
            return _wait_for(kv_cache, leader, position)
        own.awaits = None
    if not prefilling or request.skip_prefix_cache or request.kv_import:
        return False
    hashes = kv_cache.reusable_hashes(request, own.page_hashes)
    for leader in prefilling:
        if leader.priority > request.priority:  # It may get no tokens for a long time.
            continue
        theirs = kv_cache.allocations[leader.id]
        # The page that the leader is in, or else the last cached one, whose windows it rebuilds.
        page = max(leader.num_computed_tokens, theirs.hit.pages_end - 1) // kv_cache.block_size
        is_common = hashes[page : page + 1] == theirs.page_hashes[page : page + 1]
        if theirs.caches and page < len(hashes) and is_common:
            common = common_pages(hashes, theirs.page_hashes) * kv_cache.block_size
            if position := _position_to_await(kv_cache, request, leader, common, waiting):
                own.awaits = leader, position
                return _wait_for(kv_cache, leader, position)
    return False


def _wait_for(kv_cache: KVCacheManager, leader: Request, position: int) -> bool:
    theirs = kv_cache.allocations[leader.id]
    if not leader.num_computed_tokens < theirs.awaited_at < position:
        theirs.awaited_at = position
    return True


def _position_to_await(
    kv_cache: KVCacheManager,
    request: Request,
    leader: Request,
    common: int,
    waiting: Collection[Request],
) -> int:
    """0 if waiting would gain nothing."""
    theirs, replay = kv_cache.allocations[leader.id], kv_cache.replay
    # Bounded replay owes the request's decoder one window, which the leader's may have skipped.
    decoder_from = len(request.token_ids) - replay.window
    if replay.mode == "bounded" and decoder_from < min(common, theirs.replay_plan.decoder_start):
        return 0
    # The leader's decoder has to start earlier, if its windows are to be exact there.
    plan = kv_cache.plan_for_windows_at(leader, common)
    extra_rows = theirs.replay_plan.decoder_from - plan.decoder_from
    saved_rows = _DECODER_ROWS_TO_A_TOKEN * min(common - plan.start, replay.model_reach)
    if not extra_rows or (
        not theirs.is_sent
        and extra_rows <= saved_rows * _num_sharing(kv_cache, leader, common, waiting)
    ):
        kv_cache.save_windows_at(leader, common)
    if common > max(replay.model_reach, theirs.hit.pages_end):  # Even the pages alone save work.
        return common
    return max((each for each in theirs.boundaries_to_save if each <= common), default=0)


def _num_sharing(
    kv_cache: KVCacheManager, leader: Request, end: int, waiting: Collection[Request]
) -> int:
    last = slice(end // kv_cache.block_size - 1, end // kv_cache.block_size)
    wanted = kv_cache.allocations[leader.id].page_hashes[last]
    soon = itertools.islice(waiting, kv_cache.slots.capacity)
    return sum(kv_cache.allocations[each.id].page_hashes[last] == wanted for each in soon)
