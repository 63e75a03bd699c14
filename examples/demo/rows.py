"""Conversations, rendered and packed side by side into rows of one length."""

from random import Random
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int32

from examples.demo.tasks import Chat, lesson
from flashjax.engine.runner.vision import ImageEncoder
from flashjax.inputs.chat import ChatTemplate
from flashjax.inputs.engram import NgramHasher
from flashjax.inputs.images import Span, place_images
from flashjax.model.transformer import Transformer
from flashjax.model.vision import Patches

LENGTH = 192
TARGETS = 96
_IMAGES, _ANCHORS, _MISFITS = 2, 8, 2


class Row(NamedTuple):
    ids: Int32[np.ndarray, " tokens"]
    positions: Int32[np.ndarray, " tokens"]
    chat: Int32[np.ndarray, " tokens"]  # Which conversation each token is in.
    taught: Bool[np.ndarray, " tokens"]  # The model should write this token.
    predictors: Int32[np.ndarray, " targets"]  # The tokens before the taught ones, then -1.
    anchors: Int32[np.ndarray, " anchors"]  # The predictors that the drafter starts from.
    engram_rows: Int32[np.ndarray, "tokens layers rows"]
    image_rows: Int32[np.ndarray, " tokens"]  # Among the images' vectors; -1 for text.
    patches: Patches
    layouts: Int32[np.ndarray, "images max_image_tokens"]


class RowMaker:
    def __init__(self, model: Transformer) -> None:
        assert model.assets is not None
        self._config, self._tokenizer = model.config, model.assets.tokenizer
        self._template = ChatTemplate(self._tokenizer, self._config.image_token_id)
        self._hasher = NgramHasher.of(self._config, self._tokenizer)
        self._images = ImageEncoder(model)
        self._assistant, self._think, self._end_think = self._encode(
            "<｜Assistant｜><think></think>"
        )

    def __call__(self, _: int, generator: np.random.Generator) -> Row:
        rng, config = Random(int(generator.integers(2**63))), self._config
        assert config.vision is not None
        ids, positions, chat = np.zeros((3, LENGTH), np.int32)
        taught, image_rows = np.zeros(LENGTH, bool), np.full(LENGTH, -1, np.int32)
        shape = LENGTH, len(config.engram_layer_ids), config.engram_rows_per_token
        engram_rows = np.zeros(shape, np.int32)
        images: list[Span] = []
        start = misfits = 0
        while misfits <= _MISFITS:
            tokens, wanted, spans = self._render(lesson(rng))
            end = start + len(tokens)
            full = taught.sum() + sum(wanted) > TARGETS or len(images) + len(spans) > _IMAGES
            if end > LENGTH or full:
                misfits += 1
                continue
            ids[start:end], taught[start:end], chat[start:] = tokens, wanted, start
            positions[start:] = self._positions(rng, LENGTH - start, wanted.index(True), spans)
            hidden = [range(span.start, span.end) for span in spans]
            engram_rows[start:end] = self._hasher.row_ids(tokens, 0, len(tokens), hidden)
            for span in spans:
                first = len(images) * config.vision.max_image_tokens
                image_rows[start:][span.start : span.end] = first + np.arange(span.grid.tokens)
                images.append(span)
            start = end + -end % config.whole_groups

        known = np.flatnonzero(taught) - 1
        predictors = np.pad(known, (0, TARGETS - len(known)), constant_values=-1).astype(np.int32)
        anchors = generator.choice(known if len(known) else [0], _ANCHORS).astype(np.int32)
        pictures = self._pictures(images)
        return Row(
            ids, positions, chat, taught, predictors, anchors, engram_rows, image_rows, *pictures
        )

    def _render(self, chat: Chat) -> tuple[list[int], list[bool], list[Span]]:
        """The tokens, which of them the model should write, and the images."""
        config = self._config
        prompt = self._template.render(
            chat.messages, chat.thinking, chat.effort, chat.tools, schema=chat.schema
        )
        ids = prompt.token_ids[:-2]  # Without the opening of a further reply.
        if chat.thinking and not chat.tools:  # The template then drops past reasoning.
            at = len(ids) - 1 - ids[::-1].index(self._end_think)
            ids[at:at] = [self._think, *self._encode(chat.messages[-1]["reasoning_content"])]
        assert config.vision is not None
        assert config.image_token_id is not None
        ids, spans = place_images(ids, prompt.images, config.image_token_id, config.vision, LENGTH)
        wanted, replying = [], False
        for index, token in enumerate(ids):
            replying |= index > 1 and ids[index - 2] == self._assistant
            wanted.append(replying)
            replying &= token not in config.eos_token_id
        if chat.forced_key:
            at = len(ids) - ids[::-1].index(self._encode('{"')[0])
            count = len(self._encode(chat.forced_key))
            wanted[at : at + count] = [False] * count
        return ids, wanted, spans

    def _positions(self, rng: Random, length: int, prompt: int, spans: list[Span]) -> np.ndarray:
        """Half of the long prompts skip ahead midway, to teach distances that no row holds."""
        positions, group = np.arange(length), self._config.whole_groups
        if prompt > 70 and not spans and rng.random() < 0.5:
            skip = int(2 ** rng.uniform(4, 11))
            positions[prompt // 2 // group * group :] += skip // group * group
        return positions

    def _pictures(self, spans: list[Span]) -> tuple[Patches, np.ndarray]:
        assert self._config.vision is not None
        patches: list[Any] = [self._images.blank(self._images.buckets[-1]) for _ in range(_IMAGES)]
        layouts = np.zeros((_IMAGES, self._config.vision.max_image_tokens), np.int32)
        for index, blank in enumerate(patches):
            blank.place[0] = 0  # Attention over no patch at all would give NaN.
            if index < len(spans):
                patches[index] = self._images.patches(spans[index], len(blank.place))
                layouts[index] = self._images.layout(spans[index].grid)
        return jax.tree.map(lambda *arrays: np.stack(arrays), *patches), layouts

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids
