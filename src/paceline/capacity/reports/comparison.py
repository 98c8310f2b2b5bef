"""An A/B comparison of run files, as plain text."""

from collections.abc import Sequence

from paceline.capacity.analysis.compare import FEWEST_REQUESTS, Change, Figure, compare
from paceline.capacity.reports.knee_report import knee_report
from paceline.capacity.reports.report import report
from paceline.capacity.reports.text import Cells, count, paragraph, side_by_side
from paceline.telemetry.run import Run
from paceline.telemetry.words import figure, flag, percent, seconds

_UNITS = {"seconds": seconds, "rate": figure, "share": percent}
_MARKS = {"better": "better", "worse": "worse", "noise": "~", "too_few": "?"}


def report_on(runs: Sequence[Run], names: Sequence[str]) -> str:
    """Several runs are compared. One alone gets the report that it had when it was made."""
    if len(runs) > 1:
        return comparison(runs, names)
    return knee_report(runs[0]) if runs[0].knee else report(runs, {})


def comparison(runs: Sequence[Run], names: Sequence[str]) -> str:
    """Each run against the first. `names` head the columns."""
    compared = compare(runs)
    rows: list[Cells] = [["", *names], ["Source", *(r.source or "-" for r in runs)]]
    rows += [
        [flag(name), *("-" if v is None else str(v) for v in values)]
        for name, values in compared.settings.items()
    ]
    rows += [["Requests", *(count(len(run.requests)) for run in runs)], []]
    rows += [[each.label, *_cells(each)] for each in compared.figures]
    verdicts = {c.verdict for each in compared.figures for c in each.changes if c}
    notes = [f"Changes are against {names[0]}."]
    if "noise" in verdicts:
        notes.append("~ marks a difference within the noise.")
    if "too_few" in verdicts:
        notes.append(f"? marks one that under {FEWEST_REQUESTS} requests cannot settle.")
    if not compared.same_requests:
        notes.append("The runs had different requests, which may explain a difference.")
    diagnoses = [
        f"{name}: {run.summary.diagnosis.text}"
        for name, run in zip(names, runs, strict=True)
        if run.summary.diagnosis
    ]
    return "\n\n".join([*side_by_side(rows), *map(paragraph, [" ".join(notes), *diagnoses])])


def _cells(row: Figure) -> list[str]:
    return [
        "-" if value is None else _UNITS[row.unit](value) + _against(row.values[0], change)
        for value, change in zip(row.values, row.changes, strict=True)
    ]


def _against(first: float | None, change: Change | None) -> str:
    if change is None:
        return ""
    share = f"{change.difference / first:+.0%}" if first else ""
    return f" {share:>6} {_MARKS[change.verdict]:<6}"
