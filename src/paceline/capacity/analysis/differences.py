"""Everything that some runs did not have in common, apart from their results."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from paceline.capacity.analysis.knee import describe
from paceline.telemetry.run import Run
from paceline.telemetry.words import flag, percent, target

_SOURCES = {"simulated": "simulated", "bench": "bench", "live": "live server"}
_NAMED = {"model": "Model", "url": "Server", "seed": "--seed", "cost_source": "Cost from"}
_SECTIONS = {"cost": "--cost", "drafting": "Drafts:", "cache_layout": "Cache:"}


def differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Each run's value, in words, under the name of whatever differs."""
    phrases = [str(run.about.get("workload", "")).split(", ") for run in runs]
    own = ([p for p in each if not all(p in other for other in phrases)] for each in phrases)
    inputs = [
        {"Workload": ", ".join(rest), **dict(_inputs(run))}
        for run, rest in zip(runs, own, strict=True)
    ]
    names = dict.fromkeys(name for each in inputs for name in each)
    rows = {name: [each.get(name) or "-" for each in inputs] for name in names}
    return {name: values for name, values in rows.items() if len(set(values)) > 1}


def _inputs(run: Run) -> Iterator[tuple[str, str]]:
    about = run.about
    yield "Source", _SOURCES.get(run.source or "", "")
    yield "Requests", f"{len(run.requests):,}"
    yield from ((label, _shown(about.get(name))) for name, label in _NAMED.items())
    for name, value in run.settings.items():
        is_time = name in ("ttft", "gap") and isinstance(value, int | float)
        yield flag(name), target(value) if is_time else _shown(value)
    if isinstance(engine := about.get("engine"), Mapping):
        yield from ((flag(name), _shown(value)) for name, value in engine.items())
    for name, limit in run.relaxed_targets.items():
        yield f"{flag(name)}, as relaxed", target(limit)
    yield "Budget", describe(run.goal) if run.has_budget else ""
    for name, label in _SECTIONS.items():
        if isinstance(section := about.get(name), Mapping):
            yield from ((f"{label} {key}", _shown(it or None)) for key, it in section.items())
    if isinstance(noise := about.get("noise"), int | float) and noise:
        yield "--noise", percent(noise)
    if taken := round(run.summary.cpu_taken or 0, 1):
        yield "CPU taken by others", f"about {taken:.0%}"


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
