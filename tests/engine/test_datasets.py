"""Batched chats, `map`, the async calls, `render` and `hidden_states`."""

import asyncio
import itertools

import grain
import numpy as np
import pytest
from conformance import (
    CASES,
    TINY,
    assert_close,
    assert_idle,
    expected,
    greedy,
    messages_of,
    random_tokens,
)

import flashjax
from flashjax import FlashjaxError, SamplingParams
from flashjax.api import mapping

GREEDY = greedy(60)


def question(a, b=3):
    return [{"role": "user", "content": f"What is {a}*{b}?"}]


def answers(completions):
    return [each.text for each in completions]


def test_a_list_of_conversations_or_several_samples_give_a_list(demo):
    replies = demo.chat([question(a) for a in range(10)], GREEDY)
    assert answers(replies) == [str(3 * a) for a in range(10)]
    alone = demo.chat(question(7), GREEDY)
    assert (replies[7].reasoning, replies[7].token_ids) == (alone.reasoning, alone.token_ids)
    assert answers(demo.chat([question(2)], GREEDY, thinking=False)) == ["6"]
    assert answers(demo.chat(question(2), greedy(60, n=2))) == ["6", "6"]
    each = [greedy(60, n=2), greedy(60)]
    assert answers(demo.chat([question(2), question(4)], each)) == ["6", "6", "12"]


def test_a_bad_conversation_is_named_before_any_runs(demo, monkeypatch):
    monkeypatch.setattr(demo.engine, "step", lambda: pytest.fail("it ran"))
    with pytest.raises(FlashjaxError, match=r"^conversation 2: .*robot"):
        demo.chat([question(1), question(2), [{"role": "robot", "content": "x"}]])
    with pytest.raises(FlashjaxError, match="2, one a conversation"):
        demo.chat([question(1), question(2)], [GREEDY])


def test_render_gives_the_prompt_that_chat_runs(demo, llm):
    ids = demo.render(question(5), thinking=False)
    assert ids == demo.chat(question(5), GREEDY, thinking=False).prompt_token_ids
    assert "What is 5*3?" in demo.tokenizer.decode(ids)
    demo.tokenizer.enable_truncation(2)
    assert demo.render(question(5), thinking=False) == ids
    demo.tokenizer.no_truncation()
    assert len(llm.render(messages_of("images"), thinking=False)) == CASES["images"]["prompt_len"]


def test_map_takes_grain_and_any_mix_of_prompts(demo):
    dataset = grain.MapDataset.range(20).map(question)
    wanted = [str(3 * a) for a in range(20)]
    assert answers(demo.map(dataset, GREEDY, thinking=False)) == wanted
    assert answers(demo.map(dataset.to_iter_dataset(), greedy(60, n=2)))[::2] == wanted
    items = ["Hello", np.array([5, 6]), question(4)]
    wanted = [*demo.generate(["Hello", [5, 6]], GREEDY), demo.chat(question(4), GREEDY)]
    assert answers(demo.map(iter(items), GREEDY)) == answers(wanted)
    assert list(demo.map([])) == []


def test_map_keeps_the_engine_full_and_reads_no_further(llm, monkeypatch):
    read, loads, step = itertools.count(), [], llm.engine.step

    def counting_step():
        outputs, stats = step(), llm.engine.stats().total
        loads.append(stats.num_running + stats.num_waiting)
        return outputs

    monkeypatch.setattr(llm.engine, "step", counting_step)
    results = llm.map(([5, 3 + index % 700] for index in read), greedy(3, ignore_eos=True))
    assert [each.prompt_token_ids[1] for each in itertools.islice(results, 50)] == [*range(3, 53)]
    assert min(loads) >= 4
    assert next(read) <= 50 + 2 * 4
    results.close()
    assert_idle(llm)


def test_map_holds_a_bounded_number_behind_a_slow_reply(llm, monkeypatch):
    slow, quick = llm.generate([[5], [6]], greedy(1))
    params = greedy(100, stop_token_ids=quick.token_ids, ignore_eos=True)
    assert len((slow := llm.generate([[5]], params)[0]).token_ids) > 30
    monkeypatch.setattr(mapping, "_MOST_HELD_PER_SLOT", 5)
    read = itertools.count()
    results = llm.map(([6 if index else 5] for index in read), params)
    assert next(results).token_ids == slow.token_ids
    assert next(read) == 5 * 4
    results.close()


