"""Finds why each request missed.

A reason must explain the miss: without the time that it cost, the request would have been inside
the limit. So a wait of a millisecond for a seat is never blamed for a first token a second late.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from paceline.records import Limit
from paceline.scheduling import Work
from paceline.telemetry.diagnosis.case import Case
from paceline.telemetry.run import RequestRecord

NOTABLE_CPU_TAKEN = 0.2  # under this, a client or the server's own HTTP thread could be all of it

Reason = (
    Limit
    | Literal[
        "queue_full",
        "too_long",
        "failed",
        "contention",  # other processes had the CPU
        "own_work",  # it would have missed with the server to itself
        "long_gap",  # of a stream that shared its steps
        "load",  # it shared the server, and no one limit held it for long enough
    ]
)


class Miss(NamedTuple):
    """The limit that a request overran by the largest factor."""

    request: RequestRecord
    name: str  # "ttft", "gap", "mean_gap" or "latency"
    seconds: float
    limit: float


def by_reason(case: Case) -> dict[Reason, list[Miss]]:
    alone = _ran_alone(case.run.requests)
    found: defaultdict[Reason, list[Miss]] = defaultdict(list)
    for request in case.missed:
        times = case.goal.times(request)
        worst = max(times, key=lambda each: each[1] / each[2], default=("ttft", 0.0, math.inf))
        miss = Miss(request, *worst)
        found[_reason(case, miss, request.id in alone)].append(miss)
    return found


def seconds_held(miss: Miss) -> float:
    """Out of steps. A seat or the cache holds a request after its start only by preempting it."""
    request = miss.request
    is_admission = request.waited_for in ("seats", "memory") and not request.preemptions
    paused = 0 if is_admission else request.paused or 0
    return min(miss.seconds, paused + (0 if "gap" in miss.name else request.wait or 0))


def _reason(case: Case, miss: Miss, ran_alone: bool) -> Reason:
    request, taken = miss.request, case.summary.cpu_taken or 0
    match request.failure:
        case "queue_full" | "too_long":
            return request.failure
        case "error":
            return "failed"
        case "timeout" | "aborted":  # a symptom, whose cause the other requests show
            return (case.service.bound_by or "load") if case.served else "failed"
    if taken >= NOTABLE_CPU_TAKEN and miss.seconds * (1 - taken) <= miss.limit:
        return "contention"
    overrun = miss.seconds - miss.limit
    if request.loading >= overrun:
        return "loading"
    if _seconds_for_other_models(case, miss, ran_alone) >= overrun:
        return "other_model"
    is_explained_by_holding = seconds_held(miss) >= overrun
    if "gap" in miss.name:
        if request.preemptions and is_explained_by_holding:
            return "memory" if case.preempts_only_for_memory else request.waited_for or "memory"
        return "own_work" if ran_alone else "long_gap"
    if _seconds_alone(case, miss, None) > miss.limit:
        return "own_work"
    if _seconds_alone(case, miss, case.step_tokens) > miss.limit:
        return "step_budget"
    if request.waited_for not in (None, "loading", "other_model") and is_explained_by_holding:
        return request.waited_for
    return "own_work" if ran_alone and not (request.other_models or request.loading) else "load"


def _seconds_for_other_models(case: Case, miss: Miss, ran_alone: bool) -> float:
    """The part of the time that missed. A record has only the sum for the request's whole stay."""
    request = miss.request
    if "gap" not in miss.name:
        return request.other_models * miss.seconds / (request.latency or math.inf)
    # They are to blame only if its own model's steps were short enough.
    if not (ran_alone or case.policy == "deadline"):
        return 0.0
    own_step = case.decode_seconds(1) if case.cost else 0.0
    return min(request.other_models, miss.seconds - own_step)


def _seconds_alone(case: Case, miss: Miss, step_tokens: int | None) -> float:
    """What the step cost predicts for it on an idle server, though no more than it did take."""
    if not (cost := case.cost):
        return 0.0
    request = miss.request
    tokens = max(1, request.prompt_tokens - request.cached_tokens)
    reading = max(cost.weight_read, case.prompt_seconds(request))
    seconds = cost.overhead(request.cached_tokens) + reading
    if step_tokens:
        seconds += (tokens - 1) // step_tokens * cost.overhead(request.prompt_tokens // 2)
    if miss.name == "latency":
        context = request.prompt_tokens + request.output_tokens // 2
        steps = max(0, request.output_tokens - request.accepted_tokens - 1)
        seconds += steps * cost.seconds(Work().with_decodes(1, context))
    return min(seconds, request.inference or math.inf)


def _ran_alone(requests: Sequence[RequestRecord]) -> set[str]:
    """Those whose stay overlapped no other's. `requests` are in arrival order."""
    stays = [request for request in requests if request.ended_at > request.arrival]
    alone, busy_until = set(), -math.inf
    for index, request in enumerate(stays):
        following = stays[index + 1].arrival if index + 1 < len(stays) else math.inf
        if busy_until <= request.arrival and request.ended_at <= following:
            alone.add(request.id)
        busy_until = max(busy_until, request.ended_at)
    return alone
