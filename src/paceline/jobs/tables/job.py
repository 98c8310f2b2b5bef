"""What the jobs of this package have in common: an output that is made once every row is done."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

from paceline.disk import replacing
from paceline.errors import PacelineError
from paceline.jobs.results import ResultFile, parse_result
from paceline.jobs.rows import JobRow, Result
from paceline.jobs.source import Source
from paceline.jobs.tables.forms import Form, form_of, table_lines
from paceline.jobs.tables.table import Table


class Job(ABC):
    """Everything that can be checked without a model is checked on making one."""

    source: Source
    is_single = False  # one request, which needs neither resuming nor a summary
    notices: Sequence[str] = ()  # to be shown before it runs

    @abstractmethod
    def output(self, results: ResultFile, form: Form | None) -> Iterator[bytes]:
        """In the input's order, and by default in its form. Every row must have its result."""

    @abstractmethod
    def fits(self, row: JobRow, result: Result) -> bool:
        """Whether a stored result that did not fail has the shape that the row's reply would."""

    def report(self, results: ResultFile) -> list[str]:
        """What follows the summary."""
        return []

    def check_rows(self, results: ResultFile) -> None:
        """Raise if a row that the engine answered is still of no use."""
        return

    def check_output(self, path: Path, results: ResultFile) -> None:
        """An output names no job, so it is this job's only if the results reproduce it."""
        form = form_of(path)
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            return
        if path.is_file() and results.counts.done == self.source.count:
            own = hashlib.sha256()
            for piece in self.output(results, form):
                own.update(piece)
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").digest() == own.digest():
                    return
        raise PacelineError(f"{path} exists, and is never overwritten; choose another output")

    def write(self, path: Path, results: ResultFile) -> None:
        self.check_output(path, results)
        with replacing(path) as file:
            file.writelines(self.output(results, form_of(path)))

    def answered(self, results: ResultFile) -> Iterator[tuple[JobRow, Result]]:
        for row, result in zip(self.source.rows(), map(parse_result, results.lines()), strict=True):
            if not (result.failed or self.fits(row, result)):
                raise PacelineError(
                    f"{results.path}: the result for line {row.line} has been changed, and no "
                    "longer answers its request; delete it, and the row will be run again"
                )
            yield row, result


class TableJob(Job):
    """Gives a table back with the `added` columns, and with one for errors if there are any."""

    added: list[str]

    def __init__(self, table: Table) -> None:
        self.table = table
        if table.is_legacy:
            self.notices = [f"{table.path} is not UTF-8, so it is read as Windows-1252."]

    @abstractmethod
    def cells(self, result: Result) -> tuple[list[object], str | None]:
        """For the added columns, and what is wrong with them, if anything."""

    def output(self, results: ResultFile, form: Form | None) -> Iterator[bytes]:
        has_errors = bool(results.counts.failed or results.counts.cut_short)
        header = self.table.extended_header(self.added + ["error"] * has_errors)

        def rows() -> Iterator[list[object]]:
            answered = zip(self.table.records(), self.answered(results), strict=True)
            for record, (_, result) in answered:
                cells, problem = self.cells(result) if not result.failed else self._none(result)
                error = problem and f"line {result.line}: {problem}"
                yield [*record.cells, *cells, *[error] * has_errors]

        return table_lines(header, rows(), form or self.table.form, self.table.dialect)

    def _none(self, result: Result) -> tuple[list[object], str | None]:
        return [None] * len(self.added), result.body["error"]["message"]
