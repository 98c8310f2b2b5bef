"""Writes the engine's output as a whole reply or as server-sent events."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from json.encoder import encode_basestring_ascii
from typing import Any, ClassVar

from paceline.engine.inputs.submission import Submission
from paceline.engine.outputs import Choice, Completion, Delta, Event
from paceline.models import Tokenizer
from paceline.protocols.openai import shapes
from paceline.protocols.openai.errors import describe
from paceline.protocols.openai.requests import GenerationRequest
from paceline.protocols.wire import to_json
from paceline.records import Logprobs, Timing

_DONE = "data: [DONE]\n\n"
LEAST_LOGPROB = -9999.0  # JSON has no infinity

Scored = Iterable[tuple[int, Logprobs]]


class OpenAIReply(ABC):
    """The reply to one request, which goes to the engine as `submission`."""

    _WHOLE_OBJECT: ClassVar[str]
    _CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self, request: GenerationRequest, submission: Submission, name: str, tokenizer: Tokenizer
    ) -> None:
        self.id = submission.id
        self.submission = submission
        self._tokenizer = tokenizer
        self._prompt_tokens = submission.prompt_tokens
        options = request.stream_options
        self._with_usage = bool(options and options.include_usage)
        self._running_usage = self._with_usage and bool(options and options.continuous_usage_stats)
        self._sent_tokens = 0  # all of them, where the usage is running
        self._templated = not self._running_usage  # whether chunks differ only in their text
        self._head = {
            "id": self.id,
            "object": self._CHUNK_OBJECT if request.stream else self._WHOLE_OBJECT,
            "created": int(time.time()),
            "model": name,
            "service_tier": "flex" if request.background else "default",
        }
        self._templates: dict[int, list[str]] = {}  # by choice: the text around a token's own

    def whole(self, completion: Completion) -> dict[str, Any]:
        """The body of a reply that is not streamed."""
        choices = [self._choice(index, choice) for index, choice in enumerate(completion.choices)]
        usage, timing = self._usage(completion), self._timing(completion.timing)
        return {**self._head, "choices": choices, "usage": usage, "timing": timing}

    def event(self, event: Event) -> str:
        """What a stream says of `event`."""
        if isinstance(event, Delta):
            template = self._templates.get(event.index)
            more = event.logprobs or event.finish_reason or event.reasoning or event.tool_calls
            if template and not more:
                return encode_basestring_ascii(event.text).join(template)  # nearly every token
            return self._delta_event(event, first=template is None)
        if not isinstance(event, Completion):
            return f"data: {to_json(describe(event)[1])}\n\n{_DONE}"
        if not self._with_usage:
            return _DONE
        return self._chunk([], usage=self._usage(event), timing=self._timing(event.timing)) + _DONE

    def _delta_event(self, delta: Delta, first: bool) -> str:
        if first:
            self._templates[delta.index] = self._template(delta.index)
        choice = self._chunk_choice(delta, first)
        self._sent_tokens += 1
        if delta.timing is None or self._with_usage:
            return self._chunk([choice])
        # Clients that did not ask for usage read choices[0] of every chunk, so timing rides here.
        return self._chunk([choice], timing=self._timing(delta.timing))

    def _template(self, index: int) -> list[str]:
        if not self._templated:
            return []
        gap = secrets.token_hex(16)
        plain = self._chunk([self._chunk_choice(Delta(index, 0, gap, None), first=False)])
        return plain.split(f'"{gap}"')

    def _chunk(self, choices: list[Mapping[str, object]], **more: object) -> str:
        if self._with_usage and "usage" not in more:
            more["usage"] = self._counts(self._sent_tokens) if self._running_usage else None
        return f"data: {to_json({**self._head, 'choices': choices, **more})}\n\n"

    def _usage(self, completion: Completion) -> shapes.Usage:
        return {
            **self._counts(completion.output_tokens),
            "prompt_tokens_details": {"cached_tokens": completion.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
        }

    def _counts(self, output_tokens: int) -> shapes.Usage:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": self._prompt_tokens + output_tokens,
        }

    def _timing(self, timing: Timing) -> shapes.RequestTiming:
        return timing_object(timing, self.submission.received)

    @abstractmethod
    def _choice(self, index: int, choice: Choice) -> Mapping[str, object]: ...

    @abstractmethod
    def _chunk_choice(self, delta: Delta, first: bool) -> Mapping[str, object]: ...


def timing_object(timing: Timing, received: float) -> shapes.RequestTiming:
    """The engine's account, with the time since it closed added to `other_ms`."""
    total_ms = round((time.monotonic() - received) * 1000, 3)
    parts = (timing.queue_ms, timing.prefill_ms, timing.decode_ms, timing.paused_ms)
    queue_ms, prefill_ms, decode_ms, paused_ms = (round(part, 3) for part in parts)
    return {
        "queue_ms": queue_ms,
        "prefill_ms": prefill_ms,
        "decode_ms": decode_ms,
        "paused_ms": paused_ms,
        "other_ms": round(total_ms - queue_ms - prefill_ms - decode_ms - paused_ms, 3),
        "total_ms": total_ms,
        "ttft_ms": None if timing.ttft_ms is None else round(timing.ttft_ms, 3),
        "preemptions": timing.preemptions,
        "waited_for": timing.waited_for,
        "drafted_tokens": timing.drafted_tokens,
        "accepted_tokens": timing.accepted_tokens,
        "other_models_ms": round(timing.other_models_ms, 3),
        "load_ms": round(timing.load_ms, 3),
    }


def scored(part: Choice | Delta) -> Scored | None:
    """Its tokens with their logprobs, if those were asked for."""
    if isinstance(part, Delta):
        return [(part.token, part.logprobs)] if part.logprobs else None
    return zip(part.tokens, part.logprobs, strict=True) if part.logprobs else None


def chosen_logprobs(tokens: Scored, tokenizer: Tokenizer) -> list[shapes.ChosenLogprob]:
    """As chat and Responses list them."""

    def entry(token: int, logprob: float) -> shapes.TokenLogprob:
        return {
            "token": tokenizer.token_text(token),
            "logprob": max(LEAST_LOGPROB, logprob),
            "bytes": list(tokenizer.token_bytes(token)),
        }

    return [
        {**entry(token, logprobs.chosen), "top_logprobs": [entry(*other) for other in logprobs.top]}
        for token, logprobs in tokens
    ]
