"""What a job tells the person who runs it: its progress and its summary."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from paceline.errors import PacelineError
from paceline.jobs.results import ResultCounts
from paceline.jobs.time_left import Underway, seconds_left

_LOG_SECONDS = 10  # between lines of progress, where there is no terminal


def fail_if_rows_did(counts: ResultCounts) -> None:
    if counts.first_error:
        line, message = counts.first_error
        rows = f"{counts.failed:,} of {counts.done:,} rows failed"
        raise PacelineError(f"{rows}; the first is on line {line}: {message}")


@contextmanager
def progress(
    total: int, before: ResultCounts
) -> Iterator[Callable[[ResultCounts, Underway | None], None]]:
    console = Console(stderr=True)
    columns = BarColumn(), TextColumn("{task.description}")
    began = logged_at = time.monotonic()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=total, completed=before.done)

        def show(counts: ResultCounts, underway: Underway | None) -> None:
            nonlocal logged_at
            now = time.monotonic()
            text = f"{counts.done:,} of {total:,} rows"
            if counts.failed:
                text += f", {counts.failed:,} failed"
            if left := seconds_left(total, before, counts, underway, now - began):
                rate = (counts.done - before.done) / (now - began)
                text += f", {_figure(rate)} rows/s, {timedelta(seconds=round(left))} left"
            bar.update(task, completed=counts.done, description=text)
            if bar.disable and now - logged_at >= _LOG_SECONDS:
                print(text, file=sys.stderr)
                logged_at = now

        yield show


def summary(before: ResultCounts, after: ResultCounts, seconds: float) -> list[str]:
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
