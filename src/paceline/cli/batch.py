"""`paceline batch`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.options import Value, option, with_settings
from paceline.config import SCHEDULING_OPTIONS
from paceline.engine import DEFAULT_MODEL
from paceline.errors import PacelineError
from paceline.settings import MODEL_VARIABLE, Settings

JOB_OPTIONS = ("device", "threads", "quantization", "replicas", "ray_address", *SCHEDULING_OPTIONS)

_ANSWER_TOKENS = 512
_OUTPUT_HELP = (
    "The results, a line for each row. With --prompt, the table, as .csv, .tsv, .jsonl or .json; "
    "by default it is printed."
)

ModelOption = Annotated[
    str,
    typer.Option(
        "--model",
        metavar="MODEL",
        help="A Hugging Face id, a folder or a GGUF file.",
        envvar=MODEL_VARIABLE,
    ),
]


@with_settings(*JOB_OPTIONS)
def batch(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="IN",
            help="JSON Lines of OpenAI's Batch lines or request bodies; with --prompt, a table.",
        ),
    ],
    output: Annotated[Path | None, option("OUT", _OUTPUT_HELP, "--output", "-o")] = None,
    model: ModelOption = DEFAULT_MODEL,
    prompt: Annotated[Value, option("TEXT", "What to ask of each row, with {column}s.")] = None,
    schema: Annotated[
        Path | None, option("FILE", "A JSON Schema; each of its fields becomes a column.")
    ] = None,
    max_tokens: Annotated[
        int | None, option("N", f"The longest answer to --prompt. Default: {_ANSWER_TOKENS}.")
    ] = None,
    temperature: Annotated[float | None, option("T", "For --prompt. Default: 0.")] = None,
    *,
    settings: Settings,
) -> None:
    """Run a file of requests, or a prompt over a table, with no server. A rerun resumes it."""
    if prompt is None:
        if (schema, max_tokens, temperature) != (None, None, None):
            raise PacelineError("--schema, --max-tokens and --temperature need --prompt")
        _run_requests(file, output, model, settings)
        return
    from paceline.cli.tables import run_and_write
    from paceline.jobs.tables.prompts import PromptJob

    tokens = _ANSWER_TOKENS if max_tokens is None else max_tokens
    job = PromptJob(file, prompt, schema, tokens, temperature or 0.0)
    run_and_write(job, output, model, settings)


def _run_requests(requests: Path, output: Path | None, model: str, settings: Settings) -> None:
    from paceline.cluster.job import finish_job
    from paceline.jobs.report import fail_if_rows_did
    from paceline.jobs.results import ResultFile
    from paceline.jobs.rows import request_rows
    from paceline.jobs.source import Source
    from paceline.jobs.tables.forms import form_of

    if output is None:
        raise PacelineError("give --output for the results, or --prompt if the input is a table")
    if not output.exists() and form_of(output) in ("csv", "tsv"):
        rule = "end it in .jsonl, or give --prompt if the input is a table"
        raise PacelineError(f"results are JSON Lines, so {output} cannot hold them; {rule}")
    source = Source(requests, partial(request_rows, requests))
    with ResultFile(output, source.digest, source.count) as results:
        summary = finish_job(source, results, model, settings)
        results.finish()
    print(*summary, f"Results: {output}", sep="\n")
    fail_if_rows_did(results.counts)
