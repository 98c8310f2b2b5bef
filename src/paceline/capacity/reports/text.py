"""Tables and paragraphs for an 80-column terminal."""

import math
import textwrap
from collections.abc import Sequence
from itertools import zip_longest

from rich.align import Align
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

WIDTH = 80
_SPACE = 3  # between columns
_NEVER_WRAPS = 2**20  # columns; a table that is too wide must still show every figure whole

Cells = Sequence[str]


def count(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def printable(text: str) -> str:
    """Names come from files and servers, and must not be able to drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def paragraph(text: str) -> str:
    return textwrap.fill(printable(text), WIDTH, break_on_hyphens=False)


def table(rows: Sequence[Cells], left: Sequence[int] = (0,), space: int = _SPACE) -> str:
    """Align cells, to the right except in the `left` columns. No cell is read as markup."""
    grid = Table.grid(padding=(0, space, 0, 0))
    for row in rows:
        # `Align` keeps the spaces that end a cell, which a column's `justify` would strip.
        cells = [Text(printable(cell)) for cell in row or [""]]
        grid.add_row(*(it if at in left else Align.right(it) for at, it in enumerate(cells)))
    console = Console()
    lines = console.render_lines(grid, console.options.update_width(_NEVER_WRAPS), pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def side_by_side(rows: Sequence[Cells]) -> list[str]:
    """A label and then a column for each run, in as many tables as it takes to fit."""
    label, *widths = (
        max(cell_len(printable(cell)) for cell in column)
        for column in zip_longest(*rows, fillvalue="")
    )
    for tables in range(1, len(widths) + 1):
        size = math.ceil(len(widths) / tables)
        parts = [slice(start, start + size) for start in range(0, len(widths), size)]
        if all(label + sum(_SPACE + width for width in widths[part]) <= WIDTH for part in parts):
            break
    return [table([[*row[:1], *row[1:][part]] for row in rows]) for part in parts]


def beside(left: str, right: str) -> list[str]:
    """Two tables as one if that fits, or else as they are."""
    pairs = zip_longest(left.splitlines(), right.splitlines(), fillvalue="")
    both = table(list(pairs), left=(0, 1), space=2 * _SPACE)
    return [both] if max(map(cell_len, both.splitlines())) <= WIDTH else [left, right]


def labelled(label: str, pieces: Sequence[str], separator: str = ",") -> str:
    """Lines under a label, broken only between pieces."""
    lines = [f"{label:<10}"]
    for index, piece in enumerate(pieces):
        text = " " + printable(piece) + separator * (index < len(pieces) - 1)
        if index and len(lines[-1] + text) > WIDTH:
            lines.append(" " * 10)
        lines[-1] += text
    return "\n".join(lines)


def sentence(label: str, text: str) -> str:
    return labelled(label, text.split(" "), separator="")
