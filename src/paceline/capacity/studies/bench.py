"""`bench`: a fixed load on a live server, or a search for its knee."""

from collections.abc import Callable
from dataclasses import replace

from paceline.capacity.loadgen.load import LoadGenerator, find_knee
from paceline.capacity.studies.budget import sizer
from paceline.capacity.studies.options import TrafficOptions, one_of_each
from paceline.capacity.studies.source import WorkloadSource
from paceline.config import DEFAULT_GAP_SECONDS, DEFAULT_TTFT_SECONDS
from paceline.constraints import Count, PositiveDuration, checked
from paceline.telemetry.run import Budget, Run

_FIXED_LOAD_SECONDS = 600.0
_DEFAULT_REQUESTS = 200


class Bench:
    """Making one finds any mistake before the server is sent a load."""

    def __init__(
        self, traffic: TrafficOptions, budget: Budget, headroom: str, duration: str | None
    ) -> None:
        values = one_of_each(traffic.typed)
        has_budget = bool(budget.ttft or budget.gap or budget.latency)
        fixed_load = values.keys() & {"rate", "clients", "time_scale"}
        self.searching = not fixed_load and (has_budget or not traffic.workload)
        if self.searching and not has_budget:
            budget = replace(budget, ttft=DEFAULT_TTFT_SECONDS, gap=DEFAULT_GAP_SECONDS)
        self.budget = budget if has_budget or self.searching else None

        # A search takes the think time only to count the users that its result would serve.
        also_for_files = ("requests", "think_time") if self.searching else ("requests",)
        self.source = WorkloadSource.read(traffic, also_for_files)
        self._sized = sizer(headroom, values.get("think_time"))
        self._seconds = checked("--duration", PositiveDuration | None, duration)

        most = checked("--requests", Count, values.get("requests", _DEFAULT_REQUESTS))
        open_loop = {"rate": 1, "think_time": 0} if self.searching else {}
        self.workload = self.source.prepared(values | open_loop | {"requests": most})
        if self.searching or "requests" in values:
            self.workload = replace(self.workload, calls=self.workload.calls[:most])
        if self.searching:
            self.workload.at_rate(1)  # raises if it has no rate to vary

    def run(
        self, generator: LoadGenerator, stage: Callable[[str, int], Callable[[int], object]]
    ) -> Run | None:
        """None if the generator was stopped before any reply came."""
        if self.budget and self.searching:
            run = find_knee(generator, self.workload, self.budget, self._seconds, stage)
            return run and self._sized(run)
        counter = stage("Sending", len(self.workload.calls))
        return generator.run(self.workload, self._seconds or _FIXED_LOAD_SECONDS, counter)
