"""An A/B comparison of run files, as plain text."""

from collections.abc import Sequence

from paceline.capacity.analysis.compare import Change, compare
from paceline.capacity.reports.knee_report import knee_report
from paceline.capacity.reports.report import report
from paceline.capacity.reports.text import Cells, paragraph, side_by_side
from paceline.telemetry.findings import diagnosis_of, warnings
from paceline.telemetry.run import Run

_MARKS = {"same": "same", "better": "better", "worse": "worse", "noise": "~", "unsettled": "?"}
_KEY = {
    "noise": "~ marks a difference within the noise.",
    "unsettled": "? marks one that these runs are too short to settle.",
}
_WIDEST_CELL = 24  # a longer value gets a line of its own


def report_on(runs: Sequence[Run], names: Sequence[str]) -> str:
    """Several runs are compared. One alone gets the report that it had when it was made."""
    if len(runs) > 1:
        return comparison(runs, names)
    return knee_report(runs[0]) if runs[0].knee else report(runs, {})


def comparison(runs: Sequence[Run], names: Sequence[str]) -> str:
    """Each run against the first. `names` head the columns."""
    compared = compare(runs)
    rows: list[Cells] = [["", *names]]
    rows += [[each.label, *map(_cell, each.texts, each.changes)] for each in compared.figures]
    given = compared.differences
    long = {label: it for label, it in given.items() if max(map(len, it)) > _WIDEST_CELL}
    short = [[label, *values] for label, values in given.items() if label not in long]
    rows += [[], ["What differs"], *short] if short else []
    lines = [
        paragraph(f"{label} of {name}: {value}")
        for label, values in long.items()
        for name, value in zip(names, values, strict=True)
    ]
    verdicts = {change.verdict for each in compared.figures for change in each.changes if change}
    notes = [f"Changes are against {names[0]}.", *compared.notes]
    notes += [text for verdict, text in _KEY.items() if verdict in verdicts]
    findings = [
        paragraph(" ".join([f"{name}:", found.text, *warnings(run)]))
        for name, run in zip(names, runs, strict=True)
        if (found := diagnosis_of(run))
    ]
    parts = [*side_by_side(rows), "\n".join(lines), paragraph(" ".join(notes)), *findings]
    return "\n\n".join(filter(None, parts))


def _cell(text: str, change: Change | None) -> str:
    return f"{text} {change.text:>9} {_MARKS[change.verdict]:<6}" if change else text
