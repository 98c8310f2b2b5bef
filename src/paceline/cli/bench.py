"""`paceline bench`."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.cli import workloads
from paceline.cli.workloads import Value, Values, option
from paceline.config import DEFAULT_GAP_SECONDS, DEFAULT_TTFT_SECONDS
from paceline.constraints import Count, PositiveDuration, checked
from paceline.errors import PacelineError
from paceline.settings import Settings

if TYPE_CHECKING:
    from paceline.capacity.loadgen.load import LoadGenerator
    from paceline.telemetry.run import Run

_FIXED_LOAD_SECONDS = 600.0
_STEP_REQUESTS = 200
_INTERRUPTED = 128 + signal.SIGINT


@workloads.with_traffic()
def bench(
    url: Annotated[
        str,
        typer.Argument(metavar="URL", help="Any OpenAI-compatible server, or one of its routes."),
    ],
    workload: workloads.WorkloadName = None,
    *,
    ttft: Annotated[Value, option("DURATION", "Budget for the first token, such as 1s.")] = None,
    gap: Annotated[Value, option("DURATION", "Budget for every gap between tokens.")] = None,
    latency: workloads.Latency = None,
    percentile: workloads.Percentile = "90",
    headroom: workloads.Headroom = "30%",
    traffic: workloads.TrafficOptions,
    think_time: Annotated[
        Values,
        option("DURATION", "A pause between requests. Default 0 for --clients, and 30s for users."),
    ] = None,
    requests: Annotated[
        Values,
        option(
            "N", "The most to send, in a run or a step. Default 200, or all of a replayed file."
        ),
    ] = None,
    duration: Annotated[
        Value,
        option("DURATION", "The longest to keep sending. Default 10min, or 20s and up for a step."),
    ] = None,
    timeout: Annotated[
        str, option("DURATION", "When a request counts as failed. Default 2min.")
    ] = "2min",
    prompts: workloads.Prompts = None,
    time_scale: workloads.TimeScale = None,
    length_scale: workloads.LengthScale = None,
    seed: workloads.Seed = None,
    model: Annotated[
        Value, option("NAME", "The name to ask for. Default: the first that it lists.", "--model")
    ] = None,
    api_key: workloads.ApiKey = None,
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
    from paceline.capacity.analysis.knee import measure
    from paceline.capacity.loadgen.load import LoadGenerator, find_knee
    from paceline.capacity.loadgen.remote import Remote
    from paceline.capacity.reports.knee_report import knee_report
    from paceline.capacity.reports.report import report
    from paceline.capacity.simulation.experiment import prepared

    remote = Remote.at(url, Settings.from_env(api_key=api_key).api_key)
    budget = workloads.budget_of(ttft, gap, latency, percentile)
    has_budget = bool(ttft or gap or latency)
    fixed_load = traffic["rate"] or traffic["clients"] or time_scale
    searching = not fixed_load and (has_budget or not workload)
    if no_stream and gap:
        raise PacelineError("--gap needs streams to measure, so it cannot go with --no-stream")
    if not has_budget:
        budget = replace(budget, ttft=DEFAULT_TTFT_SECONDS, gap=DEFAULT_GAP_SECONDS)
    traffic["think_time"] = None if searching else think_time
    source = workloads.WorkloadSource.read(workload, traffic, prompts, api_key)
    how = workloads.one_of_each(
        {"time_scale": time_scale, "length_scale": length_scale, "seed": seed}
    )
    counts = workloads.one_of_each({"requests": requests, "think_time": think_time})
    most = checked("--requests", Count, counts.get("requests", _STEP_REQUESTS))
    described = {"requests": most, **workloads.one_of_each(traffic)}
    load = prepared(source.described(**described, **({"rate": 1} if searching else {})), **how)
    if searching or requests:
        load = replace(load, calls=load.calls[:most])
    if searching:
        load.at_rate(1)  # or it has no rate to raise
    size = workloads.sizer(headroom, counts.get("think_time"))
    seconds = None if duration is None else checked("--duration", PositiveDuration, duration)
    patience = checked("--timeout", PositiveDuration, timeout)
    if output:
        workloads.check_output(output, source)

    targets = {"ttft": budget.ttft, "gap": budget.gap} if has_budget or searching else {}
    with (
        LoadGenerator(
            remote, load, model=model, stream=not no_stream, timeout=patience, **targets
        ) as generator,
        _stopped_by_interrupt(generator),
        _stages() as stage,
    ):
        if searching:
            run = find_knee(generator, load, budget, seconds, stage)
        else:
            counter = stage("Sending", len(load.calls))
            run = generator.run(load, seconds or _FIXED_LOAD_SECONDS, counter)
    if run is None:
        typer.echo("Interrupted before any reply had come.", err=True)
        raise typer.Exit(_INTERRUPTED)
    if searching:
        run = size(run)
    elif has_budget:
        diagnosis = measure(run, 0, budget).diagnosis
        run = replace(run, summary=replace(run.summary, diagnosis=diagnosis))
    _warn_of(generator.problems)
    verdict = budget if has_budget else None
    text = knee_report(run) if searching else report([run], {}, verdict)
    workloads.finish(text, {output: run} if output else {})
    _exit_as_it_went(run, generator)


def _warn_of(problems: dict[str, str]) -> None:
    """These are the server's words, which may quote a prompt, so no run file holds them."""
    from paceline.capacity.reports.text import printable

    for problem in problems.values():
        typer.echo(f"A request failed: {printable(problem)}", err=True)


def _exit_as_it_went(run: "Run", generator: "LoadGenerator") -> None:
    from paceline.capacity.reports.text import printable

    if generator.stopped:
        raise typer.Exit(_INTERRUPTED)
    if run.summary.failed == run.summary.requests:
        first = next(iter(generator.problems.values()))
        raise PacelineError(f"every request failed: {printable(first)}")


@contextlib.contextmanager
def _stopped_by_interrupt(generator: "LoadGenerator") -> Iterator[None]:
    before = signal.signal(signal.SIGINT, lambda *_: generator.stop())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextlib.contextmanager
def _stages() -> Iterator[Callable[[str, int], Callable[[int], object]]]:
    """A bar on a terminal. A log, as in CI, gets a line for each stage."""
    with workloads.progress_bar() as start:

        def stage(title: str, total: int) -> Callable[[int], object]:
            if not sys.stderr.isatty():
                typer.echo(f"{title}: up to {total:,} requests", err=True)
            return start(title, total)

        yield stage
