"""Why a step left requests waiting, in words. The scheduler recorded each reason as it planned.

A reason is a clause that can follow "because". The player, the live view and a request's story
all show these.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from paceline.records import Absence
from paceline.telemetry.run import Run, StepRecord

_STEP_BUDGET = "others took all of the step's tokens"
_BATCH_IS_CLOSED = "a static batch admits nobody until all of it has finished"
_STEP_IS_SHORT = "the step is kept short, and goes to more urgent work"
_QUEUED_BY_POLICY = {
    "static": _BATCH_IS_CLOSED,
    "waiting-ratio": "streams pause for newcomers only when enough wait, or after a while",
    "deadline": _STEP_IS_SHORT,
}
_LEFT_OUT_BY_POLICY = {
    "waiting-ratio": "this policy never mixes prefill with decode",
    "deadline": _STEP_IS_SHORT,
}
_LEFT_OUT: dict[Absence, str] = {
    "step_budget": _STEP_BUDGET,
    "shared_prefix": "another request is computing the same start of a prompt",
    "grammar": "the tokens that the grammar allows are not worked out yet",
}
_OTHER_WORK_FIRST = "the policy put other work first"


class Reasons(NamedTuple):
    """Those of the step at index `since`, and of every step until the next `Reasons`."""

    since: int
    queued: str | None
    left_out: dict[Absence, str]


def step_reasons(run: Run) -> list[Reasons]:
    """Only the changes are listed, since a long run repeats a reason for thousands of steps."""
    changes: list[Reasons] = []
    for index, step in enumerate(run.steps or ()):
        absences = set(step.left_out.values()) if step.left_out else ()
        left_out = {each: why_left_out(each, run.settings) for each in sorted(absences)}
        reasons = Reasons(index, why_queued(step, run.settings), left_out)
        if not changes or changes[-1][1:] != reasons[1:]:
            changes.append(reasons)
    return changes


def why_queued(step: StepRecord, settings: Mapping[str, Any]) -> str | None:
    """Why those without a seat were not let in, or None if nobody was kept out."""
    policy = str(settings.get("policy"))
    match step.held_by:
        case "seats":
            return _no_seat(step, settings.get("max_num_seqs"))
        case "memory":
            return _no_room(step, policy)
        case "step_budget":
            return _STEP_BUDGET
        case "policy":
            return _QUEUED_BY_POLICY.get(policy, _OTHER_WORK_FIRST)
        case "loading":
            return "the model admits nobody while it makes room for another (--max-memory)"
    return None


def why_still_queued(
    latest: StepRecord | None, settings: Mapping[str, Any], is_loaded: bool
) -> str:
    """The same for a live server just now, whose `latest` step may have kept nobody out."""
    if not is_loaded:
        return "the model is loading, or waiting for memory (--max-memory)"
    return (latest and why_queued(latest, settings)) or "the step in progress has not ended"


def why_left_out(absence: Absence, settings: Mapping[str, Any]) -> str:
    by_policy = _LEFT_OUT_BY_POLICY.get(str(settings.get("policy")), _OTHER_WORK_FIRST)
    return _LEFT_OUT.get(absence, by_policy)


def _no_seat(step: StepRecord, seats: int | None) -> str:
    if seats == 1:
        return "the only seat is taken"
    taken = f"all {seats:,} seats are taken" if seats else "every seat is taken"
    if step.left_out or (step.left_out is None and _has_idle_seats(step)):
        return f"{taken}, though not all by requests in this step"
    return taken


def _has_idle_seats(step: StepRecord) -> bool:
    return (step.running or 0) > len(step.prefill) + len(step.decode)


def _no_room(step: StepRecord, policy: str) -> str:
    if first := step.no_room:
        who = f"{first.id}, which was preempted," if first.was_preempted else first.id
        needs = f"needs {first.needs_tokens:,} tokens of cache, with {first.free_tokens:,} free"
        return f"{who} is first in line and {needs}"
    if policy == "waiting-ratio":
        return "the cache cannot reserve room for the next prompt and its answer"
    return "the first in line needs more of the cache than is free"
