"""What the page needs to show some runs: their files, and what is worked out from them here."""

import json
from collections.abc import Sequence

from paceline.capacity.analysis.compare import compare
from paceline.capacity.analysis.knee import describe
from paceline.capacity.reports.knee_report import conclusions
from paceline.errors import PacelineError
from paceline.telemetry.run import Run, run_lines


def report_json(runs: Sequence[Run], names: Sequence[str]) -> str:
    entries = ", ".join(map(_entry, runs, names))
    comparison = compare(runs) if len(runs) > 1 else None
    return f'{{"runs": [{entries}], "comparison": {json.dumps(comparison, default=vars)}}}'


def _entry(run: Run, name: str) -> str:
    try:
        text = "".join(run_lines(run))
    except ValueError:
        raise PacelineError(f"{name} has NaN or Infinity in place of a number") from None
    knee = run.knee
    findings = [("Budget", describe(knee.budget)), *conclusions(run, knee)] if knee else []
    return f'{{"name": {json.dumps(name)}, "findings": {json.dumps(findings)}, "run": {text}}}'
