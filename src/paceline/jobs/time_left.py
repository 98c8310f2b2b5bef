"""How long a job has still to run.

Rows end in waves, so when the first one does, dozens are nearly done. Counting only the finished
ones would then make the time left dozens of times too long.
"""

from typing import NamedTuple

from paceline.jobs.results import ResultCounts

# Where the open rows cannot be seen, as on Ray, this many must be done for waves to matter little.
_UNSEEN_SHARE = 0.2
_UNSEEN_ROWS = 512
_MOST_OF_AN_OPEN_ROW = 0.9  # one that outlasts the finished rows still has something to do


class Underway(NamedTuple):
    """What an engine that has only this job is doing."""

    open_rows: int
    computed_tokens: int  # read or written, for open and finished rows alike


def seconds_left(
    total: int, before: ResultCounts, now: ResultCounts, underway: Underway | None, seconds: float
) -> float | None:
    """After `seconds` of a run that began with `before`. None while there is no telling."""
    answered = now.completed - before.completed  # a row that fails takes no time
    if not answered:
        return None
    begun = 0.0  # the work done on open rows, in rows
    if underway:
        tokens_each = max(_computed(now) - _computed(before), 1) / answered
        begun = underway.computed_tokens / tokens_each - answered
        begun = min(max(begun, 0), _MOST_OF_AN_OPEN_ROW * underway.open_rows)
    elif answered < min(_UNSEEN_SHARE * (total - before.done), _UNSEEN_ROWS):
        return None
    return (total - now.done - begun) * seconds / (answered + begun)


def _computed(counts: ResultCounts) -> int:
    return counts.input_tokens - counts.cached_tokens + counts.output_tokens
