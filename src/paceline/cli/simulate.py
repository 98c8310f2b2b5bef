"""`paceline simulate`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.cli import workloads
from paceline.cli.options import Typed, combinations, with_settings
from paceline.cli.workloads import Values, option
from paceline.config import SCHEDULING_OPTIONS
from paceline.errors import PacelineError

if TYPE_CHECKING:
    from paceline.capacity.simulation.experiment import Experiment
    from paceline.telemetry.run import Run

_MOST_RUNS = 64


@with_settings(*SCHEDULING_OPTIONS, "replicas")
@workloads.with_traffic()
def simulate(
    workload: workloads.WorkloadName = None,
    *,
    traffic: workloads.TrafficOptions,
    think_time: Annotated[
        Values, option("DURATION", "A client's mean pause before each request. Default 0.")
    ] = None,
    requests: Annotated[Values, option("N", "Synthetic requests to send. Default 200.")] = None,
    prompts: workloads.Prompts = None,
    time_scale: workloads.TimeScale = None,
    length_scale: workloads.LengthScale = None,
    cost: workloads.Cost = None,
    noise: Annotated[
        Values, option("SHARE", "Vary each step's time by up to, say, 15%, unseen by the policy.")
    ] = None,
    seed: workloads.Seed = None,
    api_key: workloads.ApiKey = None,
    output: Annotated[
        Path | None,
        option(
            "RUN.json",
            "Write the run file; several get their values added to the name.",
            "--output",
            "-o",
        ),
    ] = None,
    steps: Annotated[
        bool, typer.Option("--steps", help="List the steps, and keep them in the run file.")
    ] = False,
    typed: Typed,
) -> None:
    """Run the server's scheduler on a virtual clock, with no model.

    Give a WORKLOAD file, or describe traffic with --rate or --clients. An option with several
    values, such as --policy static,continuous or --max-num-seqs 1,3, compares them side by side.
    """
    from paceline.capacity.reports.report import report
    from paceline.capacity.simulation.experiment import Experiment
    from paceline.telemetry.words import flag

    traffic |= {"think_time": think_time, "requests": requests}
    if not (workload or prompts or any(traffic.values())):
        raise PacelineError("give a workload file, or describe traffic, as in --rate 2")
    source = workloads.WorkloadSource.read(workload, traffic, prompts, api_key)
    rest = {"time_scale": time_scale, "length_scale": length_scale, "noise": noise, "seed": seed}
    grid = combinations({**traffic, **rest, **typed})
    if len(grid) > _MOST_RUNS:
        raise PacelineError(f"these values make {len(grid)} runs; compare at most {_MOST_RUNS}")
    varied = {
        flag(name): [values[name] for values in grid]
        for name in grid[0]
        if len({values[name] for values in grid}) > 1
    }
    paths = _output_paths(output, varied) if output else []
    for path in [output, *paths] if output else []:
        workloads.check_output(path, source)
    profile = source.profile(cost)
    experiments = []
    for values in grid:
        described = {name: values.pop(name) for name in traffic if name in values}
        experiments.append(Experiment.of(source.described(**described), profile, **values))
    runs = _run_all(experiments, steps)
    workloads.finish(report(runs, varied), dict(zip(paths, runs, strict=False)))


def _output_paths(output: Path, varied: Mapping[str, Sequence[str]]) -> list[Path]:
    tails = [
        re.sub(r"[^\w.+]+", "-", "-".join(each)) for each in zip(*varied.values(), strict=True)
    ]
    return [output.parent / f"{output.stem}-{tail}{output.suffix}" for tail in tails] or [output]


def _run_all(experiments: Sequence["Experiment"], keep_steps: bool) -> list["Run"]:
    with workloads.progress_bar() as stage:
        return [
            each.run(keep_steps, stage(f"Run {n} of {len(experiments)}", len(each.workload.calls)))
            for n, each in enumerate(experiments, 1)
        ]
