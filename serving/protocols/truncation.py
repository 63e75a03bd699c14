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
    """System messages stay, and so does what the user asked last. Images count as the largest."""
    messages, vision = conversation.messages, served.inputs.config.vision
    roles = enumerate(itertools.pairwise(message.role for message in messages), 1)
    turns = [0, *(index for index, (_, role) in roles if role in ("user", "assistant"))]
    image_tokens = vision.max_image_tokens if vision else 0
    room = served.inputs.max_model_len - min(reply_length, served.inputs.max_model_len // 2)

    def render(start: int) -> ChatPrompt:
        # An agent's turns may be cut in the middle of a task, which must still be there.
        task = next((i for i in range(start, -1, -1) if messages[i].role == "user"), start)
        kept = [m for i, m in enumerate(messages) if i >= start or i == task or m.role == "system"]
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
