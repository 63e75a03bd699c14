"""How things are shown in a notebook."""

import html
import time
from collections.abc import Callable, Mapping

_REDRAW_SECONDS = 0.1


def html_table(rows: Mapping[str, object]) -> str:
    style = 'style="text-align: left; vertical-align: top; white-space: pre-wrap"'
    cells = (
        f"<tr><th {style}>{html.escape(name)}</th><td {style}>{html.escape(str(value))}</td></tr>"
        for name, value in rows.items()
    )
    return f"<table>{''.join(cells)}</table>"


def html_bar(label: str, total: int, text: Callable[[int], str]) -> Callable[[int], None]:
    """Plain HTML: rich's own bar needs ipywidgets, and a saved notebook loses it."""
    from IPython import display

    done, drawn = 0, time.monotonic()

    def bar() -> display.HTML:
        element = f'<progress value="{done}" max="{total}"></progress>'
        return display.HTML(f"{label} {element} {text(done)} of {text(total)}")

    def advance(amount: int) -> None:
        nonlocal done, drawn
        done += amount
        if amount and (done >= total or time.monotonic() - drawn > _REDRAW_SECONDS):
            handle.update(bar())
            drawn = time.monotonic()

    handle = display.display(bar(), display_id=True)
    return advance
