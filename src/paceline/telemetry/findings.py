"""What a run shows, judged and put into words once. The terminal prints it, and the page draws it.

This is no part of the run file: it is worked out again from any run, however old.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from paceline.telemetry.reasons import Reasons, step_reasons
from paceline.telemetry.run import (
    Budget,
    Diagnosis,
    RequestRecord,
    Run,
    Service,
    ServiceTier,
    foreground,
    run_lines,
)
from paceline.telemetry.summary import percentile
from paceline.telemetry.words import figure, percent, plural, seconds

LIMITS = {"ttft": "First token", "gap": "Largest gap", "mean_gap": "Mean gap", "latency": "Latency"}
TIERS: dict[ServiceTier, str] = {"default": "Interactive", "flex": "Background"}
_FAILURES = {
    "too_long": "too long",
    "queue_full": "found the queue full",
    "timeout": "timed out",
    "aborted": "left",
    "error": "failed",
}


class Tile(NamedTuple):
    label: str
    value: str
    detail: str


@dataclass(frozen=True)
class Gauge:
    """One time, over a tier's requests, against its limit."""

    label: str
    median: float | None
    tail: float | None  # at the goal's percentile
    limit: float
    verdict: str | None  # None for a tier that is not held to it
    is_met: bool
    detail: str


@dataclass(frozen=True)
class Findings:
    goal: Budget
    goal_name: str  # "targets" or "budget"
    tier: ServiceTier  # that is held to the goal
    diagnosis: Diagnosis | None
    tiles: list[Tile]
    tiers: list[tuple[str | None, list[Gauge]]]  # a lone tier has no title
    warnings: list[str]  # why the figures are not what they seem
    remarks: list[str]
    reasons: list[Reasons]


def with_findings(run: Run, **more: object) -> str:
    """The run file, with what the page needs beside it."""
    return "".join(run_lines(run, findings=findings_of(run), **more))


def findings_of(run: Run) -> Findings:
    return Findings(
        goal=run.goal,
        goal_name=goal_name(run),
        tier=_held_tier(run),
        diagnosis=diagnosis_of(run),
        tiles=_tiles(run),
        tiers=list(_tiers(run)),
        warnings=list(warnings(run)),
        remarks=remarks(run),
        reasons=step_reasons(run),
    )


def goal_name(run: Run) -> str:
    return "budget" if run.has_budget else "targets"


def diagnosis_of(run: Run) -> Diagnosis | None:
    """A search keeps a run that met its budget, so the cause is that of the first load to miss."""
    if not (knee := run.knee):
        return run.summary.diagnosis
    last = [knee.baseline, *knee.steps][-1]
    step = next((step for step in knee.steps if not step.holds), last)
    if not (step and step.diagnosis):
        return None
    load = f"At {figure(step.rate)} a second" if step.rate else "One at a time"
    return replace(step.diagnosis, text=f"{load}: {step.diagnosis.text}")


def warnings(run: Run) -> Iterator[str]:
    tiers, limit = run.summary.tiers, run.settings.get("max_concurrent_requests")
    for tier, service in tiers.items():
        if service.burst:
            yield "A burst: requests came faster than they finished, and the queue has cleared."
        if not service.overloaded:
            continue
        who = f"Tier {tier} is overloaded" if len(tiers) > 1 else "Overloaded"
        rates = f"{figure(service.arrival_rate or 0)} requests arrive a second"
        if not service.queue_grows:
            effect = "The queue is bounded, and its limit turns the rest away."
        elif limit:
            effect = f"The queue grows towards its limit of {limit:,}, so latency is not steady."
        else:
            effect = "The queue grows without limit, so there is no steady latency."
        yield f"{who}: {rates} and {figure(service.requests_per_second)} finish. {effect}"
    if cut := sum(request.is_cut_short for request in run.requests):
        by = "by the context or the cache" if run.simulation else "of the length asked for"
        yield f"Answers cut short {by}: {cut:,}. The times are those of less work."


def remarks(run: Run) -> list[str]:
    return [text for text in (_littles_law(run.summary), _drafts(run)) if text]


