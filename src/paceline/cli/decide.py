"""`paceline decide`."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from paceline.cli.batch import JOB_OPTIONS, ModelOption
from paceline.cli.options import Value, Values, option, with_settings
from paceline.settings import Settings

DEFAULT_JUDGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # smaller ones do little better than chance
_OUTPUT_HELP = "Where the answers go; the same command then resumes. Default: standard output."


@with_settings(*JOB_OPTIONS)
def decide(
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="One JSON request, JSON Lines of them, or a CSV."),
    ],
    output: Annotated[Path | None, option("OUT", _OUTPUT_HELP, "--output", "-o")] = None,
    model: ModelOption = DEFAULT_JUDGE,
    column: Annotated[Value, option("NAME", "The CSV's column of texts.")] = None,
    question: Annotated[
        Values, option("[NAME=]TEXT", "A yes/no question about each text. Repeatable.")
    ] = None,
    truth: Annotated[
        Values, option("NAME", "The CSV's column of true answers, for each question.")
    ] = None,
    *,
    settings: Settings,
) -> None:
    """Answer questions about texts from a file, with no server, and score them if it can."""
    from paceline.cluster.job import finish_job
    from paceline.jobs.decisions import DecisionJob
    from paceline.jobs.report import accuracy_lines, fail_if_rows_did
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
            report = finish_job(job.source, results, model, settings)
            if output:
                job.write(output, results)
            else:
                sys.stdout.buffer.writelines(job.answers(results))
                sys.stdout.flush()
            if not job.is_single:
                columns = job.table.truth_columns if job.table else {}
                report += accuracy_lines(job.scores(results), columns)
                print(*report, sep="\n", file=sys.stdout if output else sys.stderr)
    fail_if_rows_did(results.counts)
