"""Tables and paragraphs for an 80-column terminal."""

import math
import textwrap
from collections.abc import Sequence

WIDTH = 80

Cells = Sequence[str]


def count(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def printable(text: str) -> str:
    """Names come from files and servers, and must not be able to drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def paragraph(text: str) -> str:
    return textwrap.fill(printable(text), WIDTH, break_on_hyphens=False)


def table(rows: Sequence[Cells], left: Sequence[int] = (0,), space: int = 3) -> str:
    """Align cells, to the right except in the `left` columns."""
    widths = [
        max(len(row[column]) for row in rows if column < len(row))
        for column in range(max(map(len, rows)))
    ]
    return "\n".join(
        (" " * space)
        .join(
            cell.ljust(width) if column in left else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=False))
        )
        .rstrip()
        for row in rows
    )


def fits(*tables: str) -> bool:
    return all(len(line) <= WIDTH for each in tables for line in each.splitlines())


def side_by_side(rows: Sequence[Cells]) -> list[str]:
    """A label and then a column for each run, in as many tables as it takes to fit."""
    columns = max(map(len, rows)) - 1

    def tables(number: int) -> list[str]:
        size = math.ceil(columns / number)
        starts = range(1, columns + 1, size)
        return [table([[*row[:1], *row[at : at + size]] for row in rows]) for at in starts]

    attempts = (tables(number) for number in range(1, columns))
    return next((each for each in attempts if fits(*each)), None) or tables(columns)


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
