"""Writes rows as CSV, JSON Lines or a JSON array, whichever the output's extension names."""

import codecs
import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

from paceline.errors import PacelineError

Form = Literal["csv", "tsv", "jsonl", "json"]

_FORMS: Mapping[str, Form] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
}
_UNWRITTEN = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".gz", ".zip", ".zst")
_FORMULA = re.compile(r"\s*[=@]|\s*[+-](?![\d.,]*(?:[eE][+-]?\d+)?%?\s*$)")


@dataclass(frozen=True, slots=True)
class Dialect:
    delimiter: str = ","
    has_bom: bool = False  # without one, Excel takes UTF-8 for Windows-1252


class Rounded(float):
    """A figure that a CSV shows with six decimals, and JSON as a number."""

    def __new__(cls, value: float) -> "Rounded":
        return super().__new__(cls, round(value, 6))

    def __str__(self) -> str:
        return f"{self:.6f}"


def form_of(output: Path | None) -> Form | None:
    """None if the name does not say."""
    suffix = output.suffix.lower() if output else ""
    if suffix in _UNWRITTEN:
        raise PacelineError(f"cannot write {output}; end it in .csv, .tsv, .jsonl or .json")
    return _FORMS.get(suffix)


def table_lines(
    header: Sequence[str], rows: Iterable[Sequence[object]], form: Form, dialect: Dialect
) -> Iterator[bytes]:
    """A cell holds any JSON value."""
    if form in ("jsonl", "json"):
        keys = distinct_names(name or f"column_{n}" for n, name in enumerate(header, 1))
        yield from json_lines((dict(zip(keys, row, strict=True)) for row in rows), form)
        return
    echo = SimpleNamespace(write=str)  # with this for a file, `writerow` returns its line
    delimiter = "\t" if form == "tsv" else dialect.delimiter
    writer = csv.writer(echo, delimiter=delimiter, lineterminator="\n")

    def line(cells: Sequence[object]) -> bytes:
        return str(writer.writerow(map(_inert, cells))).encode(errors="replace")

    yield (codecs.BOM_UTF8 if dialect.has_bom else b"") + line(header)
    yield from map(line, rows)


def json_lines(documents: Iterable[object], form: Form) -> Iterator[bytes]:
    texts = (json.dumps(document, separators=(",", ":")).encode() for document in documents)
    if form == "jsonl":
        yield from (text + b"\n" for text in texts)
        return
    yield b"["
    for index, text in enumerate(texts):
        yield (b",\n" if index else b"\n") + text
    yield b"\n]\n"


def cell_text(value: object) -> str:
    if value is None or isinstance(value, str | Rounded):
        return "" if value is None else str(value)
    return json.dumps(value, ensure_ascii=False)


def distinct_names(names: Iterable[str]) -> list[str]:
    """A name that comes again gets a number."""
    taken: dict[str, int] = {}
    for name in names:
        own = name
        while own in taken:
            taken[name] += 1
            own = f"{name}_{taken[name]}"
        taken[own] = 1
    return list(taken)


def _inert(value: object) -> str:
    """A spreadsheet would run a cell such as =1+1, and a text's writer or the model chose it."""
    text = re.sub("\r\n?", "\n", cell_text(value))  # a bare return would end the row unquoted
    return "'" + text if _FORMULA.match(text) else text
