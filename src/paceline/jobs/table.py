"""A CSV of texts as rows of decisions, and the same table again with the answers beside it."""

import codecs
import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

from paceline.errors import InvalidRequest, PacelineError
from paceline.jobs.rows import DECISIONS, MAX_ROW_CHARACTERS, JobRow, Result, default_id
from paceline.protocols.decisions import DecisionRequest
from paceline.protocols.decisions.requests import MAX_ID_CHARACTERS
from paceline.textfiles import (
    UNICODE_OR_1252,
    CsvRecord,
    column_key,
    csv_records,
    encoding_problem,
    find_header,
    open_text,
)

TRUTH_COLUMNS = ("expected", "label", "truth", "answer")

_NAMED_QUESTION = re.compile(r"([\w-]+)=(.*)", re.DOTALL)
_FORMULA = re.compile(r"\s*[=@]|\s*[+-](?![\d.,]*(?:[eE][+-]?\d+)?%?\s*$)")


class TextTable:
    """Asks each of `questions` about the text in `column`. `truths` name their answers' columns."""

    def __init__(
        self, path: Path, column: str, questions: Sequence[str], truths: Sequence[str] = ()
    ) -> None:
        self.path = path
        with open_text(path, UNICODE_OR_1252) as file:
            self._encoding = file.encoding
            # Plain ASCII can pass for Windows-1252, and deserves no notice.
            self.is_legacy = self._encoding == "cp1252" and not all(map(str.isascii, file))
        self._questions = _questions(questions)
        self._skipped, self._delimiter = self._find_header(column)
        self._header = next(self._all_records()).cells
        self._text_at = self._index(column)
        for name in self._questions:
            if self._indices(name):
                rule = "name the question's column otherwise, as in --question NAME=TEXT"
                raise PacelineError(f"{path} already has a column {name!r}; {rule}")
        if not truths and len(questions) == 1:
            truths = [n for n in TRUTH_COLUMNS if self._indices(n) not in ([], [self._text_at])][:1]
        elif truths and len(truths) != len(questions):
            raise PacelineError("give --truth once for each --question, in the same order")
        self._truths_at = dict(zip(self._questions, map(self._index, truths), strict=False))

    @property
    def recipe(self) -> str:
        """The true answers are left out, so that finished results can be scored against others."""
        return json.dumps([self._text_at, self._questions])

    @property
    def truth_columns(self) -> dict[str, str]:
        return {name: self._header[at] for name, at in self._truths_at.items()}

    def rows(self) -> Iterator[JobRow]:
        for number, record in enumerate(self._records(), 1):
            text = record.cells[self._text_at].strip()
            body = {"state": text, "questions": self._questions}
            expected = {name: record.cells[at] for name, at in self._truths_at.items()}
            empty = None if text else f"column {self._header[self._text_at]} is empty"
            problem = record.problem or empty
            yield JobRow(
                number, record.line, default_id(number), DECISIONS, body, expected, problem
            )

    def answered(self, results: Iterable[Result], any_failed: bool) -> Iterator[bytes]:
        """The table's lines. `results` are in the order of its rows."""
        echo = SimpleNamespace(write=str)  # with this for a file, `writerow` returns its line
        writer = csv.writer(echo, delimiter=self._delimiter, lineterminator="\n")

        def line(cells: list[str], error: str) -> bytes:
            cells = [*cells, error] if any_failed else cells
            # A spreadsheet would run a cell such as =1+1, and whoever wrote a text chose it.
            safe = ["'" + cell if _FORMULA.match(cell) else cell for cell in cells]
            return str(writer.writerow(safe)).encode(errors="replace")

        if self.is_legacy or self._encoding in ("utf-8-sig", "utf-16"):
            yield codecs.BOM_UTF8  # without which Excel takes UTF-8 for Windows-1252
        error_column = "paceline_error" if self._indices("error") else "error"
        yield line([*self._header, *self._questions], error_column)
        for record, result in zip(self._records(), results, strict=True):
            if result.failed:
                error = f"line {result.line}: {result.body['error']['message']}"
                yield line(record.cells + [""] * len(self._questions), error)
            else:
                answers = result.body["answers"]
                probabilities = [f"{answers[name]['noul']:.6f}" for name in self._questions]
                yield line(record.cells + probabilities, "")

    def _find_header(self, column: str) -> tuple[int, str]:
        if column_key(column) and (found := find_header(self._lines(), [column_key(column)], 1)):
            return found
        first = next((line.strip() for line in self._lines() if line.strip()), None)
        start = f"it starts with {first!r:.120}" if first else "it is empty"
        raise PacelineError(f"{self.path} has no header with the column {column!r}; {start}")

    def _indices(self, name: str) -> list[int]:
        exact = [at for at, own in enumerate(self._header) if own == name]
        key = column_key(name)
        return exact or [at for at, own in enumerate(self._header) if column_key(own) == key]

    def _index(self, name: str) -> int:
        found = self._indices(name)
        if len(found) != 1:
            raise PacelineError(
                f"{self.path} has {len(found) or 'no'} columns called {name!r}; "
                f"its columns are {', '.join(self._header):.200}"
            )
        return found[0]

    def _lines(self) -> Iterator[str]:
        with open_text(self.path, UNICODE_OR_1252) as file:
            yield from (line.replace("\ufeff", "") for line in file)

    def _all_records(self) -> Iterator[CsvRecord]:
        return csv_records(self._lines(), self._delimiter, self._skipped, MAX_ROW_CHARACTERS)

    def _records(self) -> Iterator[CsvRecord]:
        """The rows below the header, each as wide as it."""
        width = len(self._header)
        for record in islice(self._all_records(), 1, None):
            cells, problem = record.cells, record.problem
            if width > 1 and cells == self._header:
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
            yield record._replace(cells=(cells + [""] * width)[:width], problem=problem)


def _questions(given: Sequence[str]) -> dict[str, dict[str, str]]:
    """From TEXT or NAME=TEXT. A question with no name is its own, if it is short enough."""
    questions = {}
    for number, text in enumerate(map(str.strip, given), 1):
        name = text if len(text) <= MAX_ID_CHARACTERS else f"question_{number}"
        if named := _NAMED_QUESTION.fullmatch(text):
            name, text = named[1], named[2].strip()
        if not text or name in questions:
            raise PacelineError(f"--question number {number} is empty, or repeats another's name")
        questions[name] = {"type": "noul", "instructions": text}
    try:
        DecisionRequest.of({"state": "any", "questions": questions})
    except InvalidRequest as error:
        raise PacelineError(f"--question: {error}") from None
    return questions
