"""Where a study's progress and results go: the terminal, and run files."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from paceline.errors import PacelineError
from paceline.telemetry.run import Run


def check_output(path: Path, workload_file: Path | None = None) -> None:
    """Called before a long run, so that a typing mistake does not cost its result."""
    if path.is_dir() or not path.parent.is_dir():
        problem = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise PacelineError(f"cannot write {path}: {problem}")
    if workload_file and workload_file.resolve() == path.resolve():
        raise PacelineError(f"{workload_file} is the workload; write the run to another file")


def save_and_print(files: Mapping[Path, Run], report: str) -> None:
    """A full disk still leaves the report, and a closed pipe still leaves the files."""
    try:
        for path, run in files.items():
            run.save(path)
        if files:
            print("Wrote " + "\n      ".join(map(str, files)) + "\n", file=sys.stderr)
    finally:
        print(report, flush=True)


@contextlib.contextmanager
def progress_bar(
    log_stages: bool = False,
) -> Iterator[Callable[[str, int | None], Callable[[int], object]]]:
    """Gives a function that starts a stage of so many units, and returns how to count them.

    With no terminal there is no bar, and `log_stages` prints a line for each stage instead.
    """
    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)

        def stage(title: str, total: int | None) -> Callable[[int], object]:
            if log_stages and bar.disable:
                print(f"{title}: up to {total:,} requests", file=sys.stderr)
            bar.reset(task, description=title, total=total)
            return lambda done: bar.update(task, completed=done)

        yield stage
