"""Writes down what the scheduler did, in the same way for the simulator and the live server."""

from collections import Counter
from typing import Any

from paceline.scheduling import Load, PlannedStep, Request, is_decode
from paceline.telemetry.run import StepRecord
from paceline.telemetry.summary import to_nanosecond


def request_outcome(request: Request) -> dict[str, Any]:
    """The fields of a `RequestRecord` that the scheduler knows once a request has finished."""
    account, first = request.account, request.sequences[0]

    def since_arrival(moment: float | None) -> float:
        assert moment is not None
        return to_nanosecond(moment - request.arrival)

    outcome = {
        "wait": since_arrival(account.started_at),
        "ttft": since_arrival(account.ended_at if request.is_decision else account.first_token_at),
        "latency": since_arrival(account.ended_at),
        "inference": to_nanosecond(account.prefill_seconds + account.decode_seconds),
        "paused": account.paused_seconds,
        "other_models": round(account.other_models_seconds, 6),
        "loading": round(account.load_seconds, 6),
        "waited_for": account.waited_for,
        "preemptions": account.preemptions,
        "cached_tokens": account.cached_tokens,
        "drafted_tokens": account.drafted_tokens,
        "accepted_tokens": account.accepted_tokens,
    }
    if (gaps := first.output_tokens - 1) > 0:  # the first of several choices stands for them all
        answering = since_arrival(first.last_token_at) - since_arrival(account.first_token_at)
        mean_gap, max_gap = to_nanosecond(answering) / gaps, account.max_gap
        return outcome | {"mean_gap": round(mean_gap, 6), "max_gap": round(max_gap, 6)}
    return outcome


def failed_outcome(request: Request) -> dict[str, Any]:
    """The same for one that failed, or whose client left: its times as far as it got."""
    account = request.account
    moments = {
        "wait": account.started_at,
        "ttft": account.first_token_at,
        "ended_after": account.ended_at,
    }
    times = {name: to_nanosecond(at - request.arrival) for name, at in moments.items() if at}
    return {"failure": "aborted" if request.outcome == "aborted" else "error", **times}


def step_record(
    step: PlannedStep, start: float, end: float, ended: list[Request], load: Load
) -> StepRecord:
    """A request with several sequences in the step is named once."""
    prefill: Counter[str] = Counter()
    decode: dict[str, None] = {}
    drafts: dict[str, tuple[int, int]] = {}
    for sequence, row in zip(step.sequences, step.rows, strict=True):
        if row.drafts:
            drafted, accepted = drafts.get(sequence.request.id, (0, 0))
            accepted += step.accepted[sequence]
            drafts[sequence.request.id] = drafted + len(row.drafts), accepted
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
        no_room=step.no_room if step.held_by == "memory" else None,
        left_out={request.id: why for request, why in step.left_out.items()},
        drafts=drafts,
        draft_seconds=round(step.draft_seconds, 6),
    )
