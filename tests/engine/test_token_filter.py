"""The sampling parameters of evaluation and RL clients, through `LLM`."""

import random

import numpy as np
import pytest
from conformance import CASES, TINY, assert_idle, greedy, prompt_of

from flashjax import FlashjaxError, SamplingParams
from flashjax.checkpoint.config_file import read_config
from flashjax.engine.token_ids import TokenIds
from flashjax.inputs.token_filter import TokenFilter
from flashjax.inputs.tokenizer import read_tokenizer

TOKENIZER, PROMPT = read_tokenizer(TINY / "tokenizer.json"), prompt_of("short")
CONFIG = read_config(TINY / "config.json")
PRODUCT = [{"role": "user", "content": "What is 12*14?"}]


def test_only_allowed_tokens_are_sampled_with_or_without_drafts(llm, featured):
    params = SamplingParams(max_tokens=20, seed=3, allowed_token_ids=[70, 300, 301])
    (plain,), (drafted,) = llm.generate([PROMPT], params), featured().generate([PROMPT], params)
    assert set(plain.token_ids) == {70, 300, 301}
    assert (drafted.token_ids, drafted.drafted_tokens > 0) == (plain.token_ids, True)


def test_a_bad_word_is_never_completed_even_by_accepted_drafts(demo):
    free = demo.chat(PRODUCT, greedy(40))
    assert "product of 12" in free.reasoning
    reply = demo.chat(PRODUCT, greedy(40, bad_words=["product of", "168"]))
    assert reply.accepted_tokens
    assert "product" in reply.reasoning
    assert "product of" not in reply.reasoning
    assert "168" not in reply.reasoning + reply.text


def test_masks_equal_a_search_of_the_reply():
    rng = random.Random(0)
    for _ in range(50):
        words = ["".join(rng.choices("qz", k=rng.randint(2, 4))) for _ in range(3)]
        banned = [TOKENIZER.encode(space + word).ids for word in words for space in ("", " ")]
        letters, reply = sorted({token for ids in banned for token in ids}), []
        state = TokenFilter.of(SamplingParams(bad_words=words), TOKENIZER, CONFIG).over(None)
        for _ in range(12):
            drafts, wanted = rng.choices(letters, k=3), []
            for count in range(4):
                said = reply + drafts[:count]
                wanted.append(
                    {t for t in letters if any([*said, t][-len(b) :] == b for b in banned)}
                )
                if count < 3 and drafts[count] in wanted[-1]:
                    break
            bits = (np.unpackbits(m.view(np.uint8), bitorder="little") for m in state.masks(drafts))
            assert [set(np.flatnonzero(each == 0)) for each in bits] == wanted
            reply.append(rng.choice([t for t in [*letters, 5] if t not in wanted[0]]))
            state.accept(reply[-1])


def test_a_filter_and_a_grammar_apply_together(llm):
    (reply,) = llm.generate([PROMPT], greedy(9, regex="[qz]", bad_words=["q"]))
    assert reply.text == "z"
    only = {"allowed_token_ids": TOKENIZER.encode("z").ids, "thinking_budget": 1}
    reply = llm.chat(PRODUCT, greedy(9, regex="z", **only))  # Both endings are forced.
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("z", "z", "stop")
    (reply,) = llm.generate([PROMPT], greedy(9, regex="q", bad_words=["q"]))
    assert reply.finish_reason == "abort"
    assert_idle(llm)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"allowed_token_ids": []}, "at least one"),
        ({"allowed_token_ids": [768]}, "allowed_token_ids is outside"),
        ({"bad_words": [" "]}, "non-empty"),
        ({"bad_words": ["word"] * 30_000}, "100,000 characters"),
        ({"bad_words": "q", "allowed_token_ids": TOKENIZER.encode("q").ids}, "rules out all"),
        ({"truncate_prompt_tokens": 0}, "at least 1, or -1"),
    ],
)
def test_bad_parameters(llm, params, cause):
    with pytest.raises(FlashjaxError, match=cause):
        llm.generate([PROMPT], SamplingParams(**params))


def test_a_prompt_is_truncated_from_its_start(llm):
    long = [5] * 300 + PROMPT
    (reply,) = llm.generate([long], greedy(24, truncate_prompt_tokens=len(PROMPT)))
    assert (reply.text, reply.prompt_tokens) == (CASES["short"]["greedy_text"], len(PROMPT))
    (request,) = llm.engine.input_processor.process(long, greedy(6, truncate_prompt_tokens=-1))
    assert request.prompt_token_ids == long[-250:]
    (request,) = llm.engine.input_processor.process(
        " a" * 150_000, greedy(999, truncate_prompt_tokens=-1)
    )
    assert request.prompt_length == 128


def test_all_logprobs_of_a_long_prompt_are_refused(llm, monkeypatch):
    monkeypatch.setattr("flashjax.engine.input_processor.MAX_PROMPT_LOGPROBS", 768 * 3)
    (reply,) = llm.generate([[5, 6, 7]], greedy(1, prompt_logprobs=-1))
    assert [len(row or ()) for row in reply.prompt_logprobs] == [0, 768, 768]
    with pytest.raises(FlashjaxError, match="3,072 logprobs, over the limit of 2,304"):
        llm.generate([[5, 6, 7, 8]], greedy(1, prompt_logprobs=-1))


def test_completions_share_their_prompt_all_the_way_to_the_runner(llm, monkeypatch):
    seen, execute = [], llm.engine.runner.execute
    monkeypatch.setattr(
        llm.engine.runner, "execute", lambda plan: seen.extend(plan.new_requests) or execute(plan)
    )
    llm.generate([PROMPT], greedy(1, n=3))
    assert (len(seen), len({id(new.prompt_token_ids) for new in seen})) == (3, 1)
    ids, plain = TokenIds(PROMPT, [1, 2, 3]), [*PROMPT, 1, 2, 3]
    assert ids.prompt is PROMPT
    bounds = [None, *range(-len(plain) - 1, len(plain) + 2)]
    assert all(ids[start:stop] == plain[start:stop] for start in bounds for stop in bounds)


def test_stop_strings_may_spare_the_reasoning(demo, caplog):
    assert demo.chat(PRODUCT, greedy(80, stop="*")).text == ""
    assert "set stop_in_reasoning to false" in caplog.text
    assert demo.chat(PRODUCT, greedy(80, stop="*", stop_in_reasoning=False)).text == "168"
    for thinking in True, False:
        assert (
            demo.chat(PRODUCT, greedy(80, stop="8", stop_in_reasoning=False), thinking).text == "16"
        )
