"""Compares runs with the first of them, and says which differences are more than noise.

Neighbouring requests share steps and queues, so they are not independent samples. Each run is cut
into blocks of consecutive requests, and a figure's noise is how far it moves when one block at a
time is left out (a jackknife). Runs of the same requests leave out the same block, which cancels
the noise that the traffic itself brings.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, pvariance
from typing import Any, Literal

from paceline.telemetry.run import RequestRecord, Run
from paceline.telemetry.summary import percentile

BLOCKS = 8
FEWEST_REQUESTS = 2 * BLOCKS
MEASURED_DRIFT = 0.05
"""The least noise between measured runs, as a share: a machine's speed drifts between runs."""

_T_95 = 2.365  # Student's t for BLOCKS - 1 degrees of freedom

Verdict = Literal["better", "worse", "noise", "too_few"]
Unit = Literal["seconds", "rate", "share"]
_Sample = tuple[RequestRecord, float]  # the nth request to come, and the time until the nth left
_Statistic = Callable[[Sequence[_Sample]], float | None]


@dataclass(frozen=True)
class Change:
    """One run's figure against the first run's. `noise` is a 95% margin, in the figure's unit."""

    difference: float
    noise: float | None
    verdict: Verdict


@dataclass(frozen=True)
class Figure:
    label: str
    unit: Unit
    values: list[float | None]  # one for each run
    changes: list[Change | None]  # likewise; None for the first, and where a value is missing


@dataclass(frozen=True)
class Comparison:
    settings: dict[str, list[Any]]  # those that differ, with each run's value
    figures: list[Figure]
    same_requests: bool  # if not, a difference may come from the traffic


def compare(runs: Sequence[Run]) -> Comparison:
    samples = [_samples(run) for run in runs]
    paired = [_same_requests(runs[0], run) for run in runs]
    figures = _capacities(runs)
    for label, (unit, statistic, more_is_better) in _FIGURES.items():
        values = [statistic(each) for each in samples]
        if all(value is None for value in values):
            continue
        parts = [_without_each_block(statistic, each) for each in samples]
        changes: list[Change | None] = [None]
        for index in range(1, len(runs)):
            noise = _noise(parts[0], parts[index], paired[index])
            drift = _drift(runs[0], runs[index])
            changes.append(_change(values[0], values[index], noise, drift, more_is_better))
        figures.append(Figure(label, unit, values, changes))
    names = dict.fromkeys(name for run in runs for name in run.settings)
    settings = {name: [run.settings.get(name) for run in runs] for name in names}
    differing = {name: each for name, each in settings.items() if each.count(each[0]) < len(each)}
    return Comparison(differing, figures, all(paired))


def _times(name: str, rank: float | None) -> _Statistic:
    def statistic(samples: Sequence[_Sample]) -> float | None:
        times = [time for request, _ in samples if (time := getattr(request, name)) is not None]
        if not times:
            return None
        return fmean(times) if rank is None else percentile(times, rank)

    return statistic


def _rate(amount: Callable[[RequestRecord], int]) -> _Statistic:
    def statistic(samples: Sequence[_Sample]) -> float | None:
        total = math.fsum(seconds for _, seconds in samples)
        return sum(amount(r) for r, _ in samples if r.failure is None) / total if total else None

    return statistic


def _failed(samples: Sequence[_Sample]) -> float | None:
    return fmean(request.failure is not None for request, _ in samples) if samples else None


_FIGURES: dict[str, tuple[Unit, _Statistic, bool]] = {
    "Wait, mean": ("seconds", _times("wait", None), False),
    "First token, p50": ("seconds", _times("ttft", 50), False),
    "First token, p90": ("seconds", _times("ttft", 90), False),
    "Mean gap, p50": ("seconds", _times("mean_gap", 50), False),
    "Largest gap, p90": ("seconds", _times("max_gap", 90), False),
    "Latency, mean": ("seconds", _times("latency", None), False),
    "Latency, p90": ("seconds", _times("latency", 90), False),
    "Requests a second": ("rate", _rate(lambda _: 1), True),
    "Output tokens a second": ("rate", _rate(lambda request: request.output_tokens), True),
    "Failed": ("share", _failed, False),
}


def _capacities(runs: Sequence[Run]) -> list[Figure]:
    """A capacity's margin is its search's last bracket, plus the sampling error of its run."""
    knees = [run.knee for run in runs if run.knee]
    if len(knees) < len(runs) or any(knee.budget != knees[0].budget for knee in knees):
        return []
    values: list[float | None] = [knee.capacity for knee in knees]
    margins = [
        (knee.fails_at or knee.capacity) - knee.capacity * (1 - max(1, len(run.requests)) ** -0.5)
        for knee, run in zip(knees, runs, strict=True)
    ]
    changes = [
        _change(values[0], value, math.hypot(margins[0], margin), _drift(runs[0], run), True)
        for run, value, margin in zip(runs, values, margins, strict=True)
    ]
    return [Figure("Capacity, requests a second", "rate", values, [None, *changes[1:]])]


def _samples(run: Run) -> list[_Sample]:
    start = run.requests[0].arrival if run.requests else 0.0
    ends = [start, *sorted(r.arrival + (r.latency or 0) for r in run.requests)]
    return [
        (r, end - before) for r, (before, end) in zip(run.requests, pairwise(ends), strict=True)
    ]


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


def _without_each_block(statistic: _Statistic, samples: list[_Sample]) -> list[float] | None:
    if len(samples) < FEWEST_REQUESTS:
        return None
    edges = pairwise(len(samples) * block // BLOCKS for block in range(BLOCKS + 1))
    values = [statistic(samples[:start] + samples[end:]) for start, end in edges]
    known = [value for value in values if value is not None]
    return known if len(known) == BLOCKS else None


def _noise(first: list[float] | None, other: list[float] | None, paired: bool) -> float | None:
    if first is None or other is None:
        return None
    if paired:
        variance = pvariance([b - a for a, b in zip(first, other, strict=True)])
    else:
        variance = pvariance(first) + pvariance(other)
    return _T_95 * math.sqrt((BLOCKS - 1) * variance)


def _drift(*runs: Run) -> float:
    return 0.0 if all(run.source == "simulated" for run in runs) else MEASURED_DRIFT


def _change(
    first: float | None,
    value: float | None,
    noise: float | None,
    drift: float,
    more_is_better: bool,
) -> Change | None:
    if first is None or value is None:
        return None
    difference = round(value - first, 9)
    if noise is None:
        return Change(difference, None, "too_few")
    noise = max(noise, drift * abs(first))
    if abs(difference) <= noise:
        return Change(difference, noise, "noise")
    return Change(difference, noise, "better" if (difference > 0) == more_is_better else "worse")
