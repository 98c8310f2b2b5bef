"""`plan`: sorts the options into those that stay and those to search, and runs the planner."""

import itertools
import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from paceline.capacity.simulation.planner import Plan, Planner, capacity_of
from paceline.capacity.studies.budget import budget_of, sizer
from paceline.capacity.studies.options import TrafficOptions, Typed, combinations, one_of_each
from paceline.capacity.studies.source import WorkloadSource, server_at
from paceline.config import DEFAULT_GAP_SECONDS, DEFAULT_TTFT_SECONDS
from paceline.constraints import AS_TEXT, INT32_MAX, checked
from paceline.errors import PacelineError
from paceline.settings import OPTIONS, Settings
from paceline.telemetry.words import target

_REQUESTS_PER_REPLICA = 200
_SEARCHED = ("policy", "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens")
_Requests = Annotated[int, Field(ge=2, le=INT32_MAX), AS_TEXT]  # one request has no rate


class Planning:
    """Making one finds any mistake before time is spent on the search."""

    def __init__(
        self,
        traffic: TrafficOptions,
        settings: Typed,
        *,
        server: str | None,
        cost: str | None,
        noise: str,
        latency: str | None,
        percentile: str,
        headroom: str,
        peak_rate: str | None,
    ) -> None:
        self.source = WorkloadSource.read(traffic, also_for_files=("requests", "think_time"))
        values = one_of_each(traffic.typed)
        self._sized = sizer(headroom, values.pop("think_time", None), peak_rate)
        replicas = Settings.from_env(**one_of_each({"replicas": settings["replicas"]})).replicas
        usual = _REQUESTS_PER_REPLICA * (replicas or 1)
        most = checked("--requests", _Requests, values.get("requests", usual))
        workload = self.source.prepared(values | {"rate": 1, "requests": most})
        # A server's latest traffic is the most like what comes next.
        calls = workload.calls[-most:] if self.source.live else workload.calls[:most]
        live = server_at(server, traffic.api_key).recent_run() if server else None
        self.profile = self.source.profile(cost, live)

        fixed, self._choices = _fixed_and_searched(settings)
        first = Settings.from_env(**fixed, **{name: it[0] for name, it in self._choices.items()})
        if first.tunes_ratio and "policy" not in self._choices:
            fixed["policy"] = first.resolved().policy
        budget = budget_of(percentile, ttft=first.ttft, gap=first.gap, latency=latency)
        if not (budget.ttft or budget.gap or budget.latency):
            ttft = self.profile.limits.get("ttft", DEFAULT_TTFT_SECONDS)
            gap = self.profile.limits.get("gap", DEFAULT_GAP_SECONDS)
            budget = replace(budget, ttft=ttft, gap=gap)
        fixed |= {"noise": noise, "seed": values.get("seed", 0)}
        self._planner = Planner(replace(workload, calls=calls), self.profile, budget, fixed)

    def run(self, count_runs: Callable[[int], object]) -> Plan:
        runs = itertools.count(1)
        plan = replace(self._planner, on_run=lambda: count_runs(next(runs))).plan(self._choices)
        return replace(plan, best=self._sized(self._with_serve_line(plan).best))

    def _with_serve_line(self, plan: Plan) -> Plan:
        best = plan.best
        if not capacity_of(best):
            return plan.noting("No settings meet this budget, so there is no line to run.")
        settings, had = dict(best.settings), self.profile.limits.get("kv_cache_tokens") or 0
        if not any(run and run.settings["kv_cache_tokens"] for run in plan.by_policy.values()):
            least = settings["kv_cache_tokens"] or 0
            # A smaller cache would also shorten the context, and forget prefixes sooner.
            settings["kv_cache_tokens"] = max(least, had, settings["max_model_len"] or 0) or None
            present = f"; it has {had:,} now" * bool(had)
            if least:
                plan = plan.noting(f"A cache of {least:,} tokens is enough for this load{present}.")
        assert plan.best.knee
        line = _serve_line(settings, self.profile.measured_on.get("model"))
        return replace(plan, best=replace(plan.best, knee=replace(plan.best.knee, serve=line)))


def _serve_line(settings: dict[str, Any], model: object) -> str:
    words = ["paceline", "serve", *([str(model)] if model else [])]
    usual = Settings(policy=settings["policy"], preset=settings["preset"]).resolved()
    for name, value in settings.items():
        by_ratio = name in ("waiting_served_ratio", "max_waiting_tokens")
        if value is None or (by_ratio and settings["policy"] != "waiting-ratio"):
            continue
        if name in _SEARCHED or value != vars(usual).get(name):
            option = OPTIONS[name]
            shown = target(value) if name in ("ttft", "gap") else value
            words += [option.flag, str(shown)] if option.metavar else [option.flag]
    return shlex.join(word if word.isprintable() else ascii(word) for word in words)


def _fixed_and_searched(settings: Typed) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """The settings that were given one value, and those that were given several."""
    given = {
        name: [OPTIONS[name].parse(each[name]) for each in grid]
        for name, values in settings.items()
        if (grid := combinations({name: values}))[0]
    }
    searched = {name: values for name, values in given.items() if len(values) > 1}
    for name in searched.keys() & {"ttft", "gap"}:
        raise PacelineError(f"--{name} is the budget, so it takes one value here")
    return {name: values[0] for name, values in given.items() if name not in searched}, searched