@pytest.mark.parametrize(
    ("bad", "cause"),
    [("", "is empty"), ({"prompt": "x"}, "a dict"), (None, "text or a list"), ([5] * 999, "long")],
)
def test_a_bad_item_names_its_index_and_loses_nothing(llm, bad, cause):
    prompts = [random_tokens(seed, 3) for seed in range(12)]
    items, found = iter([*prompts[:9], bad, *prompts[9:]]), []
    with pytest.raises(FlashjaxError, match=f"^item 9: .*{cause}"):
        found += llm.map(items, greedy(2))
    found += llm.map(items, greedy(2))
    assert found == llm.generate(prompts, greedy(2))


def test_an_iterables_own_error_comes_after_the_results_before_it(llm):
    found = []
    with pytest.raises(ZeroDivisionError, match="item 2 of map"):
        found += llm.map(([6 // n] for n in (3, 2, 0)), greedy(2))
    assert len(found) == 2
    for items in "text", {"a": "b"}, 5:
        with pytest.raises(FlashjaxError, match="an iterable of prompts"):
            llm.map(items)


def test_the_async_calls_share_a_batch_and_leave_the_loop_free(demo, monkeypatch):
    batches, ticks, step = [], [], demo.engine.step

    def counting_step():
        batches.append(demo.engine.stats().total.num_running)
        return step()

    async def tick():
        while True:
            ticks.append(len(batches))
            await asyncio.sleep(0.001)

    async def streamed():
        return "".join([piece async for piece in demo.astream(question(9), GREEDY)])

    async def everything():
        ticker = asyncio.create_task(tick())
        chats = (demo.achat(question(a), GREEDY) for a in range(12))
        others = streamed(), demo.agenerate("Hello", GREEDY), demo.achat([question(1)], GREEDY)
        results = await asyncio.gather(*chats, *others)
        ticker.cancel()
        return results

    monkeypatch.setattr(demo.engine, "step", counting_step)
    *chats, text, generated, listed = asyncio.run(everything())
    assert max(batches) > 1
    assert len(set(ticks)) > 2
    assert (answers(chats), text, answers(listed)) == ([str(3 * a) for a in range(12)], "27", ["3"])
    assert answers(generated) == answers(demo.generate("Hello", GREEDY))


def test_cancelling_or_closing_ends_the_request(demo):
    endless = SamplingParams(ignore_eos=True, seed=0)

    async def leave():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(demo.agenerate("Hello", endless), 0.1)
        await anext(stream := demo.astream("Hello", endless))
        await stream.aclose()
        with pytest.raises(FlashjaxError, match="empty"):
            await demo.agenerate("")
        await demo.agenerate("Hello", greedy(3))

    asyncio.run(leave())
    demo.generate("Hello", greedy(1))
    assert_idle(demo)


def test_a_failed_step_reaches_the_coroutine(demo, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(demo.engine, "step", lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            asyncio.run(demo.achat(question(2)))
    assert asyncio.run(demo.achat(question(2), GREEDY)).text == "6"


def test_hidden_states(llm):
    prompts = [CASES[case]["input_ids"] for case in ("short", "odd")]
    head = np.asarray(flashjax.load(TINY).head.weight[...], np.float32)
    found = llm.hidden_states(prompts, layers=[7, -1, 0])
    for case, ids, own, last in zip(
        ("short", "odd"), prompts, found, llm.hidden_states(prompts), strict=True
    ):
        assert (own.shape, own.dtype) == ((3, len(ids), 128), np.float32)
        assert_close(last[0] @ head.T, expected(f"exact/{case}")["logits"])
        layers = llm.trace(ids, stream=True).layers
        assert_close(own, [layers[7].stream.mean(1), last[0], layers[0].stream.mean(1)])
    for layers in [10], [], -1, [0.5]:
        with pytest.raises(FlashjaxError, match="integers from -10 to 9"):
            llm.hidden_states(prompts, layers)
    with pytest.raises(FlashjaxError, match=r"^prompt 1: .*empty"):
        llm.hidden_states(["a", ""])


def test_hidden_states_of_a_conversation(demo):
    (own,) = demo.hidden_states(question(2), thinking=False)
    assert_close(own, demo.hidden_states([demo.render(question(2), thinking=False)])[0])
