from types import SimpleNamespace

from serving import stream_pacer
from serving.fair_share import RequestGroup


def test_streams_rest_for_three_times_their_work_and_ends_do_not(monkeypatch):
    soon, later, clock = [], [], SimpleNamespace(thread_time=lambda: 0.0)
    monkeypatch.setattr(stream_pacer, "time", clock)
    loop = SimpleNamespace(
        call_soon=lambda *a: soon.append(a), call_later=lambda *a: later.append(a)
    )
    pacer, (busy, ending) = (
        stream_pacer.StreamPacer(loop),
        (RequestGroup([], True, 0) for _ in "ab"),
    )

    pacer.wake([], [busy])
    assert busy.changed.is_set()
    busy.changed.clear()
    clock.thread_time = lambda: 0.002
    rest, began = soon.pop()
    rest(began)
    pacer.wake([ending], [busy])
    assert (ending.changed.is_set(), busy.changed.is_set()) == (True, False)
    ((seconds, take_a_turn),) = later
    assert seconds == 0.006
    take_a_turn()
    assert busy.changed.is_set()
