"""Options as they were typed, where each may have several values."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.errors import PacelineError
from paceline.telemetry.words import flag

Typed = Mapping[str, Sequence[str] | bool | None]


@dataclass(frozen=True)
class TrafficOptions:
    workload: str | None  # a file or a URL
    prompts: Path | None
    api_key: str | None
    typed: Typed  # the fields of a `Traffic`, the scales and the seed


def combinations(typed: Typed) -> list[dict[str, Any]]:
    """Every way to take one value of each option that was given, repeated or with commas."""
    choices = {
        name: dict.fromkeys(value.strip() for value in ",".join(values).split(","))
        if isinstance(values, Sequence)
        else [values]
        for name, values in typed.items()
        if values not in (None, [])
    }
    return [dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())]


def one_of_each(typed: Typed) -> dict[str, Any]:
    """The options that were given, for a command that takes one value of each."""
    first, *others = combinations(typed)
    for name in first:
        if any(other[name] != first[name] for other in others):
            raise PacelineError(f"{flag(name)} takes one value here")
    return first
