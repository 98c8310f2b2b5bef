"""Turns what was seen during a run into its summary."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from statistics import fmean

from paceline.records import Limit
from paceline.scheduling import Load, Targets
from paceline.telemetry.run import (
    Budget,
    LittlesLaw,
    RequestRecord,
    Service,
    ServiceTier,
    Stats,
    Summary,
)

_FEWEST_REQUESTS_FOR_A_TREND = 10


def to_nanosecond(seconds: float) -> float:
    """Round a time, so that three steps of 0.1 s end exactly when something arrives at 0.3 s."""
    return round(seconds, 9)


@dataclass(slots=True)
class Tally:
    """What the requests' own records cannot tell. Counters keep millions of samples small."""

    gaps: defaultdict[ServiceTier, Counter[float]] = field(
        default_factory=lambda: defaultdict(Counter)
    )
    batch_sizes: Counter[int] = field(default_factory=Counter)
    busy_seconds: float = 0.0
    peak_running: int = 0
    peak_waiting: int = 0
    peak_kv_tokens: int = 0
    replicas: int = 1  # the peaks are of any one
    sees_steps: bool = True  # a load generator does not
    seconds: float | None = None  # that the steps span, if not the same as the requests
    cpu_taken: float | None = None
    has_cleared: bool = False  # whether a live server has since worked off any backlog

    def add_step(self, seconds: float, batch_size: int, load: Load) -> None:
        self.busy_seconds += seconds
        self.batch_sizes[batch_size] += 1
        if load.running > self.peak_running:
            self.peak_running = load.running
        if load.waiting > self.peak_waiting:
            self.peak_waiting = load.waiting
        if load.kv_tokens > self.peak_kv_tokens:
            self.peak_kv_tokens = load.kv_tokens


def summarize(
    requests: Sequence[RequestRecord], tally: Tally, targets: Targets, open_loop: bool = True
) -> Summary:
    """Summarize `requests`, which are in arrival order, as a whole and for each tier.

    Only an open loop can overload a server: clients who wait for replies slow down with it.
    """
    tiers: defaultdict[ServiceTier, list[RequestRecord]] = defaultdict(list)
    for request in requests:
        tiers[request.service_tier].append(request)

    def service(some: Sequence[RequestRecord], gaps: Counter[float]) -> Service:
        found = _service(some, gaps, targets, open_loop)
        is_over = found.overloaded and tally.has_cleared
        return replace(found, overloaded=False, burst=True) if is_over else found

    by_tier = {tier: service(tiers[tier], tally.gaps[tier]) for tier in sorted(tiers)}
    if len(by_tier) == 1:
        [whole] = by_tier.values()
    else:
        whole = service(requests, sum(tally.gaps.values(), Counter()))
    summary = Summary(
        **vars(whole),
        ttft_target=targets.ttft,
        gap_target=targets.gap,
        tiers=by_tier,
        cpu_taken=tally.cpu_taken,
    )
    if tally.sees_steps:
        span = tally.seconds or whole.finished_at - (requests[0].arrival if requests else 0)
        summary = replace(
            summary,
            peak_running=tally.peak_running,
            steps=tally.batch_sizes.total(),
            batch_size=_stats({float(n): steps for n, steps in tally.batch_sizes.items()}),
            peak_waiting=tally.peak_waiting,
            peak_kv_tokens=tally.peak_kv_tokens,
            busy_share=_ratio(tally.busy_seconds, span * tally.replicas),
        )
    return summary


def percentile(values: Sequence[float], rank: float) -> float:
    """By nearest rank, like those of a summary."""
    return sorted(values)[max(0, math.ceil(round(len(values) * rank / 100, 9)) - 1)]


def _service(
    requests: Sequence[RequestRecord], gaps: Counter[float], targets: Targets, open_loop: bool
) -> Service:
    served = [request for request in requests if request.failure is None]
    finished_at = to_nanosecond(max((r.ended_at for r in requests), default=0))
    seconds = finished_at - requests[0].arrival if requests else 0
    prompt_tokens = sum(request.prompt_tokens for request in served)
    both = Budget(ttft=targets.ttft, gap=targets.gap)
    counted = list(filter(both.counts, requests))
    overloaded = open_loop and _is_overloaded(requests)
    return Service(
        requests=len(requests),
        failed=len(requests) - len(served),
        finished_at=finished_at,
        preemptions=sum(request.preemptions for request in served),
        requests_per_second=_ratio(len(served), seconds),
        output_tokens_per_second=_ratio(sum(r.output_tokens for r in requests), seconds),
        wait=_stats_of(request.wait for request in served),
        ttft=_stats_of(request.ttft for request in served),
        gap=_stats(gaps),
        latency=_stats_of(request.latency for request in served),
        inference=_stats_of(request.inference for request in served),
        failures=dict(Counter(request.failure for request in requests if request.failure)),
        cut_short=sum(request.is_cut_short for request in served),
        prompt_tokens_per_second=_ratio(prompt_tokens, seconds),
        cached_share=_ratio(sum(request.cached_tokens for request in served), prompt_tokens),
        drafted_tokens=sum(request.drafted_tokens for request in served),
        accepted_tokens=sum(request.accepted_tokens for request in served),
        inside_ttft=Budget(ttft=targets.ttft).share_inside(counted),
        inside_gap=Budget(gap=targets.gap).share_inside(counted),
        inside_targets=both.share_inside(counted),
        waited_for=dict(Counter(r.waited_for for r in served if r.waited_for).most_common()),
        bound_by=_binding_limit(served),
        arrival_rate=_arrival_rate(requests),
        overloaded=overloaded,
        littles_law=None if overloaded else _littles_law(served),
    )


