"""Compares runs with the first of them, figure by figure."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Literal, NamedTuple

from paceline.capacity.analysis.differences import differences
from paceline.capacity.analysis.noise import BLOCKS, FEWEST_REQUESTS, steady_direction
from paceline.telemetry.findings import goal_name
from paceline.telemetry.run import Budget, RequestRecord, Run
from paceline.telemetry.summary import percentile
from paceline.telemetry.words import figure, percent, seconds

MEASURED_DRIFT = 0.05
"""The least noise between measured runs, as a share: a machine's speed drifts between runs."""

SMALL = 0.1
"""A difference that is not steady is called noise up to this share of the figure. A larger one may
be noise too, or real and rare, and these runs cannot tell which."""

Verdict = Literal["same", "better", "worse", "noise", "unsettled"]
_Sample = tuple[RequestRecord, float]  # the nth request to come, and the wait for the nth to start


@dataclass(frozen=True)
class Change:
    """One run's figure against the first run's."""

    text: str  # such as "-74%"
    verdict: Verdict


@dataclass(frozen=True)
class Figure:
    label: str
    values: list[float | None]  # one for each run
    texts: list[str]
    changes: list[Change | None]  # None for the first, and where a value is missing


@dataclass(frozen=True)
class Comparison:
    figures: list[Figure]  # the share inside the targets comes first
    differences: dict[str, list[str]]  # in what the runs were given
    notes: list[str]


class _Measure(NamedTuple):
    label: str
    of: Callable[[Sequence[_Sample]], float | None]
    words: Callable[[float], str] = seconds
    more_is_better: bool = False
    # Whether it is of all requests, or of those that are judged, or of the background alone.
    over: Literal["all", "judged", "background"] = "judged"
    in_summary: str | None = None  # its name there, if blocks only show how steady it is


def compare(runs: Sequence[Run]) -> Comparison:
    """All are held to the first run's targets, or looser ones would pass for better service."""
    goal = runs[0].goal
    samples = [_samples(run, goal) for run in runs]
    paired = [_same_requests(runs[0], run) for run in runs]
    figures = _capacities(runs)
    for measure in _measures(goal, goal_name(runs[0])):
        chosen = [each[measure.over] for each in samples]
        values = [measure.of(each) if each else None for each in chosen]
        if measure.in_summary:
            values = [getattr(run.summary, measure.in_summary) for run in runs]
        if all(value is None for value in values) or not (any(values) or measure.more_is_better):
            continue
        blocks = [_in_each_block(measure, each) for each in chosen]
        changes: list[Change | None] = [None]
        for index in range(1, len(runs)):
            first, other, direction = blocks[0], blocks[index], None
            if first and other:
                by_ratio = measure.words is not percent
                direction = steady_direction(first, other, paired[index], by_ratio)
            drift = _drift(runs[0], runs[index])
            changes.append(_change(measure, values[0], values[index], direction, drift))
        figures.append(_figure(measure, values, changes))
    return Comparison(figures, differences(runs), list(_notes(runs, all(paired))))


def _notes(runs: Sequence[Run], same_requests: bool) -> Iterator[str]:
    if any(run.goal != runs[0].goal for run in runs):
        yield f"All are held here to its {goal_name(runs[0])}; each diagnosis is by the run's own."
    if any(len(run.summary.tiers) > 1 for run in runs):
        yield "Shares and times are of interactive requests, unless they say otherwise."
    if not same_requests:
        yield "The runs had different requests, which may explain a difference."


def _measures(goal: Budget, name: str) -> list[_Measure]:
    return [
        _Measure(f"Inside the {name}", _share(goal.admits), percent, more_is_better=True),
        _Measure("Not served", _share(lambda request: bool(request.failure)), percent),
        _Measure("Cut short", _share(lambda request: request.is_cut_short), percent),
        _Measure("Wait, mean", _times("wait")),
        _Measure("First token, p50", _times("ttft", 50)),
        _Measure("First token, p90", _times("ttft", 90)),
        _Measure("Mean gap, p50", _times("mean_gap", 50)),
        _Measure("Largest gap, p90", _times("max_gap", 90)),
        _Measure("Latency, mean", _times("latency")),
        _Measure("Latency, p90", _times("latency", 90)),
        _Measure("Background latency, mean", _times("latency"), over="background"),
        _rate("Requests a second", "requests_per_second", lambda r: not r.failure),
        _rate("Output tokens a second", "output_tokens_per_second", lambda r: r.output_tokens),
    ]


def _share(test: Callable[[RequestRecord], bool]) -> Callable[[Sequence[_Sample]], float]:
    return lambda samples: fmean(test(request) for request, _ in samples)


