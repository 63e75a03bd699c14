"""The sampling and engine flags that several commands share."""

import dataclasses
from typing import Annotated, Literal

from cyclopts import ArgumentCollection, Group, Parameter

from flashjax.errors import require
from flashjax.options import Options
from flashjax.sampling_params import SamplingParams

SEVERAL = Parameter(consume_multiple=True)
Model = Annotated[str, Parameter(help="A checkpoint's folder, a Hub id, or demo, the bundled toy.")]
ApiKey = Annotated[str | None, Parameter(env_var="FLASHJAX_API_KEY")]
AsJson = Annotated[bool, Parameter(name="--json", negative=())]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SamplingFlags(SamplingParams):
    """Types that the parser can read. A field with no docstring inherits its help."""

    logit_bias: dict[str, float] | None = None  # type: ignore[assignment]
    """Added to these tokens' logits, as JSON: {"5": -100}."""

    json_schema: str | None = None
    choices: Annotated[tuple[str, ...] | None, SEVERAL] = None
    stop: Annotated[tuple[str, ...], SEVERAL] = ()
    stop_token_ids: Annotated[tuple[int, ...], SEVERAL] = ()
    allowed_token_ids: Annotated[tuple[int, ...] | None, SEVERAL] = None
    bad_words: Annotated[tuple[str, ...], SEVERAL] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptionFlags(Options):
    # Not compared: commands ask whether a flag was given, and this may come from the environment.
    device: Annotated[Literal["auto", "gpu", "cpu"], Parameter(env_var="FLASHJAX_DEVICE")] = (
        dataclasses.field(default="auto", compare=False)
    )
    tensor_parallel_size: Annotated[int, Parameter(alias="-tp")] = 1
    data_parallel_size: Annotated[int, Parameter(alias="-dp")] = 1
    enable_expert_parallel: Annotated[bool, Parameter(alias="-ep")] = False
    lora_target_modules: Annotated[tuple[str, ...] | None, SEVERAL] = None


def flag_group(name: str) -> Group:
    def refuse_fractions(arguments: ArgumentCollection) -> None:
        """The parser would round a fraction for an integer flag, and make --top-k 0.9 greedy."""
        for argument in arguments:
            for token in argument.tokens if argument.hint in (int, int | None) else ():
                require("." not in token.value, argument.name, token.value, "an integer")

    return Group(name, validator=refuse_fractions)


SamplingFlags = Annotated[_SamplingFlags, Parameter(name="*", group=flag_group("Sampling"))]
EngineFlags = Annotated[OptionFlags, Parameter(name="*", group=flag_group("Engine"))]
DEFAULT_PARAMS, DEFAULT_OPTIONS = _SamplingFlags(), OptionFlags()
