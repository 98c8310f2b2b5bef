"""What the page needs to show some runs: their files, and what is worked out from them here."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.capacity.analysis.compare import compare
from paceline.errors import PacelineError
from paceline.telemetry.run import Run, run_lines


@dataclass(frozen=True)
class Shown:
    name: str
    run: Run
    findings: Sequence[tuple[str, str]] = ()  # a knee search's conclusions, each with its label


def report_json(shown: Sequence[Shown]) -> str:
    entries = ", ".join(map(_entry, shown))
    comparison = compare([each.run for each in shown]) if len(shown) > 1 else None
    return f'{{"runs": [{entries}], "comparison": {json.dumps(comparison, default=vars)}}}'


def _entry(shown: Shown) -> str:
    try:
        run = "".join(run_lines(shown.run))
    except ValueError:
        raise PacelineError(f"{shown.name} has NaN or Infinity in place of a number") from None
    name, findings = json.dumps(shown.name), json.dumps(shown.findings)
    return f'{{"name": {name}, "findings": {findings}, "run": {run}}}'
