"""`paceline batch`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.options import option, with_settings
from paceline.config import SCHEDULING_OPTIONS
from paceline.engine import DEFAULT_MODEL
from paceline.settings import Settings

JOB_OPTIONS = ("device", "threads", "quantization", "replicas", "ray_address", *SCHEDULING_OPTIONS)

ModelOption = Annotated[
    str,
    typer.Option("--model", metavar="MODEL", help="A Hugging Face id, a folder or a GGUF file."),
]


@with_settings(*JOB_OPTIONS)
def batch(
    requests: Annotated[
        Path,
        typer.Argument(metavar="IN", help="JSON Lines: OpenAI's Batch lines, or request bodies."),
    ],
    output: Annotated[Path, option("OUT", "The results, a line for each row.", "--output", "-o")],
    model: ModelOption = DEFAULT_MODEL,
    *,
    settings: Settings,
) -> None:
    """Run a file of requests, with no server. The same command resumes it."""
    from paceline.cluster.job import finish_job
    from paceline.jobs.report import fail_if_rows_did
    from paceline.jobs.results import ResultFile
    from paceline.jobs.rows import request_rows
    from paceline.jobs.source import Source

    source = Source(requests, partial(request_rows, requests))
    with ResultFile(output, source.digest, source.count) as results:
        summary = finish_job(source, results, model, settings)
        results.finish()
    print(*summary, f"Results: {output}", sep="\n")
    fail_if_rows_did(results.counts)
