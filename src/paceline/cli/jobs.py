"""What `batch` and `decide` share: a model, a progress bar and a summary."""

import logging
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import timedelta

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from paceline.cluster.ray.session import ray_session
from paceline.engine.launch import launch
from paceline.errors import PacelineError
from paceline.jobs.results import ResultCounts, ResultFile
from paceline.jobs.runner import own_window, run_job
from paceline.jobs.source import Source
from paceline.models import load_model
from paceline.settings import Settings

_LOG_SECONDS = 10  # between lines of progress, where there is no terminal
_INTERRUPTED = 130


def run(source: Source, results: ResultFile, model: str, settings: Settings) -> list[str]:
    """Run the rows that are left, and give the summary's lines."""
    logging.basicConfig(format="%(message)s")
    before = replace(results.tally)
    settings = replace(settings, preset=settings.preset or "offline", served_model_name=None)
    try:
        with _job(source, results, model, settings) as job:
            began = time.monotonic()
            with closing(job), _progress(source.count, before.done) as show:
                for _ in job:
                    show(results.tally)
            seconds = time.monotonic() - began
    except KeyboardInterrupt:
        print(f"Stopped after {results.tally.done:,} of {source.count:,} rows.", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None
    return _summary(before, results.tally, seconds)


@contextmanager
def _job(
    source: Source, results: ResultFile, model: str, settings: Settings
) -> Iterator[Generator[None, None, None]]:
    if not settings.uses_ray:
        with closing(launch(model, settings)) as engine:
            yield run_job(source, results, engine, own_window(engine))
        return
    with ray_session(settings) as share:
        from paceline.cluster.data.jobs import spread_job

        if not settings.ray_address:
            load_model(model)  # one download, in sight, and a bad name fails before any worker
        job = spread_job(source, results, model, share)
        next(job)  # so that loading counts in no rate, as on one process
        yield job


def fail_if_rows_did(tally: ResultCounts) -> None:
    if tally.first_error:
        line, message = tally.first_error
        rows = f"{tally.failed:,} of {tally.done:,} rows failed"
        raise PacelineError(f"{rows}; the first is on line {line}: {message}")


@contextmanager
def _progress(total: int, done_before: int) -> Iterator[Callable[[ResultCounts], None]]:
    console = Console(stderr=True)
    columns = BarColumn(), TextColumn("{task.description}")
    began = logged_at = time.monotonic()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=total, completed=done_before)

        def show(tally: ResultCounts) -> None:
            nonlocal logged_at
            now = time.monotonic()
            text = f"{tally.done:,} of {total:,} rows"
            if tally.failed:
                text += f", {tally.failed:,} failed"
            if rate := (tally.done - done_before) / (now - began):
                left = timedelta(seconds=round((total - tally.done) / rate))
                text += f", {_figure(rate)} rows/s, {left} left"
            bar.update(task, completed=tally.done, description=text)
            if bar.disable and now - logged_at >= _LOG_SECONDS:
                print(text, file=sys.stderr)
                logged_at = now

        yield show


def _summary(before: ResultCounts, after: ResultCounts, seconds: float) -> list[str]:
    earlier = f" ({before.done:,} from an earlier run)" if before.done else ""
    lines = [f"Rows: {after.completed:,} answered, {after.failed:,} failed{earlier}."]
    if rows := after.done - before.done:
        lines.append(f"Time: {seconds:,.1f} s, at {_figure(rows / seconds)} rows/s")
        if generated := after.output_tokens - before.output_tokens:
            lines[-1] += f" and {_figure(generated / seconds)} output tokens/s"
        lines[-1] += "."
    cached = after.cached_tokens / max(after.input_tokens, 1)
    lines.append(
        f"Tokens: {after.input_tokens:,} in ({cached:.0%} from the prefix cache), "
        f"{after.output_tokens:,} out."
    )
    if after.cut_short:
        lines.append(f"Rows cut short by max_tokens or the context: {after.cut_short:,}.")
    return lines


def _figure(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
