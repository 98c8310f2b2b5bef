"""Keeps a job from mixing decisions that were read in different ways."""

from paceline.errors import PacelineError
from paceline.jobs.results import ResultFile
from paceline.jobs.rows import DECISIONS, JobRow
from paceline.jobs.source import Source


def check_earlier_results(source: Source, results: ResultFile) -> None:
    """Results of version 1 read a question's criteria in just the order in which they were given.

    Any other result is what it would be today, and a job with no decision left adds none.
    """
    if not any(results.of_version_1):
        return
    has_earlier = has_more = False
    for row in source.rows():
        if row.url == DECISIONS and not row.problem:
            has_more |= not results.has(row.number)
            has_earlier |= bool(results.of_version_1[row.number - 1]) and _has_criteria(row)
    if has_earlier and has_more:
        raise PacelineError(
            f"{results.path.name} holds decisions of an earlier Paceline, which favoured the first "
            "option, so they cannot be mixed with new ones. They are kept; to answer every row "
            "afresh, run the job again with another output, or as a new batch"
        )


def _has_criteria(row: JobRow) -> bool:
    """The row was answered, so it is well formed."""
    return any(question.get("criteria") for question in row.body["questions"].values())
