"""Runs as plain text for an 80-column terminal: one in full, or several side by side."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, get_args

from paceline.capacity.analysis.knee import describe, fewest_samples, measure
from paceline.capacity.reports.text import (
    Cells,
    beside,
    count,
    labelled,
    paragraph,
    printable,
    sentence,
    side_by_side,
    table,
)
from paceline.config import DEFAULT_GAP_SECONDS, DEFAULT_TTFT_SECONDS, SCHEDULING_OPTIONS
from paceline.records import Limit
from paceline.telemetry.findings import remarks, warnings
from paceline.telemetry.run import Budget, RequestRecord, Run, Service, StepRecord, Summary
from paceline.telemetry.words import figure, percent, seconds, target

_MAX_REQUESTS_LISTED = 16
_MAX_STEP_LINES = 40
_MAX_IDS_NAMED = 3

_BLANK: Cells = ()
_TIMES = {
    "wait": "Wait",
    "inference": "Inference",
    "ttft": "First token",
    "gap": "Gap",
    "latency": "Latency",
}
_COMPARED_TIMES = {
    "wait": ("mean",),
    "ttft": ("p50", "p90", "max"),
    "gap": ("p50", "p99", "max"),
    "latency": ("mean", "p99"),
}
_FAILURES = {
    "too_long": "Refused as too long",
    "queue_full": "Refused, queue full",
    "timeout": "Timed out",
    "aborted": "Left by their clients",
    "error": "Failed with an error",
}


def report(runs: Sequence[Run], varied: Mapping[str, Cells]) -> str:
    """`varied` gives each option that had several values, with its value in each of the runs."""
    headings = [[flag, *values] for flag, values in varied.items()]
    options = [[f"{flag} {value}" for value in values] for flag, values in varied.items()]
    leads = [f"With {' '.join(own)}: " for own in zip(*options, strict=True)] or [""] * len(runs)
    parts = [preamble(runs)]
    parts += _compared(runs, headings) if len(runs) > 1 else _alone(runs[0].summary)
    for run, lead in zip(runs, leads, strict=True):
        parts += [paragraph(lead + text) for text in warnings(run)]
    if len(runs) == 1:
        parts += map(paragraph, remarks(runs[0]))
    for run, lead in zip(runs, leads, strict=True):
        is_short = len(run.requests) <= _MAX_REQUESTS_LISTED
        details = [_request_table(run.requests)] if is_short else []
        details += [_step_table(run.steps)] if run.steps else []
        parts += [lead.rstrip(), *details] if lead and details else details
    for run, lead in zip(runs, leads, strict=True):
        parts += [paragraph(_verdict(run, run.budget))] if run.budget else []
        if diagnosis := run.summary.diagnosis:
            parts.append(sentence("Diagnosis", lead + diagnosis.text))
    return "\n\n".join(parts)


def _verdict(run: Run, budget: Budget) -> str:
    step = measure(run, 0, budget)
    few = f" That is too few requests for p{budget.percentile:g}."
    return (
        f"The budget ({describe(budget)}) {'holds' if step.holds else 'does not hold'}: "
        f"{percent(step.inside)} of {step.requests:,} were inside it."
    ) + few * (step.requests < fewest_samples(budget))


def _limit(name: str | None) -> str:
    return (name or "-").replace("_", " ")


def preamble(runs: Sequence[Run]) -> str:
    """What the runs have in common."""

    def shared(phrases: Callable[[Run], list[str]]) -> list[str]:
        return [text for text in phrases(runs[0]) if all(text in phrases(run) for run in runs)]

    about = runs[0].about
    if runs[0].simulation:
        lines = [labelled("Simulated", shared(_workload_phrases) or ["synthetic traffic"])]
    else:
        server = [str(about[key]) for key in ("url", "model") if key in about]
        lines = [labelled("Measured", server), labelled("Load", shared(_workload_phrases))]
    if runs[0].settings:
        lines.append(labelled("Settings", shared(_setting_phrases)))
    if about.get("cost"):
        lines.append(labelled("Step cost", shared(_cost_phrases)))
    if about.get("cost_source", "as given") != "as given":
        lines.append(sentence("Cost from", about["cost_source"]))
    return "\n".join([*lines, *(sentence("Note", note) for note in about.get("notes", ()))])


def _workload_phrases(run: Run) -> list[str]:
    return str(run.about.get("workload", "")).split(", ")


def _cost_phrases(run: Run) -> list[str]:
    noise = run.about.get("noise")
    terms = [f"{term}={value:.4g}" for term, value in run.about["cost"].items()]
    return terms + [f"noise {percent(noise)}"] * bool(noise)


def _setting_phrases(run: Run) -> list[str]:
    given, summary = dict.fromkeys(SCHEDULING_OPTIONS) | run.settings, run.summary
    by_ratio = given["policy"] == "waiting-ratio"
    phrases: dict[str, Any] = {
        "{}": given["policy"],
        "replicas {:,}": given.get("replicas"),
        "preset {}": given["preset"],
        "ratio {:g}": given["waiting_served_ratio"] if by_ratio else None,
        "waiting tokens {}": given["max_waiting_tokens"] if by_ratio else None,
        "seats {:,}": given["max_num_seqs"],
        "step budget {:,}": given["max_num_batched_tokens"],
        "cache {:,}": given["kv_cache_tokens"],
        "context {:,}": given["max_model_len"],
        "queue limit {:,}": given["max_concurrent_requests"],
        "no prefix cache": "" if given["prefix_cache"] is False else None,
        "no speculation": "" if given["speculation"] is False else None,
        "ttft {}": _target(summary.ttft_target, given["ttft"], DEFAULT_TTFT_SECONDS),
        "gap {}": _target(summary.gap_target, given["gap"], DEFAULT_GAP_SECONDS),
    }
    if run.knee or run.source == "bench":  # it may be judged by other limits than the server's
        phrases |= {f"{name} {{}}": (it := given[name]) and target(it) for name in ("ttft", "gap")}
    return [form.format(value) for form, value in phrases.items() if value is not None]


def _target(chosen: float | None, given: float | None, default: float) -> str | None:
    if not chosen:
        return None
    return target(chosen) + " (relaxed)" * (given is None and chosen != default)


def _alone(summary: Summary) -> list[str]:
    tiers = _tiers([summary])
    statistics = ("mean", "p50", "p90", "p99", "max")
    times: list[Cells] = []
    for tier, [service] in tiers.items():
        times += [_BLANK, [_tier_title(tier), *statistics]]
        times += [
            [label, *(_time(service, name, statistic) for statistic in statistics)]
            for name, label in _TIMES.items()
            if getattr(service, name).max is not None
        ]
    services = [summary] + [service for tier, [service] in tiers.items() if tier]
    heading = [["Tier", "all", *tiers]] if len(services) > 1 else []
    served = table([*heading, *_inside_rows(services), *_service_rows(services)])
    if not summary.steps:
        return [table(times[1:]), served]
    return [table(times[1:]), *beside(served, table(_server_rows([summary])))]


def _compared(runs: Sequence[Run], headings: Sequence[Cells]) -> list[str]:
    """A column for each run, in as many tables as it takes to stay within the width."""
    summaries, rows = [run.summary for run in runs], list(headings)
    for tier, services in _tiers(summaries).items():
        rows += [_BLANK, [_tier_title(tier)]] if tier else [_BLANK]
        rows += [*_inside_rows(services), _BLANK]
        rows += [
            [f"{_TIMES[name]}, {statistic}", *(_time(s, name, statistic) for s in services)]
            for name, statistics in _COMPARED_TIMES.items()
            for statistic in statistics
        ]
        rows += [_BLANK, *_service_rows(services)]
    rows += [_BLANK, *_server_rows(summaries)]
    return side_by_side(rows)


def _tiers(summaries: Sequence[Summary]) -> dict[str, list[Service]]:
    """Each tier's service in each run. A lone tier goes unnamed."""
    if len(summaries[0].tiers) < 2:
        return {"": list(summaries)}
    return {tier: [summary.tiers[tier] for summary in summaries] for tier in summaries[0].tiers}


