"""Reads a table: a CSV, or JSON objects whose keys are its columns."""

import reprlib
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from paceline.errors import PacelineError
from paceline.jobs.rows import MAX_ROW_CHARACTERS
from paceline.jobs.source import require_file
from paceline.jobs.tables.forms import Dialect, Form, cell_text, distinct_names
from paceline.textfiles import (
    UNICODE,
    UNICODE_OR_1252,
    CsvRecord,
    JsonRecord,
    column_key,
    csv_records,
    encoding_problem,
    find_header,
    json_opening,
    json_records,
    open_text,
)

MAX_COLUMNS = 16_384  # as many as a spreadsheet has

_OPENING_CHARACTERS = 2**16  # enough to get past any comments


class Record(NamedTuple):
    line: int  # on which it starts
    cells: list[Any]  # one for each column
    problem: str | None

    def text(self, column: int) -> str:
        """Texts that look the same are to get the same tokens, whichever program saved them."""
        text = cell_text(self.cells[column]).replace("\N{NO-BREAK SPACE}", " ")
        return unicodedata.normalize("NFC", text).strip()


class Table:
    """`wanted` are names of columns, by which a CSV's header is told from a title above it."""

    def __init__(self, path: Path, wanted: Sequence[str]) -> None:
        self.path = path
        self.is_legacy = False
        self.dialect = Dialect()
        self.form: Form
        if opening := opening_bracket(path):
            self.form = "json" if opening == "[" else "jsonl"
            self.header = column_names(path, (_cells(one) for one in self._json_records()))
            return
        with open_text(path, UNICODE_OR_1252) as file:
            self._encoding = file.encoding
            # Plain ASCII can pass for Windows-1252, and deserves no notice.
            self.is_legacy = self._encoding == "cp1252" and not all(map(str.isascii, file))
        self._skipped, self._delimiter = self._find_header(wanted)
        self.header = next(self._all_csv_records()).cells
        self.form = "tsv" if self._delimiter == "\t" else "csv"
        has_bom = self.is_legacy or self._encoding in ("utf-8-sig", "utf-16")
        self.dialect = Dialect("," if self.form == "tsv" else self._delimiter, has_bom)

    def indices(self, name: str) -> list[int]:
        exact = [at for at, own in enumerate(self.header) if own == name]
        key = column_key(name)
        return exact or [at for at, own in enumerate(self.header) if key and column_key(own) == key]

    def index(self, name: str) -> int:
        found = self.indices(name)
        if len(found) != 1:
            raise PacelineError(
                f"{self.path} has {len(found) or 'no'} columns called {name!r}; "
                f"its columns are {', '.join(self.header):.200}"
            )
        return found[0]

    def extended_header(self, added: Iterable[str]) -> list[str]:
        """No new column takes the name of one that is there."""
        own = [f"paceline_{name}" if self.indices(name) else name for name in added]
        return [*self.header, *distinct_names([*self.header, *own])[len(self.header) :]]

    def records(self) -> Iterator[Record]:
        if self.form in ("csv", "tsv"):
            yield from self._csv_rows()
            return
        for record in self._json_records():
            problem, cells = record.problem, _cells(record)
            if not isinstance(record.value, dict):
                problem = problem or f"expected a JSON object, found {reprlib.repr(record.value)}"
            yield Record(record.line, [cells.get(name) for name in self.header], problem)

    def _json_records(self) -> Iterator[JsonRecord]:
        with open_text(self.path, UNICODE) as file:
            yield from json_records(file, MAX_ROW_CHARACTERS)

    def _find_header(self, wanted: Sequence[str]) -> tuple[int, str]:
        keys = {key for name in wanted if (key := column_key(name))}
        for least in range(len(keys), 0, -1):  # with fewer than all, `index` names the missing one
            if found := find_header(self._lines(), keys, least):
                return found
        first = next((line.strip() for line in self._lines() if line.strip()), None)
        start = f"it starts with {first!r:.120}" if first else "it is empty"
        raise PacelineError(f"{self.path} has no header with the column {wanted[0]!r}; {start}")

    def _lines(self) -> Iterator[str]:
        with open_text(self.path, UNICODE_OR_1252) as file:
            yield from (line.replace("\ufeff", "") for line in file)

    def _all_csv_records(self) -> Iterator[CsvRecord]:
        return csv_records(self._lines(), self._delimiter, self._skipped, MAX_ROW_CHARACTERS)

    def _csv_rows(self) -> Iterator[Record]:
        width = len(self.header)
        for record in islice(self._all_csv_records(), 1, None):
            cells, problem = record.cells, record.problem
            if width > 1 and cells == self.header:
                continue  # files joined end to end repeat their header
            if width == 1 and (problem or len(cells) > 1):
                cells, problem = [record.text], None  # a plain list of texts needs no quotes
            elif "".join(cells[width:]).strip():
                problem = problem or (
                    f"the row has {len(cells)} columns and the header {width}; "
                    f"put quotes round any value that contains {self._delimiter!r}"
                )
                cells = [*cells[: width - 1], self._delimiter.join(cells[width - 1 :])]
            problem = problem or encoding_problem(record.text, self._encoding)
            yield Record(record.line, (cells + [""] * width)[:width], problem)


def opening_bracket(path: Path) -> str | None:
    """None unless the file is JSON."""
    require_file(path)
    with open_text(path, UNICODE) as file:
        return json_opening(file.read(_OPENING_CHARACTERS))


def column_names(path: Path, rows: Iterable[Iterable[str]]) -> list[str]:
    """Every name that any of the rows has, in the order of first use."""
    names: dict[str, None] = {}
    for row in rows:
        names |= dict.fromkeys(row)
        if len(names) > MAX_COLUMNS:
            raise PacelineError(f"{path} makes a table of more than {MAX_COLUMNS:,} columns")
    return list(names)


def _cells(record: JsonRecord) -> dict[str, Any]:
    """A data frame writes NaN for an empty cell."""
    cells = record.value if isinstance(record.value, dict) else {}
    return {name: None if cell != cell else cell for name, cell in cells.items()}
