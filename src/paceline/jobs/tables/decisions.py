"""`paceline decide`'s jobs: questions about a table's column, and a file of whole requests."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from paceline.errors import InvalidRequest, PacelineError
from paceline.jobs.results import ResultFile
from paceline.jobs.rows import DECISIONS, JobRow, Result, default_id, request_rows
from paceline.jobs.source import Source
from paceline.jobs.tables.accuracy import likeliest, score
from paceline.jobs.tables.accuracy_report import accuracy_lines
from paceline.jobs.tables.forms import (
    Dialect,
    Form,
    Rounded,
    distinct_names,
    json_lines,
    table_lines,
)
from paceline.jobs.tables.job import Job, TableJob
from paceline.jobs.tables.questions import Questions, read_questions, yes_no_questions
from paceline.jobs.tables.table import Table, column_names, opening_bracket
from paceline.jobs.tables.truths import Truths, is_blank, plain
from paceline.protocols.decisions import DecisionRequest
from paceline.protocols.decisions.shapes import Answer

TRUTH_COLUMNS = ("expected", "label", "truth", "answer")

_ANSWERS = TypeAdapter(dict[str, Answer])
_SUFFIXES = {
    "noul": ("", "_confidence", "_probability"),
    "choice": ("", "_confidence"),
    "score": ("", "_confidence", "_score"),
}


def decision_job(
    path: Path,
    column: str | None = None,
    yes_no: Sequence[str] = (),
    questions_file: Path | None = None,
    truths: Sequence[str] = (),
) -> Job:
    if not (column or yes_no or questions_file or truths):
        return RequestsJob(path)
    if not (column and (yes_no or questions_file)):
        raise PacelineError("a table needs both --column and --questions, or --question")
    if yes_no and questions_file:
        raise PacelineError(f"give --questions or --question, not both; add it to {questions_file}")
    questions = read_questions(questions_file) if questions_file else yes_no_questions(yes_no)
    return QuestionsJob(Table(path, [column]), column, questions, truths, bool(yes_no))


class QuestionsJob(TableJob):
    """With `only_probabilities`, each question is a yes/no, and gets that one column."""

    def __init__(
        self,
        table: Table,
        column: str,
        questions: Questions,
        truths: Sequence[str],
        only_probabilities: bool,
    ) -> None:
        super().__init__(table)
        self._questions, self._only_probabilities = questions, only_probabilities
        self._text_at = table.index(column)
        self.added = list(questions) if only_probabilities else _columns(questions)
        self._truths_at = self._named_truths(truths) if truths else self._found_truths()
        self._truths = {name: self._checked_truths(name) for name in self._truths_at}
        # The true answers are left out, so that finished results can be scored against others.
        self.source = Source(table.path, self._rows, json.dumps([self._text_at, questions]))

    def fits(self, row: JobRow, result: Result) -> bool:
        return _answers_its_questions(row, result)

    def cells(self, result: Result) -> tuple[list[object], str | None]:
        answers = [result.body["answers"][name] for name in self._questions]
        if self._only_probabilities:
            return [Rounded(answer["noul"]) for answer in answers], None
        return [cell for answer in answers for cell in _cells(answer)], None

    def report(self, results: ResultFile) -> list[str]:
        columns = {name: self.table.header[at] for name, at in self._truths_at.items()}
        return [*accuracy_lines(score(self.answered(results), pool=False), columns)]

    def _rows(self) -> Iterator[JobRow]:
        for number, record in enumerate(self.table.records(), 1):
            text = record.text(self._text_at)
            body = {"state": text, "questions": self._questions}
            expected = {
                name: self._truths[name].find(record.cells[at])
                for name, at in self._truths_at.items()
            }
            empty = None if text else f"column {self.table.header[self._text_at]} is empty"
            problem = record.problem or empty
            yield JobRow(
                number, record.line, default_id(number), DECISIONS, body, expected, problem
            )

    def _named_truths(self, truths: Sequence[str]) -> dict[str, int]:
        if not any(truths):
            return {}
        pairs = [truth.partition("=")[::2] for truth in truths]
        if not all(name in self._questions and column for name, column in pairs):
            if len(truths) != len(self._questions):
                rule = "as QUESTION=COLUMN, or once for each question, in the same order"
                raise PacelineError(f"give --truth {rule}")
            pairs = list(zip(self._questions, truths, strict=True))
        return {name: self.table.index(column) for name, column in pairs if column}

    def _found_truths(self) -> dict[str, int]:
        """A column with nothing in it that fits is about something else, whatever it is called."""
        found: dict[str, int] = {}
        for name, question in self._questions.items():
            usual = TRUTH_COLUMNS if len(self._questions) == 1 else ()
            truths = Truths(question)
            for at in (at for own in (name, *usual) for at in self.table.indices(own)):
                if at == self._text_at or name in found:
                    continue
                if any(truths.find(given) for _, given in self._given(at)):
                    found[name] = at
                else:
                    unused = f"Column {self.table.header[at]!r} holds no answer to {name!r}"
                    self.notices = [*self.notices, f"{unused}, so it is not used for scoring."]
        return found

    def _checked_truths(self, name: str) -> Truths:
        at, question = self._truths_at[name], self._questions[name]
        column = f"column {self.table.header[at]!r}"
        truths = Truths(question)
        if truths.numbers:
            count = len(truths.answers)
            possible = {str(number) for number in range(count + 1)}
            seen = {key for _, given in self._given(at) if (key := plain(given)) in possible}
            if seen and not seen & {"0", str(count)}:
                raise PacelineError(
                    f"{self.table.path}, {column}: its numbers could count the {count} levels of "
                    f"{name!r} from 0 or from 1; write the levels' own text in it"
                )
            truths = Truths(question, first_level=0 if "0" in seen else 1)
        for line, given in self._given(at):
            truths.require(given, name, f"{self.table.path}, line {line}, {column}")
        return truths

    def _given(self, at: int) -> Iterator[tuple[int, str]]:
        """The cells of a broken row may have slipped into other columns."""
        records = (record for record in self.table.records() if not record.problem)
        return ((record.line, record.text(at)) for record in records if record.text(at))


class RequestsJob(Job):
    """Each row is a request, with questions of its own."""

    def __init__(self, path: Path) -> None:
        opening = opening_bracket(path)
        try:
            self.source = Source(path, partial(request_rows, path, DECISIONS))
        except PacelineError as error:
            if not path.stat().st_size:
                raise
            raise PacelineError(f"{error}; a table needs --column and --questions") from None
        is_list = opening == "[" or path.suffix.lower() in (".jsonl", ".ndjson")
        self.is_single = self.source.count == 1 and not is_list
        if self.is_single:
            DecisionRequest.of(next(self.source.rows()).body)
        for row in self.source.rows():
            if row.expected and _is_request(row):
                for name, given in row.expected.items():
                    if not is_blank(given):
                        truths = Truths(row.body["questions"][name])
                        truths.require(given, name, f"{path}, line {row.line}")

    def fits(self, row: JobRow, result: Result) -> bool:
        return _answers_its_questions(row, result)

    def output(self, results: ResultFile, form: Form | None) -> Iterator[bytes]:
        ordered = (result for _, result in self.answered(results))
        if form in ("csv", "tsv"):
            header = column_names(self.source.path, map(_flat, self.answered(results)))
            header.sort(key=lambda name: name == "error")
            rows = ([*map(cells.get, header)] for cells in map(_flat, self.answered(results)))
            yield from table_lines(header, rows, form, Dialect())
        elif self.is_single and form != "jsonl":
            result = next(ordered)
            if result.failed:
                raise PacelineError(result.body["error"]["message"])
            yield json.dumps(result.body, indent=2, ensure_ascii=False).encode() + b"\n"
        else:
            yield from json_lines(map(_document, ordered), form or "jsonl")

    def report(self, results: ResultFile) -> list[str]:
        return [*accuracy_lines(score(self.answered(results)), {})]


def _is_request(row: JobRow) -> bool:
    """If not, it will fail in its own words when it runs."""
    try:
        DecisionRequest.of(row.body)
    except (InvalidRequest, RecursionError):
        return False
    return not row.problem


def _answers_its_questions(row: JobRow, result: Result) -> bool:
    try:
        answers = _ANSWERS.validate_python(result.body.get("answers"), strict=True)
    except ValidationError:
        return False
    asked = {name: question["type"] for name, question in row.body["questions"].items()}
    return {name: answer["type"] for name, answer in answers.items()} == asked


def _columns(typed: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """For questions, or for their answers."""
    return [name + suffix for name, one in typed.items() for suffix in _SUFFIXES[one["type"]]]


def _cells(answer: Mapping[str, Any]) -> list[object]:
    if answer["type"] == "noul":  # its confidence is that of a choice between two
        return [likeliest(answer), Rounded(abs(2 * answer["noul"] - 1)), Rounded(answer["noul"])]
    expected_level = [Rounded(answer["score"])] if answer["type"] == "score" else []
    return [likeliest(answer), Rounded(answer["confidence"]), *expected_level]


def _flat(answered: tuple[JobRow, Result]) -> dict[str, object]:
    row, result = answered
    own = {"custom_id": result.id, "state": row.body.get("state")}
    if result.failed:
        return own | {"error": f"line {result.line}: {result.body['error']['message']}"}
    answers = result.body["answers"]
    names = [f"paceline_{n}" if n in (*own, "error") else n for n in _columns(answers)]
    cells = [cell for answer in answers.values() for cell in _cells(answer)]
    return own | dict(zip(distinct_names(names), cells, strict=True))


def _document(result: Result) -> dict[str, Any]:
    body = result.body
    if result.failed:
        body = {"error": {**body["error"], "line": result.line}}
    return {"custom_id": result.id, **body}
