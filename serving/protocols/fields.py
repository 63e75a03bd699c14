"""Other servers' fields: those that are ours under another name, refused, or only hints."""

from collections.abc import Collection, Mapping
from typing import Any

from flashjax.utils.log import warn_once
from serving.errors import ApiError

_MAX_TOKENS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# For each spelling, ours. A route takes the first of them that it has.
_SPELLINGS = {
    **dict.fromkeys((*_MAX_TOKENS, "max_new_tokens", "n_predict"), _MAX_TOKENS),
    "min_new_tokens": ("min_tokens",),
    "stop_sequences": ("stop",),
    "no_stop_trim": ("include_stop_str_in_output",),
    "repeat_penalty": ("repetition_penalty",),
    "random_seed": ("seed",),
    "regex": ("guided_regex",),
    "json_schema": ("guided_json",),
    **dict.fromkeys(("thinking_budget", "reasoning_budget"), ("thinking_token_budget",)),
    "chat_template_args": ("chat_template_kwargs",),
}

# Fields that would change the output, by the reason for refusing them.
_REFUSED = {
    "nothing is stored, so send the whole conversation": (
        "previous_response_id conversation background session_params"
    ),
    "there is no beam search, and no ranking of completions": (
        "use_beam_search best_of length_penalty"
    ),
    "this way of sampling is not implemented": (
        "typical_p top_a repetition_detection stop_regex sampling_params vllm_xargs truncation_side"
    ),
    "the server runs no code of a client's": "logits_processors custom_logit_processor",
    "a format is a JSON schema, a regex or a list of choices": (
        "guided_grammar grammar ebnf structural_tag"
    ),
    "the model's own chat template is the only one": (
        "chat_template documents chat_template_kwargs.documents chat_template_kwargs.tools "
        "chat_template_kwargs.continue_final_message chat_template_kwargs.add_generation_prompt"
    ),
    "the model takes text and images, and writes text": "audio modalities prompt_embeds suffix",
    "images are resized only as the model was trained": "mm_processor_kwargs",
    "a request cannot choose an adapter, or get hidden states": "lora_path return_hidden_states",
    "reasoning is always parsed out, and is streamed": "separate_reasoning stream_reasoning",
    "use tools and tool_choice": "functions function_call",
    "it needs a server started with --kv-role or --kv-transfer-config": "kv_transfer_params",
    "it belongs to another route": (
        "prompt messages input system instructions text output_config output_format tools "
        "tool_choice parallel_tool_calls thinking enable_thinking reasoning reasoning_effort "
        "include_reasoning chat_template_kwargs continue_final_message add_generation_prompt "
        "truncation n echo logprobs top_logprobs prompt_logprobs return_token_ids "
        "return_tokens_as_token_ids"
    ),
}
REASONS = {name: reason for reason, names in _REFUSED.items() for name in names.split()}
# These values ask for nothing. For the other fields that is false, or anything empty.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("n", "best_of", "length_penalty", "typical_p"), 1),
    **dict.fromkeys(("separate_reasoning", "stream_reasoning", "include_reasoning"), True),
    **dict.fromkeys(("add_generation_prompt", "parallel_tool_calls"), True),
    "chat_template_kwargs.add_generation_prompt": True,
    "modalities": ["text"],
    "truncation": "disabled",
    "truncation_side": "left",
}
# Nearly every client sends some of these, and they ask nothing of the answer.
_BOOKKEEPING = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
    *("prompt_cache_retention", "request_id", "client_metadata", "cache_control"),
    "stream_options",
}


def without_unset(given: Mapping[str, Any]) -> dict[str, Any]:
    """Null means unset. A whole number may come as a float, as from a slider or a spreadsheet."""
    return {
        name: int(value)
        if isinstance(value, float) and abs(value) < 2**53 and not value % 1
        else value
        for name, value in given.items()
        if value is not None
    }


def with_our_names(given: dict[str, Any], ours: Collection[str]) -> dict[str, Any]:
    if isinstance(given.get("extra_body"), dict):  # OpenAI's client would have merged it.
        given = without_unset(given.pop("extra_body")) | given
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    for name in [name for name in _SPELLINGS if name in given and name not in ours]:
        if own := next((each for each in _SPELLINGS[name] if each in ours), None):
            value = given.pop(name)
            if value not in ("", [], {}) and given.setdefault(own, value) != value:
                raise ApiError(400, f"{name} and {own} mean the same, but differ; keep one", name)
    # Each of these may be a switch or an effort.
    for name in ("think", "reasoning", "thinking") if "thinking" in ours else ():
        if isinstance(value := given.get(name), str) or (
            name != "thinking" and type(value) is bool
        ):
            value = {"enabled": True, "adaptive": True, "disabled": False}.get(
                given.pop(name), value
            )
            given.setdefault(
                "enable_thinking" if type(value) is bool else "reasoning_effort", value
            )
    return given


def check_others(place: str, others: Mapping[str, Any]) -> None:
    """Refuse the fields that would change the answer. The rest are ignored, and logged once."""
    for key, value in others.items():
        if (name := place + key) in REASONS:
            if value not in (_NEUTRAL.get(name, False), [], {}, ""):
                raise ApiError(400, f"{name} is not supported: {REASONS[name]}", name)
        elif name not in _BOOKKEEPING:
            warn_once("a request has the field %s, which has no effect here", name)
