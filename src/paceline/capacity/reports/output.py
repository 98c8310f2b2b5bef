"""Where a study's results go: the terminal, and run files."""

import sys
from collections.abc import Mapping
from pathlib import Path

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
