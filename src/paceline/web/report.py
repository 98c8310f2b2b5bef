"""What the page needs to show some runs: their files, and what is worked out from them here."""

import json
from collections.abc import Sequence

from paceline.capacity.analysis.compare import compare
from paceline.capacity.reports.knee_report import search_findings
from paceline.errors import PacelineError
from paceline.telemetry.findings import with_findings
from paceline.telemetry.run import Run


def report_json(runs: Sequence[Run], names: Sequence[str]) -> str:
    entries = ", ".join(map(_entry, runs, names))
    comparison = compare(runs) if len(runs) > 1 else None
    return f'{{"runs": [{entries}], "comparison": {json.dumps(comparison, default=vars)}}}'


def _entry(run: Run, name: str) -> str:
    try:
        text = with_findings(run, search=run.knee and search_findings(run, run.knee))
    except ValueError:
        raise PacelineError(f"{name} has NaN or Infinity in place of a number") from None
    return f'{{"name": {json.dumps(name)}, "run": {text}}}'
