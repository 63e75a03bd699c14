"""The sampling and engine flags that several commands share."""

import dataclasses
from typing import Annotated, Literal

from cyclopts import ArgumentCollection, Group, Parameter

from flashjax.errors import require
from flashjax.options import Options
from flashjax.sampling_params import SamplingParams


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SamplingFlags(SamplingParams):
    logit_bias: dict[str, float] | None = None  # type: ignore[assignment]
    """Added to these tokens' logits, as JSON: {"5": -100}."""

    json_schema: str | None = None
    """The answer must be JSON that fits this schema; {} allows any JSON."""

    choices: Annotated[tuple[str, ...] | None, Parameter(consume_multiple=True)] = None
    """The answer must be one of these."""

    stop: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = ()
    """End at any of these strings, which are left out of the text."""

    stop_token_ids: Annotated[tuple[int, ...], Parameter(consume_multiple=True)] = ()
    """End at any of these tokens, which are left out of the text."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptionFlags(Options):
    # Not compared: commands ask whether a flag was given, and this may come from the environment.
    device: Annotated[Literal["auto", "gpu", "cpu"], Parameter(env_var="FLASHJAX_DEVICE")] = (
        dataclasses.field(default="auto", compare=False)
    )
    """auto takes a GPU if one works, and warns if it does not. With gpu, that is an error."""

    tensor_parallel_size: Annotated[int, Parameter(alias="-tp")] = 1
    """Devices that share each request: heads, expert width and the vocabulary are split."""

    data_parallel_size: Annotated[int, Parameter(alias="-dp")] = 1
    """Ranks, each with its own requests and cache. They share the experts."""


def flag_group(name: str) -> Group:
    def refuse_fractions(arguments: ArgumentCollection) -> None:
        """The parser would round them, and so make --top-k 0.9 greedy."""
        for argument in arguments:
            for token in argument.tokens if argument.hint in (int, int | None) else ():
                require("." not in token.value, argument.name, token.value, "an integer")

    return Group(name, validator=refuse_fractions)


SamplingFlags = Annotated[_SamplingFlags, Parameter(name="*", group=flag_group("Sampling"))]


EngineFlags = Annotated[OptionFlags, Parameter(name="*", group=flag_group("Engine"))]


DEFAULT_PARAMS, DEFAULT_OPTIONS = _SamplingFlags(), OptionFlags()
