"""`paceline decide`."""

from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.batch import JOB_OPTIONS, ModelOption
from paceline.cli.options import Value, Values, option, with_settings
from paceline.settings import Settings

DEFAULT_JUDGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # smaller ones do little better than chance
_OUTPUT_HELP = (
    "Where the answers go, as .csv, .tsv, .jsonl or .json; the same command then resumes. "
    "Default: standard output."
)


@with_settings(*JOB_OPTIONS)
def decide(
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="A table, one JSON request, or JSON Lines of them."),
    ],
    output: Annotated[Path | None, option("OUT", _OUTPUT_HELP, "--output", "-o")] = None,
    model: ModelOption = DEFAULT_JUDGE,
    column: Annotated[Value, option("NAME", "The table's column of texts.")] = None,
    questions: Annotated[
        Path | None, option("FILE", "Questions of any type about each text, in TOML or JSON.")
    ] = None,
    question: Annotated[
        Values, option("[NAME=]TEXT", "Or a yes/no question, for its probability. Repeatable.")
    ] = None,
    truth: Annotated[
        Values, option("[QUESTION=]COLUMN", "A question's column of true answers. Repeatable.")
    ] = None,
    *,
    settings: Settings,
) -> None:
    """Answer questions about texts from a file, with no server, and score them if it can."""
    from paceline.cli.tables import run_and_write
    from paceline.jobs.tables.decisions import decision_job

    job = decision_job(file, column, question or [], questions, truth or [])
    run_and_write(job, output, model, settings)
