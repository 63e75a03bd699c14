"""A grammar is compiled once, and the replies that share it cannot harm each other."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from grammar_checks import allows, answering, compiler, new_compiler, random_reply

from flashjax import FlashjaxError, SamplingParams
from flashjax.inputs import matchers, sandbox, sandbox_worker
from flashjax.inputs.grammars import grammar_for


@pytest.fixture
def compiles(monkeypatch):
    seen = []

    def counted(vocabulary, lark):
        seen.append(lark)
        return sandbox_worker.new_matcher(vocabulary, lark)

    monkeypatch.setattr(matchers, "new_matcher", counted)
    return seen


def test_one_schema_for_many_prompts_is_compiled_once_and_not_copied(compiles):
    using, params = new_compiler(), SamplingParams(json_schema={"enum": ["ab", "cd"]})
    with ThreadPoolExecutor(8) as pool:
        states = pool.map(lambda _: using.make([0], grammar_for(params, None), None), range(2000))
    forks = [state.fork() for state in states]
    assert len(compiles) == 1
    assert not forks[0]._matcher._grammar.copies
    assert {random_reply(forks[n], random.Random(n), 9) for n in range(20)} == {'"ab"', '"cd"'}


@pytest.mark.parametrize(("limit", "value"), [("CACHE_ENTRIES", 2), ("CACHE_BYTES", 25)])
def test_the_cache_drops_the_grammar_that_was_used_longest_ago(compiles, monkeypatch, limit, value):
    monkeypatch.setattr(matchers, limit, value)
    monkeypatch.setattr(matchers.CompiledGrammar, "size", 10)
    using = new_compiler()
    for letter in "abacab":
        answering(regex=letter, using=using)
    assert [lark[-2] for lark in compiles] == list("abcb")


@pytest.mark.parametrize("cause", ["states", "memory"])
def test_replies_go_on_when_their_lexer_is_replaced(compiles, monkeypatch, cause):
    if cause == "states":
        monkeypatch.setitem(sandbox_worker._PARSER_LIMITS, "max_lexer_states", 700)
    else:
        monkeypatch.setattr(matchers, "_GROWTH_BYTES", -(2**40))
        monkeypatch.setattr(matchers, "_CHECK_SECONDS", -1)
    monkeypatch.setattr(matchers, "_TRIAL_TOKENS", 0)
    monkeypatch.setattr(matchers, "MASK_CREDIT_SECONDS", float("inf"))
    chance = random.Random(0)
    words = ["".join(chance.choices("abcdefgh", k=30)) for _ in range(40)]
    state = answering(choices=words, using=new_compiler())
    assert all(allows(state, word) for word in words[: 40 if cause == "states" else 1])
    assert not allows(state, words[0][:-1])
    assert len(compiles) > 1


def test_a_reply_that_exhausts_the_lexer_fails_alone(monkeypatch):
    monkeypatch.setattr(matchers, "_TRIAL_TOKENS", 0)
    state = answering(regex="a{9}|b{400}" + ".?" * 2000, using=(using := new_compiler()))
    bystander, letter = state.fork(), using._tokenizer.token_to_id
    bystander.accept(letter("a"))
    for _ in range(402):
        state.accept(letter("b"))
        list(state.masks(()))
    assert state.failure
    assert allows(bystander, "a" * 8)


def test_a_grammar_whose_masks_are_slow_is_refused_or_given_up(monkeypatch):
    state = answering(regex="[a-z]+", using=(using := new_compiler()))
    monkeypatch.setattr(matchers, "MASK_SECONDS", -1)
    for _ in range(3):
        list(state.masks(()))
    assert state.failure
    with pytest.raises(FlashjaxError, match="ms a token"):
        answering(regex="[a-z]+", using=using)


def test_many_threads_share_a_few_workers():
    with ThreadPoolExecutor(12) as pool:
        trials = list(pool.map(sandbox.try_grammar, (f"start: /w{{{n}}}/" for n in range(1, 40))))
    assert not any(trial.error for trial in trials)
    assert len(sandbox._idle) <= sandbox.MAX_WORKERS


def test_the_last_think_token_says_whether_a_reply_starts_in_reasoning():
    think, end, text = compiler().think, compiler().end_think, [5] * 40_000
    for prompt in [think], [end, think, *text], [end, *text, think, 5]:
        assert compiler().starts_in_reasoning(prompt)
    for prompt in [], text, [think, end, *text], [think, *text, end]:
        assert not compiler().starts_in_reasoning(prompt)
