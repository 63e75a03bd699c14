"""Putting each tool call's result right after it, which is how the model saw them in training."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator

from flashjax.inputs.conversation.types import Message, ToolCall

NO_RESULT = "The call was interrupted, and returned no result."

type _Answers = dict[ToolCall, int]  # The index of each call's result.


def pair_calls(messages: list[Message], sorts_by_id: bool) -> list[Message]:
    """What came between a call and its result follows the result. A result with no call stays."""
    answers = _match_by_id(messages := _with_parallel_calls_joined(messages))
    _match_in_order(messages, answers)
    absorbed = _merge_turns(messages, answers)
    moved = absorbed | set(answers.values())
    # If the assistant has spoken since, the results that end a history are what it answers next.
    last_kept = next((i for i in reversed(range(len(messages))) if i not in moved), 0)
    if messages and messages[last_kept].role == "assistant" and not messages[last_kept].calls:
        late = [call for call, index in answers.items() if index > last_kept]
        moved -= {answers.pop(call) for call in late}
    paired: list[Message] = []
    missing = Message("tool", [NO_RESULT])
    for message in (message for index, message in enumerate(messages) if index not in moved):
        if sorts_by_id:
            message.calls.sort(key=lambda call: call.id)
        results = [messages[answers[c]] if c in answers else missing for c in message.calls]
        paired += _with_their_notices([message, *results])
    return paired


def _with_parallel_calls_joined(messages: list[Message]) -> list[Message]:
    """Some clients write a message for each call."""
    joined: list[Message] = []
    for message in messages:
        if message.calls and joined and joined[-1].calls:
            joined[-1].absorb(message)
        else:
            joined.append(message)
    return joined


def _with_their_notices(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        yield from filter(None, (message, message.notice))
    for message in messages:
        if message.role == "tool" and message.tools:
            yield Message("system", tools=message.tools)


def _match_by_id(messages: list[Message]) -> _Answers:
    """An id may be used again, so a result answers the latest turn that still waits for it."""
    answers: _Answers = {}
    waiting: dict[str, list[deque[ToolCall]]] = defaultdict(list)  # By id, and then by turn.
    early: dict[str, deque[int]] = defaultdict(deque)
    for index, message in enumerate(messages):
        by_id: dict[str, deque[ToolCall]] = defaultdict(deque)
        for call in message.calls:
            by_id[call.id].append(call)
        for id, calls in by_id.items():
            waiting[id].append(calls)
        if message.role == "tool" and message.call_id:
            if turns := waiting[message.call_id]:
                answers[turns[-1].popleft()] = index
                if not turns[-1]:
                    turns.pop()
            else:
                early[message.call_id].append(index)
    for id, indices in early.items():  # These came before their calls.
        answers.update(zip(itertools.chain.from_iterable(waiting[id]), indices, strict=False))
    return answers


def _match_in_order(messages: list[Message], answers: _Answers) -> None:
    """Where a call or a result has no id, the result answers the last turn's next open call."""
    taken, waiting = set(answers.values()), deque[ToolCall]()
    for index, message in enumerate(messages):
        if message.calls:
            waiting = deque(call for call in message.calls if call not in answers)
        is_open = message.role == "tool" and index not in taken
        if is_open and waiting and not (message.call_id and waiting[0].id):
            answers[waiting.popleft()] = index


def _merge_turns(messages: list[Message], answers: _Answers) -> set[int]:
    """What the assistant adds while it waits for results is part of the turn that made the calls.

    Returns the indices of the messages that were added to an earlier one.
    """
    absorbed, turn, waits_until = set(), None, -1
    for index, message in enumerate(messages):
        if message.role == "user":
            waits_until = -1
        elif message.role == "assistant":
            if turn and index < waits_until:
                turn.absorb(message)
                absorbed.add(index)
            else:
                turn = message
            waits_until = max([waits_until, *(answers.get(call, -1) for call in message.calls)])
    return absorbed
