"""Every feature at once, on a small pool, against the plain engine."""

import pytest
from fuzz import assert_any_mix


@pytest.mark.parametrize(("seed", "chunk"), [(0, 32), (1, 7), (2, 13), (3, 32)])
@pytest.mark.slow
@pytest.mark.exhaustive_if(seed=[0, 2, 3])
@pytest.mark.parametrize("runs_ahead", [True, False], ids=["async", "sync"])
@pytest.mark.exhaustive_if(runs_ahead=False)
def test_any_mix_gives_the_plain_logits(engine, featured, seed, chunk, runs_ahead, monkeypatch):
    server = featured(max_num_batched_tokens=chunk, async_scheduling=runs_ahead)
    assert_any_mix(engine(async_scheduling=False), server, seed, monkeypatch)
