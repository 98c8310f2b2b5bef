"""Finds the highest arrival rate at which a budget holds.

The search knows a server only as a function from a rate to a run, so the same code measures a live
one and predicts a simulated one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from paceline.telemetry.diagnosis import diagnose, diagnosed
from paceline.telemetry.diagnosis.case import Case
from paceline.telemetry.run import Budget, Knee, KneeStep, Run, Sizing, foreground
from paceline.telemetry.summary import percentile
from paceline.telemetry.words import seconds

Trial = Callable[[float], Run | None]
"""Offers requests at a rate. None means that there will be no more runs, as after Ctrl-C."""

BASELINE_REQUESTS = 20
_RISE = 1.25  # the factor by which times must grow after a step's first third to count as rising
_OVERLOAD = 2.0  # times the capacity, to see how many a server can finish
_SAMPLES_BEYOND = 5  # a percentile means little with fewer samples than this above it


@dataclass
class Search:
    """Doubles the rate until the budget fails, or halves it until it holds, and then bisects."""

    trial: Trial
    budget: Budget
    precision: float = 1.05  # the last rate that fails, over the last that holds
    lowest_rate: float = 0.0
    most_steps: int = 12
    growth: float = 2.0

    _tried: list[tuple[KneeStep, Run]] = field(init=False, default_factory=list)

    def run(self, rate: float, baseline: Run | None = None) -> Run | None:
        """Search from `rate`. Returns the run at the capacity, or else the lightest, with the knee.

        If a `baseline` of one request at a time misses the budget, no load can meet it.
        """
        alone = measure(baseline, 0.0, self.budget) if baseline else None
        upcoming = rate if alone is None or _worth_loading(alone, self.budget) else None
        while upcoming and len(self._tried) < self.most_steps and (run := self.trial(upcoming)):
            run = _as_overloaded(run) if _outruns_its_cost(run) else run
            self._tried.append((measure(run, upcoming, self.budget), run))
            upcoming = self._next_rate()
        steps = self._steps()
        capacity, fails_at = _bracket(steps)
        runs = {step.rate: run for step, run in self._tried}
        chosen = runs[capacity or min(runs)] if runs else baseline
        knee = Knee(
            budget=self.budget,
            baseline=alone,
            steps=steps,
            capacity=capacity,
            fails_at=fails_at,
            complete=upcoming is None,
        )
        return chosen and diagnosed(replace(chosen, knee=knee, budget=None))

    def _next_rate(self) -> float | None:
        steps = self._steps()
        holds_at, fails_at = _bracket(steps)
        if fails_at is None:
            return holds_at * self.growth
        if not holds_at:
            rate = max(self.lowest_rate, fails_at / self.growth)
            return rate if rate < fails_at else None
        if fails_at > holds_at * self.precision:
            return math.sqrt(holds_at * fails_at)
        saw_ceiling = steps[-1].rate >= _OVERLOAD * holds_at or any(s.overloaded for s in steps)
        return None if saw_ceiling else _OVERLOAD * holds_at

    def _steps(self) -> list[KneeStep]:
        """The steps in order of rate, with mild overload marked.

        A short step just over capacity ends before its queue proves anything. But a clearly
        overloaded step shows how many requests can finish a second, so any step above that rate
        whose times rise is overloaded too.
        """
        rates = (_finish_rate(run) for step, run in self._tried if step.overloaded)
        ceiling = max(rates, default=math.inf)
        return [
            measure(_as_overloaded(run), step.rate, self.budget)
            if not step.overloaded and step.rate > ceiling and _times_rise(run)
            else step
            for step, run in sorted(self._tried, key=lambda tried: tried[0].rate)
        ]


def measure(run: Run, rate: float, budget: Budget) -> KneeStep:
    """Judge one run. Background requests are load, and are not held to the budget."""
    requests = budget.judged(run.requests)
    service = run.summary.tiers[requests[0].service_tier]

    def times(name: str) -> tuple[float, float] | None:
        known = [time for request in requests if (time := getattr(request, name)) is not None]
        return (percentile(known, 50), percentile(known, budget.percentile)) if known else None

    return KneeStep(
        rate=rate,
        requests=len(requests),
        failed=service.failed,
        requests_per_second=run.summary.requests_per_second,
        output_tokens_per_second=run.summary.output_tokens_per_second,
        ttft=times("first_output"),
        gap=times("max_gap"),
        latency=times("latency"),
        inside=budget.share_inside(requests) or 0.0,
        overloaded=service.overloaded,
        holds=budget.holds(requests) and not service.overloaded,
        diagnosis=diagnose(run, budget),
    )


def sized(run: Run, headroom: float, think_time: float, peak_rate: float | None = None) -> Run:
    """Add what the knee of `run` means for someone who is buying machines."""
    assert run.knee
    rate = run.knee.capacity * (1 - headroom)
    if not rate:
        return run
    # Each user sends once in every think time plus latency. A longer latency would count more
    # users, so the lightest load's latency is the cautious choice.
    lightest = (run.knee.baseline or run.knee.steps[0]).latency
    users = int(rate * (think_time + (lightest[0] if lightest else 0)))
    each = rate / run.settings.get("replicas", 1)
    replicas = None if peak_rate is None else math.ceil(round(peak_rate / each, 9))
    sizing = Sizing(headroom, rate, think_time, users, peak_rate, replicas)
    return replace(run, knee=replace(run.knee, sizing=sizing))


def fewest_samples(budget: Budget) -> int:
    return math.ceil(round(100 * _SAMPLES_BEYOND / (100 - budget.percentile), 6))


def describe(budget: Budget) -> str:
    limits = {
        "first token": budget.ttft,
        "every gap": budget.gap,
        "mean gap": budget.mean_gap,
        "latency": budget.latency,
    }
    parts = [f"{name} within {seconds(limit)}" for name, limit in limits.items() if limit]
    return f"{' and '.join(parts)}, for {budget.percentile:g}% of requests"


def _as_overloaded(run: Run) -> Run:
    marks: dict[str, Any] = {"overloaded": True, "littles_law": None}
    tiers = {tier: replace(each, **marks) for tier, each in run.summary.tiers.items()}
    return replace(run, summary=replace(run.summary, tiers=tiers, **marks))


def _outruns_its_cost(run: Run) -> bool:
    """Whether a simulated load is more than a second of work a second, even in full batches.

    Empty seats can hide such a backlog for longer than a step of the search lasts.
    """
    case = Case(run)
    if not (run.simulation and case.served):
        return False
    rate = (case.service.arrival_rate or 0) * len(case.served) / len(case.judged)
    return round(rate * case.least_seconds_each(), 6) > case.replicas


def _worth_loading(baseline: KneeStep, budget: Budget) -> bool:
    """A baseline is short, so it rules load out only if it misses by more than one stall could."""
    return (
        baseline.inside + 1.5 / baseline.requests >= budget.percentile / 100 and baseline.inside > 0
    )


def _bracket(steps: Sequence[KneeStep]) -> tuple[float, float | None]:
    """The highest rate that holds below every failure, and the lowest rate that fails."""
    fails_at = min((step.rate for step in steps if not step.holds), default=None)
    rates = (step.rate for step in steps if step.rate < (fails_at or math.inf))
    return max(rates, default=0.0), fails_at


def _finish_rate(run: Run) -> float:
    """Requests finished a second: over the whole run, or its steady part if that is higher.

    The steady part ends when the last request starts. From then on the server has no prompts to
    read, and finishes faster than it ever could under load. A batch's requests end in a bunch, so
    what is timed is the server's whole turnover: from one end to that of its seat's next holder.
    """
    served = [r for r in foreground(run.requests) if r.latency is not None]
    if len(served) < 2:
        return math.inf
    ends = sorted(r.arrival + (r.latency or 0) for r in served)
    last_start = max(
        r.arrival + ((r.first_output or 0) if r.wait is None else r.wait) for r in served
    )
    steady = [
        end for end in ends[len(ends) // 5 : len(ends) - len(ends) // 10] if end <= last_start
    ]
    rates = [len(ends) / (ends[-1] - run.requests[0].arrival)]
    batch = max(1, sum(end > last_start for end in ends))
    turnovers = [later - end for end, later in zip(steady, steady[batch:], strict=False)]
    if len(steady) > len(ends) // 4 and any(turnovers):
        rates.append(batch / fmean(turnovers))
    return max(rates) * len(run.requests) / len(foreground(run.requests))  # a rate is of all tiers


def _times_rise(run: Run) -> bool:
    """A backlog shows in the first token, or else in a batch that grows and slows every answer."""

    def rises(name: str) -> bool:
        times = [time for r in foreground(run.requests) if (time := getattr(r, name))]
        third = len(times) // 3
        later = max(sum(times[third : 2 * third]), sum(times[len(times) - third :]))
        return later > _RISE * sum(times[:third])

    return rises("first_output") or rises("latency")
