"""`truncation: "auto"`: leaving out a conversation's oldest turns until it fits the context."""

import bisect
import dataclasses
import itertools

from flashjax.errors import PromptTooLong
from flashjax.inputs.chat import ChatOptions, ChatPrompt
from flashjax.inputs.conversation.types import Conversation
from serving.protocols.served_model import ServedModel


def render_to_fit(
    served: ServedModel, conversation: Conversation, options: ChatOptions, reply_length: int
) -> ChatPrompt:
    """System messages and the last turn always stay. An image counts as the largest possible."""
    messages, vision = conversation.messages, served.inputs.config.vision
    roles = itertools.pairwise(message.role for message in messages)
    turns = [
        0,
        *(i for i, pair in enumerate(roles, 1) if pair[1] == "user" and pair[0] != "system"),
    ]
    image_tokens = vision.max_image_tokens if vision else 0
    room = served.inputs.max_model_len - min(reply_length, served.inputs.max_model_len // 2)

    def render(start: int) -> ChatPrompt:
        kept = [each for i, each in enumerate(messages) if i >= start or each.role == "system"]
        return served.template.compose(dataclasses.replace(conversation, messages=kept), options)

    def fitting(start: int) -> ChatPrompt | None:
        try:
            prompt = render(start)
        except PromptTooLong:
            return None
        return prompt if len(prompt.token_ids) + len(prompt.images) * image_tokens <= room else None

    if whole := fitting(0):
        return whole
    first = bisect.bisect_left(turns, True, 1, len(turns) - 1, key=lambda at: bool(fitting(at)))
    return render(turns[min(first, len(turns) - 1)])
