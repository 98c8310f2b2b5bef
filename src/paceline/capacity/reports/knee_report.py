"""A knee search and a plan, as plain text."""

import shlex
from collections.abc import Iterator

from paceline.capacity.analysis.knee import describe, fewest_samples
from paceline.capacity.reports.report import littles_law, preamble
from paceline.capacity.reports.text import Cells, count, paragraph, sentence, table
from paceline.capacity.simulation.planner import Plan
from paceline.settings import OPTIONS, Settings
from paceline.telemetry.profile import Profile
from paceline.telemetry.run import Knee, KneeStep, Run
from paceline.telemetry.summary import judged
from paceline.telemetry.words import figure, percent, seconds, target

_SEARCHED = ("policy", "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens")
_TIMES = {"ttft": "TTFT", "gap": "Worst gap", "latency": "Latency"}


def knee_report(run: Run) -> str:
    return "\n\n".join([_heading(run), *_knee_parts(run)])


def plan_report(plan: Plan, profile: Profile) -> str:
    best = plan.best
    rows: list[Cells] = [["Best for each policy", "Seats", "Step budget", "Requests a second"]]
    tried = {**plan.by_policy, f"unchanged ({plan.as_it_is.settings['policy']})": plan.as_it_is}
    for name, run in tried.items():
        if run and run.knee:
            limits = (run.settings[name] for name in _SEARCHED[1:3])
            rows.append([name, *map(count, limits), figure(run.knee.capacity)])
        else:
            rows.append([name, "-", "-", "under half"])
    parts = [_heading(best), table(rows), *_knee_parts(best)]
    if not (best.knee and best.knee.capacity):
        return "\n\n".join([*parts, "No settings meet this budget, so there is no line to run."])
    settings, had = dict(best.settings), profile.limits.get("kv_cache_tokens") or 0
    if all(
        run is None or run.settings["kv_cache_tokens"] is None for run in plan.by_policy.values()
    ):
        least = settings["kv_cache_tokens"] or 0
        # A smaller cache would also shorten the context, and forget prefixes sooner.
        settings["kv_cache_tokens"] = max(least, had, settings["max_model_len"] or 0) or None
        present = f"; it has {had:,} now" * bool(had)
        parts += [f"A cache of {least:,} tokens is enough for this load{present}."] * bool(least)
    return "\n\n".join([*parts, _serve_line(settings, profile.measured_on.get("model"))])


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
    yield "\n".join(sentence(label, text) for label, text in conclusions(run, knee))
    if law := littles_law(run.summary):
        yield paragraph(law)
    beyond = next((step for step in knee.steps if not step.holds), None)
    if beyond and beyond.diagnosis:
        yield sentence("Diagnosis", f"At {figure(beyond.rate)} a second: {beyond.diagnosis.text}")
    elif (last := [knee.baseline, *knee.steps][-1]) and last.diagnosis:
        yield sentence("Diagnosis", last.diagnosis.text)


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
            "holds" if step.holds else "overload" if step.overloaded else "misses",
        ]
        for step in knee.steps
    ]
    return table(rows, left=(len(shown) + 5,), space=2)


def conclusions(run: Run, knee: Knee) -> Iterator[tuple[str, str]]:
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
        yield "Users", f"{sizing.users:,}, who each think for {thinking} between requests."
        if sizing.replicas and sizing.peak_rate:
            peak = figure(sizing.peak_rate)
            yield "Replicas", f"{sizing.replicas:,}, for a peak of {peak} requests a second."
    fewest, needed = len(judged(run.requests)), fewest_samples(knee.budget)
    if fewest < needed:
        longer = "--requests" if run.source == "simulated" else "--duration and --requests"
        yield (
            "Note",
            f"{fewest:,} requests are too few for p{knee.budget.percentile:g}, which needs "
            f"{needed:,} or more. Raise {longer}.",
        )


def _serve_line(settings: dict[str, object], model: object) -> str:
    words = ["paceline", "serve", *([str(model)] if model else [])]
    usual = Settings(policy=settings["policy"], preset=settings["preset"]).resolved()  # type: ignore[arg-type]
    for name, value in settings.items():
        by_ratio = name in ("waiting_served_ratio", "max_waiting_tokens")
        if value is None or (by_ratio and settings["policy"] != "waiting-ratio"):
            continue
        if name in _SEARCHED or value != vars(usual).get(name):
            option = OPTIONS[name]
            shown = target(value) if name in ("ttft", "gap") and type(value) is float else value
            words += [option.flag, str(shown)] if option.metavar else [option.flag]
    return shlex.join(word if word.isprintable() else ascii(word) for word in words)
