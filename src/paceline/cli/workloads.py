"""The options that `simulate`, `bench` and `plan` share, and the reading of what they name."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paceline.cli.options import Command, Typed, combinations, grouped
from paceline.constraints import Duration, Factor, PositiveDuration, Share, checked
from paceline.constraints import Percentile as Rank
from paceline.errors import PacelineError
from paceline.settings import Settings

if TYPE_CHECKING:
    from paceline.capacity.workloads.traffic import Traffic
    from paceline.capacity.workloads.workload import Workload
    from paceline.telemetry.profile import Profile
    from paceline.telemetry.run import Budget, Run

Values = list[str] | None
Value = str | None


def option(metavar: str, help: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help, show_default=False)


WorkloadName = Annotated[
    Value,
    typer.Argument(
        metavar="[WORKLOAD]",
        help="A workload file, a run file, an Azure, BurstGPT or Mooncake trace, or the URL of a "
        "Paceline server for its recent traffic.",
    ),
]
_TRAFFIC = {
    "rate": option("N", "Synthetic open loop: arrivals a second."),
    "clients": option("N", "Synthetic closed loop: clients who each wait for their reply."),
    "arrivals": option("KIND", "How pauses vary: poisson, bursty or constant. Default poisson."),
    "prompt_tokens": option(
        "LENGTH", "As 96, 50-200, exp:MEAN or lognormal:MEDIAN:SIGMA. Default 96."
    ),
    "output_tokens": option("LENGTH", "In the same forms. Default 48."),
    "questions": option(
        "N", "Send decision requests, each with this many questions about its prompt."
    ),
}
TrafficOptions = dict[str, Values]
Prompts = Annotated[
    Path | None, option("FILE", "Real prompts to take in turn: lines of text, JSON Lines or CSV.")
]
TimeScale = Annotated[
    Values, option("FACTOR", "Multiply arrival times: 10 gives a tenth of the load.")
]
LengthScale = Annotated[Values, option("FACTOR", "Multiply prompts and answers.")]
Seed = Annotated[Values, option("N", "Seeds what is drawn at random. Default 0.")]
Cost = Annotated[
    Value,
    option(
        "PROFILE|TERMS",
        "A profile from `paceline calibrate`, or seconds such as step=1,prefill_step=2. "
        "Default: the server's own, or else this machine's saved profile.",
    ),
]
ApiKey = Annotated[Value, option("KEY", "The key of the server at a URL. Also PACELINE_API_KEY.")]
Latency = Annotated[Value, option("DURATION", "Budget for a whole request.")]
Percentile = Annotated[
    str, option("P", "The percentage of requests that must be inside the budget. Default 90.")
]
Headroom = Annotated[str, option("SHARE", "Capacity to keep spare. Default 30%.")]

DEFAULT_THINK_TIME = "30s"


def with_traffic(*, but: Collection[str] = ()) -> Callable[[Command], Command]:
    """Replace a command's `traffic` parameter with the options that describe synthetic traffic."""
    options = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[Values, how])
        for name, how in _TRAFFIC.items()
        if name not in but
    ]
    return lambda command: grouped(command, "traffic", options)


