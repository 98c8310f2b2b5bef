"""One request's life in a few sentences."""

from collections.abc import Iterator, Sequence

from paceline.records import Limit, Timing
from paceline.telemetry.run import RequestRecord, StepRecord
from paceline.telemetry.words import figure, seconds

_HELD: dict[Limit, str] = {
    "seats": "every seat was taken (--max-num-seqs)",
    "memory": "the cache was full (--kv-cache-tokens)",
    "step_budget": "steps were full (--max-num-batched-tokens)",
    "policy": "the policy put other work first",
    "other_model": "another model had the threads",
    "loading": "its model was waiting for memory, or loading (--max-memory)",
}
_ENDINGS = {
    None: "It finished after {}.",
    "aborted": "Its client left after {}.",
    "error": "It failed after {}.",
}


def story(request: RequestRecord, timing: Timing | None, steps: Sequence[StepRecord]) -> str:
    """`timing` is None while the request is open. `steps` are those that it was in."""
    if timing is None:
        if request.wait is None:
            return "It is still waiting for its first step."
        doing = "reading its prompt" if request.ttft is None else "answering"
        return f"It waited {seconds(request.wait)}, and is still {doing}."
    return " ".join(_sentences(request, timing, steps))


def _sentences(
    request: RequestRecord, timing: Timing, steps: Sequence[StepRecord]
) -> Iterator[str]:
    def took(ms: float) -> str:
        return seconds(round(ms / 1000, 6))

    yield f"It waited {took(timing.queue_ms)} in the queue."
    if timing.prefill_ms:
        cached = f", {request.cached_tokens:,} of them cached," * bool(request.cached_tokens)
        yield f"Its {request.prompt_tokens:,} prompt tokens{cached} took {took(timing.prefill_ms)}."
    if timing.decode_ms:
        company = [len(step.decode) + len(step.prefill) - 1 for step in steps]
        others = sum(company) / len(company) if company else 0
        beside = f", beside {figure(others)} other requests on average" * bool(others)
        yield f"Its {request.output_tokens:,} answer tokens took {took(timing.decode_ms)}{beside}."
    if timing.drafted_tokens:
        accepted, drafted = timing.accepted_tokens, timing.drafted_tokens
        yield f"Drafts saved it steps for {accepted:,} of the {drafted:,} tokens that they guessed."
    if timing.paused_ms:
        yield f"It was left out of steps for {took(timing.paused_ms)}."
    if timing.preemptions:
        times = "once" if timing.preemptions == 1 else f"{timing.preemptions} times"
        yield f"It was preempted {times}, and had to redo work."
    if timing.waited_for:
        yield f"What held it longest: {_HELD[timing.waited_for]}."
    yield _ENDINGS[request.failure].format(took(timing.total_ms))
