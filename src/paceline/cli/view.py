"""`paceline view`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.options import Value, option
from paceline.cli.traffic import ApiKey
from paceline.disk import replacing
from paceline.errors import PacelineError
from paceline.settings import OPTIONS

_RUNS_HELP = "Run files, or the URL of a Paceline server for its recent past."


def view(
    runs: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help=_RUNS_HELP)] = None,
    *,
    output: Annotated[
        Path | None,
        option("PAGE.html", "Write the report as one self-contained file.", "--output", "-o"),
    ] = None,
    port: Annotated[
        Value, option("PORT", "Serve the page on this port. Default: any free one.", "--port")
    ] = None,
    api_key: ApiKey = None,
) -> None:
    """Show runs as a report with a step-by-step player, or with no RUN, try settings on sliders.

    The figures are printed too, and several runs are compared with the first. Without -o the page
    is served until Ctrl-C, unless there are runs and the output is not a terminal.
    """
    from paceline.capacity.reports.comparison import report_on
    from paceline.capacity.reports.output import check_output
    from paceline.capacity.studies.source import server_at
    from paceline.telemetry.run import Run
    from paceline.web.page import page
    from paceline.web.report import report_json

    names = runs or []
    number = OPTIONS["port"].parse(port or 0)
    if output:
        _check_page(output, names, port)
        check_output(output)
    shown = [
        server_at(name, api_key).recent_run(steps=True) if "://" in name else Run.load(name)
        for name in names
    ]
    names = _shortened(names)
    report = report_json(shown, names) if shown else "null"
    if output:
        with replacing(output) as file:
            file.write(page(f'{{"report": {report}}}').encode())
        typer.echo(f"Wrote {output}\n", err=True)
    if shown:
        typer.echo(report_on(shown, names))
    if not output and (port or not shown or sys.stdout.isatty()):
        _serve(report, number)


def _shortened(names: list[str]) -> list[str]:
    """Files go by their own names, unless only their folders tell them apart."""
    short = [name if "://" in name else Path(name).name for name in names]
    return short if len(set(short)) == len(short) else names


def _check_page(output: Path, runs: Sequence[str], port: Value) -> None:
    if not runs:
        raise PacelineError("-o needs a run file to report on; `paceline simulate -o` writes one")
    if port:
        raise PacelineError("-o writes the page and --port serves it; give only one")
    if output.suffix == ".json" or output.resolve() in (Path(name).resolve() for name in runs):
        raise PacelineError(f"the page must not replace a run; name it {output.stem}.html")


def _serve(report: str, port: int) -> None:
    import threading
    import webbrowser

    from paceline.server.http.sockets import listen, url_of
    from paceline.server.viewer import serve_page

    with listen("127.0.0.1", port) as listener:
        url = f"{url_of(listener)}/ui"
        typer.echo(f"\nThe page is at {url} until Ctrl-C.", err=True)
        # With no desktop, `webbrowser` would take over the terminal with a text browser.
        desktop = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
        if desktop and sys.stdout.isatty():
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        serve_page(report, listener)
