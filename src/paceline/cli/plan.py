"""`paceline plan`."""

from pathlib import Path
from typing import Annotated

from paceline.capacity.studies.options import TrafficOptions, Typed
from paceline.cli.options import Value, option, with_settings
from paceline.cli.traffic import Cost, Headroom, Latency, Percentile, with_traffic
from paceline.config import SCHEDULING_OPTIONS


@with_settings(*SCHEDULING_OPTIONS, "replicas")
@with_traffic(
    but=("rate", "clients", "time_scale"),
    think_time="A user's pause between requests. Default 30s.",
    requests="The most to simulate in a run. Default 200 for each replica.",
)
def plan(
    *,
    server: Annotated[
        Value, option("URL", "Start from this Paceline server's settings and measured step cost.")
    ] = None,
    latency: Latency = None,
    percentile: Percentile = "90",
    headroom: Headroom = "30%",
    peak_rate: Annotated[
        Value, option("N", "Requests a second at the peak, to count the replicas needed.")
    ] = None,
    traffic: TrafficOptions,
    cost: Cost = None,
    noise: Annotated[
        str, option("SHARE", "Vary each step's time by up to this, unseen. Default 15%.")
    ] = "15%",
    output: Annotated[
        Path | None, option("RUN.json", "Write the best run, with its knee.", "--output", "-o")
    ] = None,
    typed: Typed,
) -> None:
    """Search the settings for the highest rate that meets a budget, in simulation.

    The budget is --ttft, --gap or --latency. A setting with one value stays as it is, and one with
    several, such as --max-num-seqs 8,16, is searched among those.
    """
    from paceline.capacity.reports.knee_report import plan_report
    from paceline.capacity.reports.output import check_output, save_and_print
    from paceline.capacity.studies.plan import Planning
    from paceline.progress import progress_bar

    planning = Planning(
        traffic,
        typed,
        server=server,
        cost=cost,
        noise=noise,
        latency=latency,
        percentile=percentile,
        headroom=headroom,
        peak_rate=peak_rate,
    )
    if output:
        check_output(output, planning.source.file)
    with progress_bar() as stage:
        found = planning.run(stage("Simulating", None))
    save_and_print({output: found.best} if output else {}, plan_report(found))
