"""Tables for the terminal, and figures for files."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from plancha.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def print_table(
    title: str, headings: Sequence[str], rows: Sequence[Sequence[str]], labels: int = 1
) -> None:
    table = Table(title=Text(title), title_justify="left", box=None, header_style="bold")
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < labels else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))  # as Text, so that brackets are not read as markup
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table, "")


def save_figure(figure: "Figure", path: Path) -> None:
    content, kind = io.BytesIO(), path.suffix[1:].lower()
    metadata = {"Creator": None, "Date": None} if kind == "svg" else None
    figure.savefig(content, format=kind, dpi=120, metadata=metadata)
    write_atomically(path, content.getvalue())