def _littles_law(service: Service) -> str | None:
    if not (law := service.littles_law):
        return None
    return (
        f"Little's law: {figure(law.arrival_rate)} arrivals a second x "
        f"{seconds(law.mean_latency)} each = {figure(law.in_system)} in the system. "
        f"Counting them over time gives {figure(law.counted_in_system)}."
    )


def setbacks(run: Run) -> list[str]:
    """Such as "3 found the queue full", for every request that did not get its whole answer."""
    counts = {_FAILURES.get(name, name): count for name, count in run.summary.failures.items()}
    counts["cut short"] = sum(request.is_cut_short for request in run.requests)
    return [f"{count:,} {what}" for what, count in counts.items() if count]


def _held_tier(run: Run) -> ServiceTier:
    return foreground(run.requests)[0].service_tier if run.requests else "default"


def _drafts(run: Run) -> str | None:
    drafted, accepted = run.summary.drafted_tokens, run.summary.accepted_tokens
    if not drafted:
        return None
    answers = sum(request.output_tokens for request in run.requests if not request.failure)
    return (
        f"Drafts: {accepted:,} of {plural(drafted, 'token')} accepted, so "
        f"{percent(accepted / (answers or 1))} of answer tokens needed no step of their own."
    )


def _tiles(run: Run) -> list[Tile]:
    summary, judged = run.summary, run.goal.judged(run.requests)
    service = summary.tiers.get(_held_tier(run), summary)
    whose = "interactive requests" if len(summary.tiers) > 1 else "requests"
    latency = Tile(
        "Median latency", seconds(service.latency.p50), f"p99 {seconds(service.latency.p99)}"
    )
    if service.queue_grows:
        latency = Tile("Latency", "Grows", "overloaded: no steady state")
    elif len(summary.tiers) > 1:
        latency = latency._replace(detail=f"{latency.detail}, of {whose}")
    relaxed = ", with targets relaxed" * bool(run.relaxed_targets)
    inside = percent(run.goal.share_inside(judged))
    rate = f"{figure(summary.requests_per_second)} requests a second"
    tokens = Tile("Output tokens a second", figure(summary.output_tokens_per_second), rate)
    if run.answers_at_once:
        tokens = Tile("Prompt tokens a second", figure(summary.prompt_tokens_per_second or 0), rate)
    return [
        Tile(f"Inside the {goal_name(run)}", inside, f"of {whose}{relaxed}"),
        Tile("Requests", f"{summary.requests:,}", ", ".join(setbacks(run)) or "none failed"),
        tokens,
        latency,
    ]


def _tiers(run: Run) -> Iterator[tuple[str | None, list[Gauge]]]:
    goal = run.goal
    tiers = sorted({request.service_tier for request in run.requests}) or ["default"]
    for tier in tiers:
        requests = goal.judged([r for r in run.requests if r.service_tier == tier])
        is_held = tier == _held_tier(run)
        title = TIERS[tier] + ", which is meant to wait" * (not is_held)
        gauges = [_gauge(run, name, requests, is_held) for name in goal.limits]
        yield title if len(tiers) > 1 else None, gauges


def _gauge(run: Run, name: str, requests: list[RequestRecord], is_held: bool) -> Gauge:
    goal, label = run.goal, "Answer" if name == "ttft" and run.answers_at_once else LIMITS[name]
    limit, served = goal.limits[name], [request for request in requests if not request.failure]
    times = [time for request in served if (time := request.time(name)) is not None]
    if not times:
        return Gauge(label, None, None, limit, None, False, "none measured")
    median, tail = percentile(times, 50), percentile(times, goal.percentile)
    over = sum(time > limit for time in times)
    return Gauge(
        label=label,
        median=median,
        tail=tail,
        limit=limit,
        verdict=(f"{over:,} of {len(times):,} over" if over else "all within") if is_held else None,
        is_met=tail <= limit if run.has_budget else not over,
        detail=f"median {seconds(median)} · p{goal.percentile:g} {seconds(tail)}",
    )
