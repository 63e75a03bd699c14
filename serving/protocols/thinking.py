"""The many spellings of whether to think, how hard and for how long."""

from typing import Any

from serving.protocols.schemas import Conversational, TemplateKeywords, Thinking

_OTHER_EFFORTS = {"off": "none", "disabled": "none", "auto": None, "default": None, "": None}


def thinking_options(
    body: Conversational, own_effort: str | int | None, defaults: TemplateKeywords
) -> dict[str, Any]:
    """`chat_template_kwargs` comes first, then the request's other fields, then the server's."""
    given, keywords = _thinking(body), body.chat_template_kwargs
    own = TemplateKeywords(
        thinking=given.type != "disabled" if given else None,
        enable_thinking=_first(body.enable_thinking, body.reasoning.enabled),
        reasoning_effort=_first(own_effort, body.reasoning_effort, body.reasoning.effort),
    )
    switches, efforts = list[bool | None](), list[str | int | None]()
    for layer in keywords, own, defaults:
        efforts.append(effort := _effort(layer.reasoning_effort))
        by_mode = layer.thinking_mode == "thinking" if layer.thinking_mode else None
        by_effort = None if effort is None else effort != "none"  # An effort is a switch too.
        switches += layer.thinking, layer.enable_thinking, by_mode, by_effort
    drops = (
        keywords.drop_thinking and keywords.clear_thinking and (not given or given.clear_thinking)
    )
    return {
        "thinking": _first(*switches, True),
        "effort": _first(*(effort for effort in efforts if effort != "none")),
        "keeps_reasoning": keywords.preserve_thinking or not drops,
    }


def thinking_budget(body: Conversational) -> int | None:
    """`thinking_token_budget` overrules this, on every route."""
    given, keywords = _thinking(body), body.chat_template_kwargs
    return _first(
        keywords.thinking_budget, given and given.budget_tokens, body.reasoning.max_tokens
    )


def _thinking(body: Conversational) -> Thinking | None:
    if isinstance(body.thinking, bool):
        return Thinking(type="enabled" if body.thinking else "disabled")
    return body.thinking


def _effort(given: str | int | None) -> str | int | None:
    if not isinstance(given, str):
        return given
    word = given.strip().lower()
    return int(word) if word.isdecimal() and len(word) < 9 else _OTHER_EFFORTS.get(word, word)


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
