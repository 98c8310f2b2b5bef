"""A progress bar on the standard error stream."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(
    log_line: str = "",
) -> Iterator[Callable[[str, int | None], Callable[[int], object]]]:
    """Gives a function that starts a stage of so many units, and returns how to count them.

    With no terminal there is no bar, and a stage prints `log_line` with its `title` and `total`.
    """
    from rich.console import Console  # only here, to keep it out of a launch that shows none
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)

        def stage(title: str, total: int | None) -> Callable[[int], object]:
            if log_line and bar.disable:
                print(log_line.format(title=title, total=total), file=sys.stderr)
            bar.reset(task, description=title, total=total)
            return lambda done: bar.update(task, completed=done)

        yield stage
