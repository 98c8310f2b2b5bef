"""`paceline bench`."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from paceline.capacity.studies.options import TrafficOptions
from paceline.cli.options import Value, option
from paceline.cli.traffic import Headroom, Latency, Percentile, with_traffic
from paceline.errors import PacelineError

_INTERRUPTED = 128 + signal.SIGINT


@with_traffic(
    think_time="A pause between requests. Default 0 for --clients, and 30s for users.",
    requests="The most to send, in a run or a step. Default 200, or all of a replayed file.",
)
def bench(
    url: Annotated[
        str,
        typer.Argument(metavar="URL", help="Any OpenAI-compatible server, or one of its routes."),
    ],
    *,
    ttft: Annotated[Value, option("DURATION", "Budget for the first token, such as 1s.")] = None,
    gap: Annotated[Value, option("DURATION", "Budget for every gap between tokens.")] = None,
    latency: Latency = None,
    percentile: Percentile = "90",
    headroom: Headroom = "30%",
    traffic: TrafficOptions,
    duration: Annotated[
        Value,
        option("DURATION", "The longest to keep sending. Default 10min, or 20s and up for a step."),
    ] = None,
    timeout: Annotated[
        str, option("DURATION", "When a request counts as failed. Default 2min.")
    ] = "2min",
    model: Annotated[
        Value, option("NAME", "The name to ask for. Default: the first that it lists.", "--model")
    ] = None,
    no_stream: Annotated[
        bool, typer.Option("--no-stream", help="Ask for whole replies, which have timing headers.")
    ] = False,
    output: Annotated[
        Path | None, option("RUN.json", "Write the run file.", "--output", "-o")
    ] = None,
) -> None:
    """Load a live server, or find the highest rate at which it meets a budget.

    A fixed load is --rate, --clients or a WORKLOAD. Without one, or with a WORKLOAD and a budget
    (--ttft, --gap or --latency), the load is raised in steps to find the knee.
    """
    from paceline.capacity.loadgen.load import LoadGenerator
    from paceline.capacity.reports.knee_report import knee_report
    from paceline.capacity.reports.output import check_output, save_and_print
    from paceline.capacity.reports.report import report
    from paceline.capacity.reports.text import printable
    from paceline.capacity.studies.bench import Bench
    from paceline.capacity.studies.budget import budget_of
    from paceline.capacity.studies.source import server_at
    from paceline.constraints import PositiveDuration, checked
    from paceline.progress import progress_bar

    remote = server_at(url, traffic.api_key)
    if no_stream and gap:
        raise PacelineError("--gap needs streams to measure, so it cannot go with --no-stream")
    budget = budget_of(percentile, ttft=ttft, gap=gap, latency=latency)
    study = Bench(traffic, budget, headroom, duration)
    seconds = checked("--timeout", PositiveDuration, timeout)
    if output:
        check_output(output, study.source.file)

    with (
        LoadGenerator(
            remote, study.workload, study.budget, model=model, stream=not no_stream, timeout=seconds
        ) as generator,
        _on_interrupt(generator.stop),
        progress_bar("{title}: up to {total:,} requests") as stage,
    ):
        run = study.run(generator, stage)
    if run is None:
        typer.echo("Interrupted before any reply had come.", err=True)
        raise typer.Exit(_INTERRUPTED)
    # These are the server's words, which may quote a prompt, so no run file holds them.
    problems = [printable(problem) for problem in generator.problems.values()]
    for problem in problems:
        typer.echo(f"A request failed: {problem}", err=True)
    text = knee_report(run) if study.searching else report([run], {})
    save_and_print({output: run} if output else {}, text)
    if generator.stopped:
        raise typer.Exit(_INTERRUPTED)
    if run.summary.failed == run.summary.requests:
        raise PacelineError(f"every request failed: {problems[0]}")


@contextlib.contextmanager
def _on_interrupt(stop: Callable[[], None]) -> Iterator[None]:
    before = signal.signal(signal.SIGINT, lambda *_: stop())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
