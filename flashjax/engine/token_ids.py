"""A sequence's token ids, whose prompt is shared with the other completions of that prompt."""

from collections.abc import Iterable, Sequence


class TokenIds:
    """The prompt and then the reply, read as one list. Only `output` is ever changed."""

    __slots__ = ("_prompt_length", "output", "prompt")

    def __init__(self, prompt: Sequence[int], output: Iterable[int] = ()) -> None:
        self.prompt, self._prompt_length, self.output = prompt, len(prompt), list(output)

    def __len__(self) -> int:
        return self._prompt_length + len(self.output)

    def __getitem__(self, positions: slice) -> list[int]:
        known = self._prompt_length
        start, stop, _ = positions.indices(known + len(self.output))
        output = self.output[max(start - known, 0) : max(stop - known, 0)]
        return output if start >= known else [*self.prompt[start:stop], *output]
