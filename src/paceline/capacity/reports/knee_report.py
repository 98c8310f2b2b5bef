"""A knee search and a plan, as plain text."""

from collections.abc import Iterator

from paceline.capacity.analysis.knee import describe, fewest_samples
from paceline.capacity.reports.report import preamble
from paceline.capacity.reports.text import Cells, count, paragraph, printable, sentence, table
from paceline.capacity.simulation.planner import Plan
from paceline.telemetry.findings import diagnosis_of, remarks
from paceline.telemetry.run import Knee, KneeStep, Run, foreground
from paceline.telemetry.words import figure, percent, seconds

_TIMES = {"ttft": "TTFT", "gap": "Worst gap", "latency": "Latency"}


def knee_report(run: Run) -> str:
    return "\n\n".join([_heading(run), *_knee_parts(run)])


def plan_report(plan: Plan) -> str:
    best = plan.best
    rows: list[Cells] = [["Best for each policy", "Seats", "Step budget", "Requests a second"]]
    tried = {**plan.by_policy, f"unchanged ({plan.as_it_is.settings['policy']})": plan.as_it_is}
    for name, run in tried.items():
        if run and run.knee:
            limits = (run.settings[name] for name in ("max_num_seqs", "max_num_batched_tokens"))
            rows.append([name, *map(count, limits), figure(run.knee.capacity)])
        else:
            rows.append([name, "-", "-", "under half"])
    return "\n\n".join([_heading(best), table(rows), *_knee_parts(best)])


def _heading(run: Run) -> str:
    assert run.knee
    return f"{preamble([run])}\n{sentence('Budget', describe(run.knee.budget))}"


def _knee_parts(run: Run) -> Iterator[str]:
    knee = run.knee
    assert knee
    if knee.baseline:
        yield _baseline(knee.baseline, knee)
    if knee.steps:
        yield _step_table(knee)
    yield "\n".join(sentence(label, text) for label, text in _conclusions(run, knee))
    yield from map(paragraph, remarks(run))
    if diagnosis := diagnosis_of(run):
        yield sentence("Diagnosis", diagnosis.text)
    if knee.serve:
        yield printable(knee.serve)


def _baseline(step: KneeStep, knee: Knee) -> str:
    heading = [f"One at a time ({step.requests})", "p50", f"p{knee.budget.percentile:g}"]
    times = {label: getattr(step, name) for name, label in _TIMES.items()}
    rows = [[label, *map(seconds, pair)] for label, pair in times.items() if pair]
    return table([heading, *rows])


def _step_table(knee: Knee) -> str:
    shown = [name for name in _TIMES if any(getattr(step, name) for step in knee.steps)]
    rank = f"p{knee.budget.percentile:g}"
    rows: list[Cells] = [
        ["Offered", "Served", "", "", *(_TIMES[name] for name in shown), "Inside"],
        ["a sec.", "a sec.", "Sent", "Failed", *[rank] * len(shown), "budget"],
    ]
    rows += [
        [
            figure(step.rate),
            figure(step.requests_per_second),
            count(step.requests),
            count(step.failed),
            *(seconds((getattr(step, name) or (None, None))[1]) for name in shown),
            percent(step.inside),
            _outcome(step),
        ]
        for step in knee.steps
    ]
    return table(rows, left=(len(shown) + 5,), space=2)


def _outcome(step: KneeStep) -> str:
    return "holds" if step.holds else "overload" if step.overloaded else "misses"


def search_findings(run: Run, knee: Knee) -> dict[str, object]:
    """The same conclusions, for the page."""
    return {
        "conclusions": [("Budget", describe(knee.budget)), *_conclusions(run, knee)],
        "outcomes": [_outcome(step) for step in knee.steps],
    }


def _conclusions(run: Run, knee: Knee) -> Iterator[tuple[str, str]]:
    unfinished = "" if knee.complete else " The search stopped before it had narrowed this."
    if knee.capacity:
        bound = "at least " * (knee.fails_at is None)
        rate = figure(knee.capacity)
        tokens = run.summary.output_tokens_per_second
        made = f", which is {figure(tokens)} output tokens a second" * bool(tokens)
        yield "Capacity", f"{bound}{rate} requests a second{made}.{unfinished}"
    elif knee.fails_at:
        yield "Capacity", f"under {figure(knee.fails_at)} requests a second.{unfinished}"
    elif knee.complete:
        yield "Capacity", "none: even one request at a time misses the budget."
    else:
        yield "Capacity", "unknown: the search stopped before any load had been measured."
    if sizing := knee.sizing:
        spare = percent(sizing.headroom)
        yield "Plan for", f"{figure(sizing.rate)} requests a second, with {spare} headroom."
        thinking = seconds(sizing.think_time)
        yield "Users", f"{sizing.users:,}, at {thinking} of thinking between requests."
        if sizing.replicas and sizing.peak_rate:
            peak = figure(sizing.peak_rate)
            yield "Replicas", f"{sizing.replicas:,}, for a peak of {peak} requests a second."
    fewest, needed = len(foreground(run.requests)), fewest_samples(knee.budget)
    if fewest < needed:
        longer = "--requests" if run.source == "simulated" else "--duration and --requests"
        yield (
            "Note",
            f"p{knee.budget.percentile:g} needs {needed:,} requests or more, and this had "
            f"{fewest:,}. Raise {longer}.",
        )
    yield from (("Note", note) for note in knee.notes)