def _ratio(amount: float, total: float) -> float:
    return round(amount / total, 9) if total > 0 else 0.0


def _stats_of(values: Iterable[float | None]) -> Stats:
    return _stats(Counter(value for value in values if value is not None))


def _stats(counts: Mapping[float, int]) -> Stats:
    if not counts:
        return Stats()
    values = sorted(counts)
    ranks = list(accumulate(counts[value] for value in values))
    mean = math.fsum(value * count for value, count in counts.items()) / ranks[-1]
    percentiles = (values[bisect_left(ranks, ranks[-1] * p / 100)] for p in (50, 90, 99, 100))
    return Stats(*map(to_nanosecond, (mean, *percentiles)))


def _binding_limit(served: Sequence[RequestRecord]) -> Limit | None:
    """The limit whose requests waited longest in all, which many brief waits cannot outvote."""
    seconds: defaultdict[Limit, float] = defaultdict(float)
    for request in served:
        if request.waited_for:
            seconds[request.waited_for] += (request.wait or 0) + (request.paused or 0)
    return max(seconds, key=seconds.__getitem__, default=None)


def _arrival_rate(requests: Sequence[RequestRecord]) -> float | None:
    """None when all arrive together, which is a backlog and has no rate."""
    if not requests or requests[0].arrival == requests[-1].arrival:
        return None
    return _ratio(len(requests) - 1, requests[-1].arrival - requests[0].arrival)


def _littles_law(served: Sequence[RequestRecord]) -> LittlesLaw | None:
    """The direct count starts one mean stay late, when the system has had time to fill."""
    rate = _arrival_rate(served)
    if rate is None or len(served) < _FEWEST_REQUESTS_FOR_A_TREND:
        return None
    stays = [(request.arrival, request.latency or 0) for request in served]
    mean_latency = math.fsum(seconds for _, seconds in stays) / len(stays)
    start, end = served[0].arrival + mean_latency, served[-1].arrival
    if end - start < mean_latency:  # a burst, which was over before anything could settle
        return None
    return LittlesLaw(
        arrival_rate=rate,
        mean_latency=to_nanosecond(mean_latency),
        in_system=to_nanosecond(rate * mean_latency),
        counted_in_system=_mean_present(stays, start, end),
    )


def _is_overloaded(requests: Sequence[RequestRecord]) -> bool:
    """Whether the backlog of requests without a first token kept growing while they arrived.

    Chance alone moves the queue of a server that just keeps up by about the square root of the
    number of requests, and by more if they come in bursts, so growth counts only beyond that. A
    request that found the queue full or timed out stays in the backlog: losing work is not
    keeping up.
    """
    offered = [r for r in requests if r.failure in (None, "queue_full", "timeout")]
    if len(offered) < _FEWEST_REQUESTS_FOR_A_TREND or _arrival_rate(offered) is None:
        return False
    stays = [(r.arrival, math.inf if r.failure else r.first_output or 0) for r in offered]
    start, quarter = offered[0].arrival, (offered[-1].arrival - offered[0].arrival) / 4
    first, third, last = (
        _mean_present(stays, start + index * quarter, start + (index + 1) * quarter)
        for index in (0, 2, 3)
    )
    pauses = [later.arrival - earlier.arrival for earlier, later in pairwise(offered)]
    # 1 for Poisson arrivals, a half for evenly spaced ones, and more for bursts.
    unevenness = fmean(pause**2 for pause in pauses) / fmean(pauses) ** 2 / 2
    chance = math.sqrt(len(offered) * unevenness)
    return last - first > chance and third - first > chance / 2


def _mean_present(stays: Iterable[tuple[float, float]], start: float, end: float) -> float:
    """How many of the (arrival, seconds) stays were in progress, on average from start to end."""
    overlaps = (min(arrival + seconds, end) - max(arrival, start) for arrival, seconds in stays)
    return _ratio(math.fsum(overlap for overlap in overlaps if overlap > 0), end - start)