@dataclass(frozen=True)
class WorkloadSource:
    """Where a command's requests come from: what WORKLOAD names, or else the traffic options."""

    file: Path | None = None
    workload: "Workload | None" = None
    live: "Run | None" = None  # if WORKLOAD is a server's recent past, fetched or saved
    prompts: tuple[str, ...] = ()

    @classmethod
    def read(
        cls, name: Value, traffic: Mapping[str, Any], prompts: Path | None, api_key: Value
    ) -> "WorkloadSource":
        from paceline.capacity.workloads import workload_files
        from paceline.capacity.workloads.prompt_files import read_prompts
        from paceline.capacity.workloads.workload import Workload
        from paceline.telemetry.words import flag

        given = [flag(key) for key, value in {**traffic, "prompts": prompts}.items() if value]
        if name and given:
            raise PacelineError(
                f"{given[0]} describes synthetic traffic, and cannot go with a file; "
                "--time-scale and --length-scale change a file's load"
            )
        if prompts and traffic["prompt_tokens"]:
            raise PacelineError("give --prompts or --prompt-tokens, and not both")
        if not name:
            return cls(prompts, prompts=read_prompts(prompts) if prompts else ())
        file = None if "://" in name else Path(name)
        found = workload_files.read_file(file) if file else recent_run(name, api_key)
        if isinstance(found, Workload):
            return cls(file, found)
        live = found if found.source == "live" else None
        return cls(file, workload_files.workload_of_run(found, name), live)

    def described(self, **traffic: Any) -> "Workload | Traffic":
        from paceline.capacity.workloads.traffic import Traffic

        return self.workload or Traffic(**traffic, prompts=self.prompts)

    def profile(self, cost: Value, server: "Run | None" = None) -> "Profile":
        """A live server's own settings and step cost are where a simulation of it starts."""
        from paceline.telemetry.profile import choose_cost, profile_of_run

        if not (live := server or self.live):
            return choose_cost(cost)
        theirs = profile_of_run(live, "the server, as it last measured it")
        if cost is None:
            return theirs
        chosen = choose_cost(cost)
        return replace(theirs, cost=chosen.cost, origin=chosen.origin)


def recent_run(url: str, api_key: Value, steps: bool = False) -> "Run":
    from paceline.capacity.loadgen.remote import Remote

    return Remote.at(url, Settings.from_env(api_key=api_key).api_key).recent_run(steps)


def one_of_each(values: Typed) -> dict[str, Any]:
    """The options that were given, for a command that takes one value of each."""
    first, *others = combinations(values)
    for name in first:
        if any(other[name] != first[name] for other in others):
            raise PacelineError(f"--{name.replace('_', '-')} takes one value here")
    return first


def budget_of(ttft: Any, gap: Any, latency: Value, percentile: str) -> "Budget":
    from paceline.telemetry.run import Budget

    limits = {
        name: None if value is None else checked(f"--{name}", PositiveDuration, value)
        for name, value in (("ttft", ttft), ("gap", gap), ("latency", latency))
    }
    return Budget(**limits, percentile=checked("--percentile", Rank, percentile))


def sizer(headroom: str, think_time: Value, peak_rate: Value = None) -> "Callable[[Run], Run]":
    """Checks the options now, so that a search is not lost to a slip in one of them."""
    from paceline.capacity.analysis.knee import sized

    spare = checked("--headroom", Share, headroom)
    thinking = checked("--think-time", Duration, think_time or DEFAULT_THINK_TIME)
    peak = None if peak_rate is None else checked("--peak-rate", Factor, peak_rate)
    return lambda run: sized(run, spare, thinking, peak)


def check_output(path: Path, source: WorkloadSource) -> None:
    """Checked first, so that a long run is not lost to a typing slip."""
    if path.is_dir() or not path.parent.is_dir():
        raise PacelineError(f"cannot write {path}: it must name a file in a folder that exists")
    if source.file and source.file.resolve() == path.resolve():
        raise PacelineError(f"{source.file} is the workload; write the run to another file")


def finish(text: str, files: Mapping[Path, "Run"]) -> None:
    """Neither a full disk nor a closed pipe should cost both forms of the result."""
    try:
        for path, run in files.items():
            run.save(path)
        if files:
            typer.echo("Wrote " + "\n      ".join(map(str, files)) + "\n", err=True)
    finally:
        typer.echo(text)


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int | None], Callable[[int], object]]]:
    """Gives a function that starts a stage of so many units, and returns how to count them."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)

        def stage(title: str, total: int | None) -> Callable[[int], object]:
            bar.reset(task, description=title, total=total)
            return lambda done: bar.update(task, completed=done)

        yield stage
