"""`paceline plan`."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from paceline.cli import workloads
from paceline.cli.options import Typed, combinations, with_settings
from paceline.cli.workloads import Value, Values, option
from paceline.config import DEFAULT_GAP_SECONDS, DEFAULT_TTFT_SECONDS, SCHEDULING_OPTIONS
from paceline.constraints import AS_TEXT, INT32_MAX, checked
from paceline.errors import PacelineError
from paceline.settings import OPTIONS, Settings

_REQUESTS = 200
_TwoOrMore = Annotated[int, Field(ge=2, le=INT32_MAX), AS_TEXT]


@with_settings(*SCHEDULING_OPTIONS, "replicas")
@workloads.with_traffic(but=("rate", "clients"))
def plan(
    workload: workloads.WorkloadName = None,
    *,
    server: Annotated[
        Value, option("URL", "Start from this Paceline server's settings and measured step cost.")
    ] = None,
    api_key: workloads.ApiKey = None,
    latency: workloads.Latency = None,
    percentile: workloads.Percentile = "90",
    headroom: workloads.Headroom = "30%",
    peak_rate: Annotated[
        Value, option("N", "Requests a second at the peak, to count the replicas needed.")
    ] = None,
    think_time: Annotated[
        Value, option("DURATION", "A user's pause between requests. Default 30s.")
    ] = None,
    traffic: workloads.TrafficOptions,
    requests: Annotated[
        Values, option("N", "The most to simulate in a run. Default 200 for each replica.")
    ] = None,
    prompts: workloads.Prompts = None,
    length_scale: workloads.LengthScale = None,
    cost: workloads.Cost = None,
    noise: Annotated[
        str, option("SHARE", "Vary each step's time by up to this, unseen. Default 15%.")
    ] = "15%",
    seed: workloads.Seed = None,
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
    from paceline.capacity.simulation.experiment import prepared
    from paceline.capacity.simulation.planner import Planner

    source = workloads.WorkloadSource.read(workload, traffic, prompts, api_key)
    how = workloads.one_of_each({"length_scale": length_scale, "seed": seed, "requests": requests})
    replicas = Settings.from_env(**workloads.one_of_each({"replicas": typed["replicas"]})).replicas
    most = checked("--requests", _TwoOrMore, how.pop("requests", _REQUESTS * (replicas or 1)))
    load = prepared(
        source.described(rate=1, requests=most, **workloads.one_of_each(traffic)), **how
    )
    # A server's latest traffic is the most like what comes next.
    load = replace(load, calls=load.calls[-most:] if source.live else load.calls[:most])
    profile = source.profile(cost, workloads.recent_run(server, api_key) if server else None)

    choices = {
        name: [checked(OPTIONS[name].flag, OPTIONS[name].kind, each[name]) for each in grid]
        for name, values in typed.items()
        if (grid := combinations({name: values}))[0]
    }
    given = {name: choices.pop(name)[0] for name in list(choices) if len(choices[name]) == 1}
    for name in choices.keys() & {"ttft", "gap"}:
        raise PacelineError(f"--{name} is the budget, so it takes one value here")
    first = Settings.from_env(**given, **{name: values[0] for name, values in choices.items()})
    if first.tunes_ratio and "policy" not in choices:
        given["policy"] = first.resolved().policy
    budget = workloads.budget_of(first.ttft, first.gap, latency, percentile)
    if not (budget.ttft or budget.gap or budget.latency):
        ttft, gap = (profile.limits.get(name) for name in ("ttft", "gap"))
        budget = replace(budget, ttft=ttft or DEFAULT_TTFT_SECONDS, gap=gap or DEFAULT_GAP_SECONDS)
    size = workloads.sizer(headroom, think_time, peak_rate)
    if output:
        workloads.check_output(output, source)

    given |= {"noise": noise, "seed": how.get("seed", 0)}
    with workloads.progress_bar() as stage:
        counter, runs = stage("Simulating", None), itertools.count(1)
        planner = Planner(load, profile, budget, given, on_run=lambda: counter(next(runs)))
        found = planner.plan(choices)
    best = size(found.best)
    workloads.finish(plan_report(found, best, profile), {output: best} if output else {})