def _times(name: str, rank: float | None = None) -> Callable[[Sequence[_Sample]], float | None]:
    def statistic(samples: Sequence[_Sample]) -> float | None:
        served = (request for request, _ in samples if not request.failure)
        times = [time for request in served if (time := getattr(request, name)) is not None]
        if not times:
            return None
        return fmean(times) if rank is None else percentile(times, rank)

    return statistic


def _rate(label: str, name: str, amount: Callable[[RequestRecord], int]) -> _Measure:
    """Its blocks are timed by first tokens, since a batch's requests end in bunches."""

    def statistic(samples: Sequence[_Sample]) -> float | None:
        total = math.fsum(seconds for _, seconds in samples)
        return sum(amount(request) for request, _ in samples) / total if total else None

    return _Measure(label, statistic, figure, more_is_better=True, over="all", in_summary=name)


def _capacities(runs: Sequence[Run]) -> list[Figure]:
    """A capacity's margin is its search's last bracket, plus the sampling error of its run."""
    knees = [run.knee for run in runs if run.knee]
    if len(knees) < len(runs) or any(knee.budget != knees[0].budget for knee in knees):
        return []
    measure = _Measure("Capacity, requests a second", lambda _: None, figure, more_is_better=True)
    margins = [
        (knee.fails_at or knee.capacity) - knee.capacity * (1 - max(1, len(run.requests)) ** -0.5)
        for knee, run in zip(knees, runs, strict=True)
    ]
    changes: list[Change | None] = [None]
    for run, knee, margin in zip(runs[1:], knees[1:], margins[1:], strict=True):
        gain, noise = knee.capacity - knees[0].capacity, math.hypot(margins[0], margin)
        direction = (gain > noise) - (gain < -noise)
        drift = _drift(runs[0], run)
        changes.append(_change(measure, knees[0].capacity, knee.capacity, direction, drift))
    return [_figure(measure, [knee.capacity for knee in knees], changes)]


def _figure(measure: _Measure, values: list[float | None], changes: list[Change | None]) -> Figure:
    texts = ["-" if value is None else measure.words(value) for value in values]
    return Figure(measure.label, values, texts, changes)


def _samples(run: Run, goal: Budget) -> dict[str, list[_Sample]]:
    start = run.requests[0].arrival if run.requests else 0.0
    ends = [start, *sorted(r.arrival + (r.first_output or 0) for r in run.requests)]
    every = [
        (r, end - before) for r, (before, end) in zip(run.requests, pairwise(ends), strict=True)
    ]
    judged = {request.id for request in goal.judged(run.requests)}
    return {
        "all": every,
        "judged": [(r, time) for r, time in every if r.id in judged],
        "background": [(r, t) for r, t in every if r.service_tier == "flex" and r.id not in judged],
    }


def _same_requests(first: Run, other: Run) -> bool:
    return [request.id for request in first.requests] == [r.id for r in other.requests] and all(
        (a.wanted_tokens, len(a.questions)) == (b.wanted_tokens, len(b.questions))
        and math.isclose(a.prompt_tokens, b.prompt_tokens, rel_tol=0.25)
        and math.isclose(
            a.arrival - first.requests[0].arrival,
            b.arrival - other.requests[0].arrival,
            abs_tol=1e-3,
        )
        for a, b in zip(first.requests, other.requests, strict=True)
    )


def _in_each_block(measure: _Measure, samples: list[_Sample]) -> list[float] | None:
    if len(samples) < FEWEST_REQUESTS:
        return None
    edges = pairwise(len(samples) * block // BLOCKS for block in range(BLOCKS + 1))
    values = [measure.of(samples[start:end]) for start, end in edges]
    known = [value for value in values if value is not None]
    return known if len(known) == BLOCKS else None


def _drift(*runs: Run) -> float:
    return 0.0 if all(run.source == "simulated" for run in runs) else MEASURED_DRIFT


def _change(
    measure: _Measure, first: float | None, value: float | None, direction: int | None, drift: float
) -> Change | None:
    """`direction` is that of a steady difference: 0 if there is none, and None if untested."""
    if first is None or value is None:
        return None
    if measure.words(value) == measure.words(first):
        return Change("", "same")
    difference = value - first
    if measure.words is percent:
        size, text = abs(difference), f"{100 * difference:+.3g} pts"
    elif first:
        size = abs(difference) / first
        text = f"{difference / first:+,.{1 if size < 0.01 else 0}%}"
    else:
        size, text = math.inf, ""
    if direction and direction * difference > 0 and size > drift:
        return Change(text, "better" if (difference > 0) == measure.more_is_better else "worse")
    return Change(text, "noise" if direction is not None and size <= SMALL else "unsettled")
