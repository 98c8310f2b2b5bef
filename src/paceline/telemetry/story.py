"""One request's life in a few sentences."""

from collections.abc import Iterator, Sequence

from paceline.records import Limit, Timing
from paceline.telemetry.history import Recalled, Standing
from paceline.telemetry.reasons import why_left_out, why_still_queued
from paceline.telemetry.words import plural, seconds

_MOST_NAMED = 5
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


def story(recalled: Recalled, is_loaded: bool) -> str:
    """`is_loaded` is whether its model is in memory now."""
    if isinstance(recalled.state, Timing):
        return " ".join(_how_it_went(recalled, recalled.state))
    return " ".join(_where_it_stands(recalled, recalled.state, is_loaded))


def _where_it_stands(recalled: Recalled, now: Standing, is_loaded: bool) -> Iterator[str]:
    request, why = recalled.record, _why_not_running(recalled, now, is_loaded)
    if now.is_answered:
        yield "It has its answer, but must stay until its batch ends (--policy static)."
    elif request.wait is None:
        yield f"It is still waiting, after {seconds(now.age)}, because {why}."
        if now.ahead:
            yield f"The queue also has {plural(now.ahead, 'request')} that came before it."
    else:
        doing = "reading its prompt" if request.ttft is None else "answering"
        yield f"It waited {seconds(request.wait)}, and is still {doing}."
        if why:
            yield f"It is paused, because {why}."
    yield from _passers(recalled.passed_by)


def _why_not_running(recalled: Recalled, now: Standing, is_loaded: bool) -> str | None:
    request, step = recalled.record, now.latest_step
    if not now.has_seat:
        return why_still_queued(step, now.settings, is_loaded)
    if step and step.left_out and request.id in step.left_out:
        return why_left_out(step.left_out[request.id], now.settings)
    return "its first step has not ended" if request.wait is None else None


def _passers(ids: Sequence[str]) -> Iterator[str]:
    if ids:
        rest = f" and {len(ids) - _MOST_NAMED:,} more" * (len(ids) > _MOST_NAMED)
        names = ", ".join(ids[:_MOST_NAMED]) + rest
        yield f"{plural(len(ids), 'request')} that came later passed it: {names}."


def _how_it_went(recalled: Recalled, timing: Timing) -> Iterator[str]:
    def took(ms: float) -> str:
        return seconds(round(ms / 1000, 6))

    request = recalled.record
    yield f"It waited {took(timing.queue_ms)} in the queue."
    yield from _passers(recalled.passed_by)
    if timing.prefill_ms:
        cached = f", {request.cached_tokens:,} of them cached," * bool(request.cached_tokens)
        prompt = plural(request.prompt_tokens, "token")
        yield f"Its prompt of {prompt}{cached} took {took(timing.prefill_ms)}."
    if timing.decode_ms:
        company = max((len(s.decode) + len(s.prefill) - 1 for s in recalled.steps), default=0)
        beside = f", beside up to {plural(company, 'other request')}" * bool(company)
        answer = plural(request.output_tokens, "token")
        yield f"Its answer of {answer} took {took(timing.decode_ms)}{beside}."
    if timing.drafted_tokens:
        drafted = plural(timing.drafted_tokens, "draft token")
        yield f"It verified {drafted}, with {timing.accepted_tokens:,} accepted."
    if timing.paused_ms:
        yield f"It was left out of steps for {took(timing.paused_ms)}."
    if timing.load_ms:
        yield f"For {took(timing.load_ms)} of its waits, its model was not in memory."
    if timing.other_models_ms:
        yield f"For {took(timing.other_models_ms)} of its waits, other models had the threads."
    if timing.preemptions:
        times = "once" if timing.preemptions == 1 else f"{timing.preemptions} times"
        yield f"It was preempted {times}, and had to redo work."
    if timing.waited_for:
        yield f"What held it longest: {_HELD[timing.waited_for]}."
    yield _ENDINGS[request.failure].format(took(timing.total_ms))
