"""What every engine with its experts on the host must do."""

from unittest import mock

from conformance import (
    CASES,
    FEATURES,
    SMALL_ENGINE,
    TEXT_CASES,
    assert_case,
    assert_idle,
    assert_reply,
    oracle,
    prompt_of,
    replying,
    whole_case,
)

from flashjax.engine.runner.host_experts.streaming import ExpertStream

# Steps of 32 rows are streamed, and those of 1 and of 8 go to the host.
HOST_ENGINE = SMALL_ENGINE | FEATURES | {"stream_experts_from": 32}


def assert_conformance(llm, share):
    """Through streamed prefills, across swaps, and with drafts that are refused and accepted."""
    hot, planner = llm.engine.runner.host_experts.hot, llm.engine.scheduler.draft_planner
    with mock.patch.object(
        ExpertStream, "groups", autospec=True, side_effect=ExpertStream.groups
    ) as streams:
        prompts, params = zip(*map(whole_case, TEXT_CASES), strict=True)
        for completion, case in zip(
            llm.generate(list(prompts), list(params)), TEXT_CASES, strict=True
        ):
            assert_case(completion, case)
            assert completion.drafted_tokens
    assert streams.called
    assert (hot.num_swaps > 0) == (0 < share < 1)

    replies = {len(prompt_of("long")): CASES["long"]["greedy_ids"]}
    with mock.patch.object(planner, "drafter", oracle(replies, lambda _: 3)):
        (completion,) = llm.generate([prompt_of("long")], replying("long"))
    assert_reply(completion, "long")
    assert completion.accepted_tokens
    served = hot.num_hits / hot.num_picks
    assert served == share if share in (0, 1) else 0.2 < served < 0.6
    assert_idle(llm)
