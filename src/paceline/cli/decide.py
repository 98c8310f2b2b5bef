"""`paceline decide`."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.cli.batch import JOB_OPTIONS, ModelOption
from paceline.cli.options import with_settings
from paceline.settings import Settings

if TYPE_CHECKING:
    from paceline.jobs.accuracy import Score

DEFAULT_JUDGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # smaller ones do little better than chance


@with_settings(*JOB_OPTIONS)
def decide(
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="One JSON request, JSON Lines of them, or a CSV."),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT",
            help="Where the answers go; the same command then resumes. Default: standard output.",
        ),
    ] = None,
    model: ModelOption = DEFAULT_JUDGE,
    column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The CSV's column of texts.")
    ] = None,
    question: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]TEXT", help="A yes/no question about each text. Repeatable."),
    ] = None,
    truth: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="The CSV's column of true answers, for each question."),
    ] = None,
    *,
    settings: Settings,
) -> None:
    """Answer questions about texts from a file, with no server, and score them if it can."""
    from paceline.cli.jobs import fail_if_rows_did, run
    from paceline.jobs.decisions import DecisionJob
    from paceline.jobs.results import ResultFile

    job = DecisionJob(file, column, question or [], truth or [])
    if job.table and job.table.is_legacy:
        print(f"{file} is not UTF-8, so it is read as Windows-1252.", file=sys.stderr)
    with TemporaryDirectory(prefix="paceline-") as scratch:
        kept = output and not job.is_single
        path = Path(f"{output}.results.jsonl" if kept else f"{scratch}/results.jsonl")
        with ResultFile(path, job.source.digest, job.source.count) as results:
            if output:
                job.check_output(output, results)
            report = run(job.source, results, model, settings)
            if output:
                job.write(output, results)
            else:
                sys.stdout.buffer.writelines(job.answers(results))
                sys.stdout.flush()
            if not job.is_single:
                columns = job.table.truth_columns if job.table else {}
                report += _accuracy(job.scores(results), columns)
                print(*report, sep="\n", file=sys.stdout if output else sys.stderr)
    fail_if_rows_did(results.tally)


def _accuracy(scores: Mapping[str, "Score"], columns: Mapping[str, str]) -> Iterator[str]:
    for name, score in scores.items():
        against = f"column {columns[name]!r}" if name in columns else "the expected answers"
        yes = f", {score.rows[True]:,} of them yes" if score.odds else ""
        yield f"\n{name!r} against {against}: {score.rows.total():,} rows{yes}"
        if (accuracy := score.balanced_accuracy) is None:
            yield "  no score, which needs rows with at least two different true answers"
        else:
            yield f"  balanced accuracy  {accuracy:.1%}" + (" at threshold 0.5" if yes else "")
        if ranking := score.ranking():
            yield f"  AUC                {ranking.auc:.3f}"
            yield (
                f"  best threshold     {ranking.best_threshold:.6g}, with a balanced accuracy of "
                f"{ranking.best_balanced_accuracy:.1%} on these same rows"
            )
        if score.unreadable:
            yield (
                f"  left out           {score.unreadable:,}, whose true answer this question "
                f"cannot have; the first is on line {score.first_unreadable_line}"
            )