def _tier_title(tier: str) -> str:
    return tier and f"Tier {tier}"


def _time(service: Service, name: str, statistic: str) -> str:
    """While a queue grows, only the maximum means anything: the rest depend on the run's length."""
    if service.queue_grows and name not in ("gap", "inference") and statistic != "max":
        return "grows"
    return seconds(getattr(getattr(service, name), statistic))


def _inside_rows(services: Sequence[Service]) -> list[Cells]:
    has_gaps = any(service.gap.max is not None for service in services)
    return [
        ["Inside both targets", *(percent(service.inside_targets) for service in services)],
        ["  first token", *(percent(service.inside_ttft) for service in services)],
        ["  every gap", *(percent(s.inside_gap if has_gaps else None) for s in services)],
    ]


def _service_rows(services: Sequence[Service]) -> list[Cells]:
    def row(label: str, cell: Callable[[Any], str]) -> Cells:
        return [label, *map(cell, services)]

    def counts(field: str, labels: Mapping[str, str]) -> list[Cells]:
        found = {
            label: [getattr(s, field).get(key, 0) for s in services]
            for key, label in labels.items()
        }
        return [[label, *map(count, each)] for label, each in found.items() if any(each)]

    cached = [row("  share found in cache", lambda s: percent(s.cached_share))]
    drafts = [
        row("Draft tokens", lambda s: count(s.drafted_tokens)),
        row("  accepted", lambda s: count(s.accepted_tokens)),
    ]
    return [
        row("Requests served", lambda s: count(s.requests - s.failed)),
        *counts("failures", _FAILURES),
        row("Finished at", lambda s: seconds(s.finished_at)),
        row("Requests a second", lambda s: figure(s.requests_per_second)),
        row("Output tokens a second", lambda s: figure(s.output_tokens_per_second)),
        row("Prompt tokens a second", lambda s: figure(s.prompt_tokens_per_second)),
        *(cached if any(service.cached_share for service in services) else []),
        *(drafts if any(service.drafted_tokens for service in services) else []),
        row("Bound by", lambda s: _limit(s.bound_by)),
        *counts("waited_for", {name: f"  waited for {_limit(name)}" for name in get_args(Limit)}),
        row("Preemptions", lambda s: count(s.preemptions)),
    ]


