"""`paceline simulate`."""

from pathlib import Path
from typing import Annotated

import typer

from paceline.capacity.studies.options import TrafficOptions, Typed
from paceline.cli.options import Values, option, with_settings
from paceline.cli.traffic import Cost, with_traffic
from paceline.config import SCHEDULING_OPTIONS

_ACCEPTANCE_HELP = (
    "The chance that a draft token is right, such as 70%. "
    "Default: a live server's own, or else no drafts."
)
_OUTPUT_HELP = "Write the run file; several get their values added to the name."


@with_settings(*SCHEDULING_OPTIONS, "replicas")
@with_traffic()
def simulate(
    *,
    traffic: TrafficOptions,
    cost: Cost = None,
    noise: Annotated[
        Values, option("SHARE", "Vary each step's time by up to, say, 15%, unseen by the policy.")
    ] = None,
    acceptance: Annotated[Values, option("SHARE", _ACCEPTANCE_HELP)] = None,
    output: Annotated[Path | None, option("RUN.json", _OUTPUT_HELP, "--output", "-o")] = None,
    steps: Annotated[
        bool, typer.Option("--steps", help="List the steps, and keep them in the run file.")
    ] = False,
    typed: Typed,
) -> None:
    """Run the server's scheduler on a virtual clock, with no model.

    Give a WORKLOAD file, or describe traffic with --rate or --clients. An option with several
    values, such as --policy static,continuous or --max-num-seqs 1,3, compares them side by side.
    """
    from paceline.capacity.reports.output import check_output, save_and_print
    from paceline.capacity.reports.report import report
    from paceline.capacity.studies.sweep import Sweep
    from paceline.progress import progress_bar

    sweep = Sweep(traffic, {"noise": noise, "acceptance": acceptance}, typed, cost)
    paths = sweep.output_paths(output) if output else []
    for path in [output, *paths] if output else []:
        check_output(path, sweep.source.file)
    with progress_bar() as stage:
        runs = sweep.run(steps, stage)
    save_and_print(dict(zip(paths, runs, strict=False)), report(runs, sweep.varied))
