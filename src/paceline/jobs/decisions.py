"""`paceline decide`'s job: its three kinds of input, and the answers in the form of each."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from paceline.disk import replacing
from paceline.errors import PacelineError
from paceline.jobs.accuracy import Score, score
from paceline.jobs.results import ResultFile, parse_result
from paceline.jobs.rows import DECISIONS, JobRow, Result, request_rows
from paceline.jobs.source import Source, require_file
from paceline.jobs.table import TextTable
from paceline.protocols.decisions import DecisionRequest
from paceline.protocols.decisions.shapes import Answer
from paceline.protocols.wire import to_json
from paceline.textfiles import UNICODE, json_opening, open_text

_ANSWERS = TypeAdapter(dict[str, Answer])
_OPENING_CHARACTERS = 2**16  # enough to get past any comments


class DecisionJob:
    """Everything that can be checked without a model is checked on making one."""

    def __init__(
        self, path: Path, column: str | None, questions: Sequence[str], truths: Sequence[str]
    ) -> None:
        require_file(path)
        with open_text(path, UNICODE) as file:
            opening = json_opening(file.read(_OPENING_CHARACTERS))
        is_json = opening is not None
        self.table: TextTable | None = None
        self.is_single = False
        if column and questions and not is_json:
            self.table = TextTable(path, column, questions, truths)
            self.source = Source(path, self.table.rows, self.table.recipe)
        elif (column or questions or truths) and is_json:
            rule = "--column, --question and --truth are for CSV"
            raise PacelineError(f"{path} is JSON, whose rows hold their own questions; {rule}")
        elif column or questions or truths:
            raise PacelineError("a table needs both --column and --question")
        else:
            self.source = _requests(path, is_json)
            is_list = opening == "[" or path.suffix.lower() in (".jsonl", ".ndjson")
            self.is_single = self.source.count == 1 and not is_list
        if self.is_single:
            DecisionRequest.of(next(self.source.rows()).body)

    def answers(self, results: ResultFile) -> Iterator[bytes]:
        """The whole output, in the input's order. Every row must have its result."""
        ordered = (result for _, result in self._answered(results))
        if self.table:
            yield from self.table.answered(ordered, any_failed=results.counts.failed > 0)
        elif self.is_single:
            result = next(ordered)
            if result.failed:
                raise PacelineError(result.body["error"]["message"])
            yield json.dumps(result.body, indent=2, ensure_ascii=False).encode() + b"\n"
        else:
            yield from map(_line, ordered)

    def scores(self, results: ResultFile) -> dict[str, Score]:
        return score(self._answered(results))

    def check_output(self, path: Path, results: ResultFile) -> None:
        """An output names no job, so it is this job's only if the results reproduce it."""
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            return
        if path.is_file() and results.counts.done == self.source.count:
            own = hashlib.sha256()
            for piece in self.answers(results):
                own.update(piece)
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").digest() == own.digest():
                    return
        raise PacelineError(f"{path} exists, and is never overwritten; choose another output")

    def write(self, path: Path, results: ResultFile) -> None:
        self.check_output(path, results)
        with replacing(path) as file:
            file.writelines(self.answers(results))

    def _answered(self, results: ResultFile) -> Iterator[tuple[JobRow, Result]]:
        for row, result in zip(self.source.rows(), map(parse_result, results.lines()), strict=True):
            if not (result.failed or _fits(row, result)):
                raise PacelineError(
                    f"{results.path}: the result for line {row.line} has been changed, and no "
                    "longer answers its questions; delete it, and the row will be run again"
                )
            yield row, result


def _fits(row: JobRow, result: Result) -> bool:
    try:
        answers = _ANSWERS.validate_python(result.body.get("answers"), strict=True)
    except ValidationError:
        return False
    asked = {name: question["type"] for name, question in row.body["questions"].items()}
    return {name: answer["type"] for name, answer in answers.items()} == asked


def _requests(path: Path, is_json: bool) -> Source:
    try:
        return Source(path, partial(request_rows, path, DECISIONS))
    except PacelineError as error:
        if is_json or not path.stat().st_size:
            raise
        raise PacelineError(f"{error}; a CSV of texts needs --column and --question") from None


def _line(result: Result) -> bytes:
    body = result.body
    if result.failed:
        body = {"error": {**body["error"], "line": result.line}}
    return to_json({"custom_id": result.id, **body}).encode() + b"\n"
