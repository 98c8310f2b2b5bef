"""`paceline simulate`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paceline.cli.options import Typed, combinations, with_settings
from paceline.errors import PacelineError
from paceline.settings import SCHEDULING_OPTIONS

if TYPE_CHECKING:
    from paceline.capacity.experiment import Experiment
    from paceline.capacity.run import Run

_MOST_RUNS = 64

Values = list[str] | None


def _option(metavar: str, help: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help, show_default=False)


@with_settings(*SCHEDULING_OPTIONS)
def simulate(
    workload: Annotated[
        Path | None,
        typer.Argument(
            metavar="WORKLOAD",
            help="A workload file, a run file, or an Azure, BurstGPT or Mooncake trace.",
        ),
    ] = None,
    *,
    rate: Annotated[Values, _option("N", "Synthetic open loop: arrivals a second.")] = None,
    clients: Annotated[
        Values, _option("N", "Synthetic closed loop: clients who each wait for their reply.")
    ] = None,
    think_time: Annotated[
        Values, _option("DURATION", "A client's mean pause before each request. Default 0.")
    ] = None,
    arrivals: Annotated[
        Values, _option("KIND", "How pauses vary: poisson, bursty or constant. Default poisson.")
    ] = None,
    requests: Annotated[Values, _option("N", "Synthetic requests to send. Default 200.")] = None,
    prompt_tokens: Annotated[
        Values, _option("LENGTH", "As 96, 50-200, exp:MEAN or lognormal:MEDIAN:SIGMA. Default 96.")
    ] = None,
    output_tokens: Annotated[Values, _option("LENGTH", "In the same forms. Default 48.")] = None,
    time_scale: Annotated[
        Values, _option("FACTOR", "Multiply arrival times: 10 gives a tenth of the load.")
    ] = None,
    length_scale: Annotated[Values, _option("FACTOR", "Multiply prompts and answers.")] = None,
    cost: Annotated[
        str | None,
        _option(
            "PROFILE|TERMS",
            "A profile from `paceline calibrate`, or seconds such as step=1,prefill_step=2. "
            "Default: this machine's saved profile.",
        ),
    ] = None,
    noise: Annotated[
        Values, _option("SHARE", "Vary each step's time by up to, say, 15%, unseen by the policy.")
    ] = None,
    seed: Annotated[Values, _option("N", "Seeds synthetic traffic and noise. Default 0.")] = None,
    output: Annotated[
        Path | None,
        _option(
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
    from paceline.capacity.experiment import Experiment
    from paceline.capacity.profile import choose_cost
    from paceline.capacity.traffic import Traffic
    from paceline.capacity.workload_files import read_workload
    from paceline.cli.report import report

    traffic = {
        "rate": rate,
        "clients": clients,
        "think_time": think_time,
        "arrivals": arrivals,
        "requests": requests,
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
    }
    _check_one_source(workload, traffic)
    rest = {"time_scale": time_scale, "length_scale": length_scale, "noise": noise, "seed": seed}
    grid = combinations({**traffic, **rest, **typed})
    if len(grid) > _MOST_RUNS:
        raise PacelineError(f"these values make {len(grid)} runs; compare at most {_MOST_RUNS}")
    varied = {
        _flag(name): [values[name] for values in grid]
        for name in grid[0]
        if len({values[name] for values in grid}) > 1
    }
    paths = _output_paths(output, varied, workload) if output else []
    profile = choose_cost(cost)
    from_file = read_workload(workload) if workload else None
    experiments = []
    for values in grid:
        described = {name: values.pop(name) for name in traffic if name in values}
        experiments.append(Experiment.of(from_file or Traffic(**described), profile, **values))
    runs = _run_all(experiments, steps)
    try:
        for run, path in zip(runs, paths, strict=False):
            run.save(path)
    finally:  # neither a full disk nor a closed pipe should cost both forms of the result
        typer.echo(report(runs, varied))
    if paths:
        typer.echo("\nWrote " + "\n      ".join(map(str, paths)), err=True)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check_one_source(workload: Path | None, traffic: Mapping[str, Values]) -> None:
    given = [_flag(name) for name, values in traffic.items() if values]
    if workload and given:
        raise PacelineError(
            f"{given[0]} describes synthetic traffic, and cannot go with a file; "
            "--time-scale and --length-scale change a file's load"
        )
    if not workload and not given:
        raise PacelineError("give a workload file, or describe traffic, as in --rate 2")


def _output_paths(
    output: Path, varied: Mapping[str, Sequence[str]], workload: Path | None
) -> list[Path]:
    """One for each run, checked now so that a long simulation is not lost to a typing slip."""
    if output.is_dir() or not output.parent.is_dir():
        raise PacelineError(f"cannot write {output}: it must name a file in a folder that exists")
    tails = [
        re.sub(r"[^\w.+]+", "-", "-".join(each)) for each in zip(*varied.values(), strict=True)
    ]
    paths = [output.with_stem(f"{output.stem}-{tail}") for tail in tails] or [output]
    if workload and workload.resolve() in [path.resolve() for path in paths]:
        raise PacelineError(f"{workload} is the workload; write the run to another file")
    return paths


def _run_all(experiments: Sequence["Experiment"], keep_steps: bool) -> list["Run"]:
    from rich.console import Console
    from rich.progress import Progress

    console, runs = Console(stderr=True), []
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("")
        for number, experiment in enumerate(experiments, 1):
            title = f"Run {number} of {len(experiments)}"
            bar.reset(task, description=title, total=len(experiment.workload.calls))
            runs.append(experiment.run(keep_steps, lambda ended: bar.update(task, completed=ended)))
    return runs
