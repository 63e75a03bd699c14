"""Plain-text tables for the commands' output."""

import io
from collections.abc import Container, Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from flashjax.utils.terminal import printable


def text_table(rows: Iterable[Sequence[str]], left: Container[int] = (0,)) -> str:
    """Align the columns in `left` to the left, and the rest to the right. Nothing is wrapped."""
    table, file = Table.grid(padding=(0, 2)), io.StringIO()
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))  # A string would be read as markup.
    for index, column in enumerate(table.columns):
        column.justify = "left" if index in left else "right"
    Console(file=file, width=10**6, force_terminal=False, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())
