"""Rows from CSV and JSON Lines as people save them, with errors that give the line and column."""

import io
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from paceline.errors import PacelineError
from paceline.textfiles import column_key, csv_records, find_header

_NUMBER_BY_DECIMAL_MARK = {
    mark: re.compile(
        rf"[+-]?(?:[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+|\d+|(?=[{mark}]\d))"
        rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}


@dataclass
class Table:
    """The rows of one source, and its columns by key, spelled as the source spells them."""

    source: str
    delimiter: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    rows: list["TableRow"] = field(default_factory=list)

    def has(self, name: str) -> bool:
        return column_key(name) in self.columns

    @cached_property
    def decimal_mark(self) -> str | None:
        """The mark that the unambiguous numbers agree on, which settles the likes of 1,250."""
        cells = (cell for row in self.rows for cell in row.cells.values() if isinstance(cell, str))
        marks = {mark for cell in cells if len(found := _readings(cell)) == 1 for mark in found}
        return marks.pop() if len(marks) == 1 else None


@dataclass(slots=True)
class TableRow:
    """One row's cells by column key. An empty cell is the same as an absent one."""

    table: Table
    place: str
    cells: dict[str, Any]

    def error(self, column: str, problem: str) -> PacelineError:
        spelled = self.table.columns.get(column_key(column), column)
        return PacelineError(f"{self.table.source}, {self.place}, column {spelled:.60}: {problem}")

    def get(self, column: str) -> Any:
        value = self.cells.get(column_key(column))
        return None if isinstance(value, str) and not value.strip() else value

    def text(self, column: str) -> str | None:
        value = self.get(column)
        if isinstance(value, list | dict):
            raise self._expected(column, "text")
        return None if value is None else unicodedata.normalize("NFC", str(value).strip())

    def number(self, column: str) -> float:
        number = self._number(column, whole=False)
        if not 0 <= number < 1e15:
            raise self._expected(column, "a number of at least 0")
        return number

    def count(self, column: str, least: int = 1) -> int:
        number = self._number(column, whole=True)
        if not (least <= number < 1e15 and number.is_integer()):
            raise self._expected(column, f"a whole number of at least {least}")
        return int(number)

    def moment(self, column: str) -> datetime:
        """A date and time. Only year-first forms are read: 01/02 is two different days."""
        try:
            moment = datetime.fromisoformat((self.text(column) or "").replace("/", "-"))
        except ValueError:
            raise self._expected(column, "a time such as 2023-11-16 18:15:46.68") from None
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)

    def _number(self, column: str, whole: bool) -> float:
        """The cell's value, or NaN if it is not a number."""
        text = str(self.get(column))
        if text.isdecimal():
            return float(text)
        readings = _readings(text)
        if len(set(readings.values())) < 2:
            return next(iter(readings.values()), math.nan)
        if self.table.delimiter in (",", None) and "." in text:
            return readings["."]
        if self.table.decimal_mark:
            return readings[self.table.decimal_mark]
        possible = [value for value in readings.values() if value.is_integer() or not whole]
        if len(possible) > 1:
            either = " or ".join(f"{value:g}" for value in sorted(possible))
            raise self.error(column, f"{text!r} is ambiguous; write {either}")
        return possible[0]

    def _expected(self, column: str, what: str) -> PacelineError:
        value = self.get(column)
        found = "nothing" if value is None else f"{value!r:.60}"
        return self.error(column, f"expected {what}, found {found}")


def _readings(text: str) -> dict[str, float]:
    """What `text` means with a decimal point and with a decimal comma, where it means anything."""
    text = unicodedata.normalize("NFKC", text).strip()
    return {
        mark: float(re.sub(rf"[^\deE+\-{mark}]", "", text).replace(mark, "."))
        for mark, pattern in _NUMBER_BY_DECIMAL_MARK.items()
        if pattern.fullmatch(text)
    }


def table_of_objects(source: str, objects: Iterable[tuple[str, Any]]) -> Table:
    """A table from mappings, each given with where it is."""
    table = Table(source)
    for place, value in objects:
        if not isinstance(value, Mapping):
            raise PacelineError(f"{source}, {place}: expected an object, found {value!r:.60}")
        cells = {column_key(str(name)): cell for name, cell in value.items()}
        if len(cells) < len(value):
            raise PacelineError(f"{source}, {place}: two keys are spellings of the same name")
        table.columns.update(zip(cells, map(str, value), strict=True))
        table.rows.append(TableRow(table, place, cells))
    return table


def table_of_csv(source: str, text: str, known: Collection[str]) -> Table:
    """A table from delimited text, whose header is the first line with two of the `known` names."""
    known_keys = {column_key(name) for name in known}
    header = find_header(io.StringIO(text), known_keys, least=2)
    if header is None:
        first = text.strip().partition("\n")[0]
        found = f"it starts with {first!r:.80}" if first else "it is empty"
        example = "arrival,prompt_tokens,output_tokens"
        raise PacelineError(f"{source} has no header such as {example}; {found}")
    skipped, delimiter = header
    lines = _csv_lines(source, text, delimiter, skipped)
    header_line, names = next(lines)
    keys = [column_key(name) for name in names]
    for key, name in zip(keys, names, strict=True):
        if key in known_keys and keys.count(key) > 1:
            raise PacelineError(f"{source}, line {header_line}: column {name} appears twice")
    columns = {key: name.strip() for key, name in zip(keys, names, strict=True) if key}
    table = Table(source, delimiter, columns)
    for line, cells in lines:
        if "".join(cells[len(keys) :]).strip():
            raise PacelineError(
                f"{source}, line {line}, column {len(keys) + 1}: the header has only {len(keys)} "
                f"columns; put quotes round any value that contains {delimiter!r}"
            )
        if cells != names:  # files joined end to end repeat their header
            table.rows.append(TableRow(table, f"line {line}", dict(zip(keys, cells, strict=False))))
    return table


def _csv_lines(
    source: str, text: str, delimiter: str, skipped: int
) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold something, each with the line that it starts on."""
    for record in csv_records(io.StringIO(text), delimiter, skipped, len(text)):
        if record.problem:
            raise PacelineError(f"{source}, line {record.line}: {record.problem}")
        yield record.line, record.cells
