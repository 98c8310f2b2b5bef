"""The `paceline` command.

Launch time counts, so each command's module imports its heavy parts inside its function.
"""

import errno
import io
import os
import sys
from typing import Annotated, NoReturn

import typer

from paceline.cli.batch import batch
from paceline.cli.bench import bench
from paceline.cli.calibrate import calibrate
from paceline.cli.chat import chat
from paceline.cli.decide import decide
from paceline.cli.models import models
from paceline.cli.plan import plan
from paceline.cli.rekey import rekey
from paceline.cli.serve import serve
from paceline.cli.sigterm import exit_on_sigterm
from paceline.cli.simulate import simulate
from paceline.cli.view import view
from paceline.errors import PacelineError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (serve, chat, batch, decide, bench, calibrate, simulate, plan, view, rekey):
    app.command()(_command)
app.add_typer(models, name="models")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"paceline {version('paceline')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """A fast language-model server for your own machine, which says where the time went."""


def main() -> None:
    """Run the command line. An error that the user can act on is one line and exit status 1."""
    if os.getpid() == 1:
        exit_on_sigterm()
    if isinstance(sys.stdout, io.TextIOWrapper):  # an id may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="paceline")
    except PacelineError as error:
        _fail(str(error))
    except OSError as error:
        if not (error.filename or error.errno in (errno.ENOSPC, errno.EDQUOT)):
            raise
        _fail(f"cannot use {error.filename or 'the output'}: {error.strerror}")


def _fail(message: str) -> NoReturn:
    from paceline.capacity.reports.text import printable

    sys.exit(f"paceline: {printable(' '.join(message.splitlines()))}")


if __name__ == "__main__":
    main()
