"""Writes down what the scheduler did, in the same way for the simulator and the live server."""

from collections import Counter
from typing import Any

from paceline.scheduling import Load, PlannedStep, Request, is_decode
from paceline.telemetry.run import StepRecord
from paceline.telemetry.summary import to_nanosecond


def question_tokens(request: Request) -> tuple[int, ...]:
    """Empty unless it is a decision. Branches with no prompt before them are a list of prompts."""
    return tuple(map(len, request.branches)) if len(request.prompt) else ()


def request_outcome(request: Request) -> dict[str, Any]:
    """The fields of a `RequestRecord` that the scheduler knows once a request has finished."""

    def since_arrival(moment: float | None) -> float:
        assert moment is not None
        return to_nanosecond(moment - request.arrival)

    # A decision is answered by its last question, not its first.
    answered_at = request.ended_at if question_tokens(request) else request.first_token_at
    return {
        "wait": since_arrival(request.started_at),
        "ttft": since_arrival(answered_at),
        "latency": since_arrival(request.ended_at),
        "inference": to_nanosecond(request.prefill_seconds + request.decode_seconds),
        "paused": request.paused_seconds,
        "waited_for": request.waited_for,
        "preemptions": request.preemptions,
        "cached_tokens": request.cached_tokens,
    }


def step_record(
    step: PlannedStep, start: float, end: float, ended: list[Request], load: Load
) -> StepRecord:
    """A request with several sequences in the step is named once."""
    prefill: Counter[str] = Counter()
    decode: dict[str, None] = {}
    for sequence, row in zip(step.sequences, step.rows, strict=True):
        if is_decode(row):
            decode[sequence.request.id] = None
        else:
            prefill[sequence.request.id] += row.count
    return StepRecord(
        start=start,
        end=end,
        prefill=dict(prefill),
        decode=list(decode),
        preempted=list({sequence.request.id: None for sequence in step.preempted}),
        finished=[request.id for request in ended],
        kv_tokens=load.kv_tokens,
        running=load.running,
        waiting=load.waiting,
        held_by=step.held_by,
    )
