"""An error's message without what it quotes, since that could be part of a prompt.

Our errors give a request's values as Python's `repr`, and a library's words in parentheses.
"""

import re

_LONGEST = 2000
_QUOTATION = re.compile(
    r"""
    (?<![\w)\]])b?(?:
        '(?:[^'\\]|\\.)*+' | "(?:[^"\\]|\\.)*+"
        | ['"].{0,80}?\.\.\.(?=,\ but\ it\ must\ be\ [^'"]*$)  # `require` has cut it short.
        | ['"].*
    )
    | (?<!\w)\[[-\d, .]+\]?  # Token ids.
    | \((?!in\ [\w.\[\]]+\)|--[a-z-]+\))(?:.*\)(?=[^'"]*$)|.*)
    """,
    re.VERBOSE | re.DOTALL,
)
_FLAG_AT_THE_END = re.compile(r" --[a-z-]+\)$")


def without_quotations(message: str) -> str:
    def blank(match: re.Match[str]) -> str:
        flag = _FLAG_AT_THE_END.search(match[0])
        return f"(...{flag[0]}" if flag and match[0][0] == "(" else "..."

    if len(message) > _LONGEST:  # Where its quotations end is then unknown.
        return re.split(r"['\"(\[]", message[:_LONGEST], maxsplit=1)[0] + "..."
    return _QUOTATION.sub(blank, message)