def _server_rows(summaries: Sequence[Summary]) -> list[Cells]:
    cells: dict[str, Callable[[Summary], str]] = {
        "Peak running": lambda s: count(s.peak_running),
        "Peak waiting": lambda s: count(s.peak_waiting),
        "Peak cache tokens": lambda s: count(s.peak_kv_tokens),
        "Mean batch size": lambda s: figure(s.batch_size.mean or 0),
        "Steps": lambda s: count(s.steps),
        "Busy": lambda s: percent(s.busy_share),
    }
    if len(summaries) > 1 and any(summary.littles_law for summary in summaries):
        cells["In system (Little's law)"] = lambda s: (
            figure(s.littles_law.in_system) if s.littles_law else "-"
        )
    if any(summary.cpu_taken for summary in summaries):
        cells["CPU taken by others"] = lambda s: percent(s.cpu_taken)
    return [[label, *map(cell, summaries)] for label, cell in cells.items()]


def _request_table(requests: Sequence[RequestRecord]) -> str:
    rows: list[Cells] = [["Id", "Arrival", "In", "Out", "Wait", "TTFT", "Latency", "Held by"]]
    rows += [
        [
            _short(request.id),
            seconds(request.arrival),
            count(request.prompt_tokens),
            count(request.output_tokens),
            *map(seconds, (request.wait, request.ttft, request.latency)),
            "preempted" if request.preemptions else _limit(request.failure or request.waited_for),
        ]
        for request in requests
    ]
    return table(rows, left=(0, 7))


def _step_table(steps: Sequence[StepRecord]) -> str:
    """Steps that follow each other with the same batch, and no event, share a line."""
    rows: list[Cells] = [["Step", "Start", "End", "Batch", "Finished"]]
    alike = groupby(enumerate(steps, 1), key=lambda each: _batch_and_finished(each[1]))
    for (batch, finished), group in alike:
        numbered = list(group)
        (first, start), (last, end) = numbered[0], numbered[-1]
        if len(rows) > _MAX_STEP_LINES:
            rest = f"\nSteps from {first:,} on are in the run file (-o)."
            return table(rows, left=(0, 3, 4)) + rest
        number = f"{first}-{last}" if last > first else str(first)
        rows.append([number, seconds(start.start), seconds(end.end), batch, finished])
    return table(rows, left=(0, 3, 4))


def _batch_and_finished(step: StepRecord) -> tuple[str, str]:
    kinds = {"decode": step.decode, "prefill": step.prefill, "preempted": step.preempted}
    named = [f"{_short(id)} {kind}" for kind, ids in kinds.items() for id in ids]
    counted = [
        f"{kind} x{len(ids)}" if len(ids) > 1 else f"{_short(*ids)} {kind}"
        for kind, ids in kinds.items()
        if ids
    ]
    batch = ", ".join(named if len(named) <= _MAX_IDS_NAMED else counted)
    finished = " ".join(map(_short, step.finished))
    return batch, finished if len(finished) <= 12 else f"x{len(step.finished)}"


def _short(id: str) -> str:
    text = printable(id)
    return text if len(text) <= 10 else ".." + text[-8:]
