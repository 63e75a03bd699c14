"""HTML for objects that are shown in a notebook."""

import html
from collections.abc import Mapping


def html_table(rows: Mapping[str, object]) -> str:
    style = 'style="text-align: left; vertical-align: top; white-space: pre-wrap"'
    cells = (
        f"<tr><th {style}>{html.escape(name)}</th><td {style}>{html.escape(str(value))}</td></tr>"
        for name, value in rows.items()
    )
    return f"<table>{''.join(cells)}</table>"
