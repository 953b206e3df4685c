"""Tables on standard output."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def print_table(headers: Sequence[str] | None, rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    table = Table(*(headers or ()), show_header=bool(headers), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    for column in table.columns:
        column.overflow = "fold"
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:  # a pipe has no edge to wrap at
        console.width = 200
    if title:
        console.print(title, soft_wrap=True)
    console.print(table)
