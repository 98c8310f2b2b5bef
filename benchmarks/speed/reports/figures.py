"""Adds up the speed benchmark's turns to a speed for each figure and engine."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

VERSION = 2
_QUIET_CPUS = 0.1

Result = Mapping[str, Any]  # as --json saves it
TurnRecord = Mapping[str, Any]  # as `runs.run` returns it


@dataclass(frozen=True)
class Entry:
    """One engine's part in one figure. Its name says what it is: `llama.cpp Q4_K_M+model`."""

    figure: str
    engine: str
    turns: list[TurnRecord]

    @property
    def ours(self) -> bool:
        return self.turns[0]["ours"]

    @property
    def bits(self) -> str | None:
        found = re.search(r"\b(?:int|I?Q|MXFP)(\d)", self.engine)
        return found[1] if found else None

    @property
    def without_drafts(self) -> str:
        return self.engine.partition("+")[0]

    @property
    def drafts(self) -> bool:
        return self.engine != self.without_drafts

    @property
    def speeds(self) -> list[float]:
        """Tokens per second in each run."""
        runs: dict[int, list[tuple[int, float]]] = {}
        for turn in self.turns:
            runs.setdefault(turn["run"], []).append(turn["figures"][self.figure])
        totals = [map(sum, zip(*parts, strict=True)) for parts in runs.values()]
        return [tokens / seconds if tokens else 0 for tokens, seconds in totals]

    @property
    def speed(self) -> float:
        return median(self.speeds)


Entries = dict[str, list[Entry]]  # by figure


def load(path: Path) -> Result:
    try:
        result = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RuntimeError(f"cannot read {path}: {error}") from None
    if not isinstance(result, dict) or result.get("version") != VERSION or "turns" not in result:
        raise RuntimeError(f"{path} was not saved by this version's --json")
    return result


def by_figure(result: Result) -> Entries:
    """Ours come first."""
    turns: dict[str, dict[str, list[TurnRecord]]] = {}
    for turn in sorted(result["turns"], key=lambda turn: not turn["ours"]):
        for figure in turn["figures"]:
            turns.setdefault(figure, {}).setdefault(turn["engine"], []).append(turn)
    return {
        figure: [Entry(figure, *item) for item in by_engine.items()]
        for figure, by_engine in turns.items()
    }


def shown(entries: Entries) -> Entries:
    """Without the side checks, which no peer runs."""
    return {figure: its for figure, its in entries.items() if not its[0].turns[0]["varies"]}


def fastest(entries: Iterable[Entry]) -> Entry | None:
    return max(entries, key=lambda entry: entry.speed, default=None)


def was_quiet(turn: TurnRecord) -> bool:
    return turn["others_cpus"] <= _QUIET_CPUS


def rate(speed: float) -> str:
    return f"{speed:,.0f}" if speed >= 100 else f"{speed:.1f}"
