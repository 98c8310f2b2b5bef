"""Writes the engine's output as a whole reply or as server-sent events."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from json.encoder import encode_basestring_ascii
from typing import Any, ClassVar

from paceline.engine.outputs import Choice, Completion, Delta, Event, FinishReason
from paceline.engine.submission import Submission
from paceline.models import Tokenizer
from paceline.protocols.openai import shapes
from paceline.protocols.openai.errors import describe
from paceline.protocols.openai.requests import GenerationRequest, StreamOptions
from paceline.protocols.wire import to_json
from paceline.records import Logprobs, Timing

_DONE = "data: [DONE]\n\n"
LEAST_LOGPROB = -9999.0  # JSON has no infinity

Scored = Iterable[tuple[int, Logprobs]]


class Reply(ABC):
    """The reply to one request, which goes to the engine as `submission`."""

    _WHOLE_OBJECT: ClassVar[str]
    _CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self, request: GenerationRequest, submission: Submission, name: str, tokenizer: Tokenizer
    ) -> None:
        self.id = submission.id
        self.submission = submission
        self._tokenizer = tokenizer
        options = request.stream_options or StreamOptions()
        self._with_usage = bool(options.include_usage)
        self._running_usage = self._with_usage and bool(options.continuous_usage_stats)
        self._sent_tokens = 0  # counted only for the running usage
        self._head = {
            "id": self.id,
            "object": self._CHUNK_OBJECT if request.stream else self._WHOLE_OBJECT,
            "created": int(time.time()),
            "model": name,
            "service_tier": "flex" if request.background else "default",
        }
        # By choice: the text around a token's own. Empty where chunks differ in more than that.
        self._templates: dict[int, list[str]] = {}
        self._characters: Counter[int] = Counter()  # by choice: in the tokens scored so far

    def whole(self, completion: Completion) -> dict[str, Any]:
        """The body of a reply that is not streamed."""
        choices = [self._choice(index, choice) for index, choice in enumerate(completion.choices)]
        timing = self._timing(completion.timing)
        return {**self._head, "choices": choices, "usage": _usage(completion), "timing": timing}

    def event(self, event: Event) -> str:
        """What a stream says of `event`."""
        if isinstance(event, Delta):
            template = self._templates.get(event.index)
            if template and event.logprobs is None and event.finish_reason is None:
                return encode_basestring_ascii(event.text).join(template)  # nearly every token
            return self._delta_event(event, first=template is None)
        if not isinstance(event, Completion):
            return f"data: {to_json(describe(event)[1])}\n\n{_DONE}"
        if not self._with_usage:
            return _DONE
        return self._chunk([], usage=_usage(event), timing=self._timing(event.timing)) + _DONE

    def _delta_event(self, delta: Delta, first: bool) -> str:
        if first:
            self._templates[delta.index] = self._template(delta.index)
        scored = [(delta.token, delta.logprobs)] if delta.logprobs else None
        choice = self._chunk_choice(delta.index, delta.text, scored, delta.finish_reason, first)
        if self._running_usage:
            self._sent_tokens += 1
            usage = _counts(self.submission.prompt_tokens, self._sent_tokens)
            return self._chunk([choice], usage=usage)
        if delta.timing is None or self._with_usage:
            return self._chunk([choice])
        # Clients that did not ask for usage read choices[0] of every chunk, so timing rides here.
        return self._chunk([choice], timing=self._timing(delta.timing))

    def _template(self, index: int) -> list[str]:
        if self._running_usage:
            return []
        gap = secrets.token_hex(16)
        plain = self._chunk([self._chunk_choice(index, gap, None, None, first=False)])
        return plain.split(f'"{gap}"')

    def _chunk(self, choices: list[Mapping[str, object]], **more: object) -> str:
        if self._with_usage:
            more.setdefault("usage", None)
        return f"data: {to_json({**self._head, 'choices': choices, **more})}\n\n"

    def _timing(self, timing: Timing) -> shapes.RequestTiming:
        return timing_object(timing, self.submission.received)

    @abstractmethod
    def _choice(self, index: int, choice: Choice) -> Mapping[str, object]: ...

    @abstractmethod
    def _chunk_choice(
        self, index: int, text: str, scored: Scored | None, ending: FinishReason | None, first: bool
    ) -> Mapping[str, object]: ...


class ChatReply(Reply):
    _WHOLE_OBJECT = "chat.completion"
    _CHUNK_OBJECT = "chat.completion.chunk"

    def _choice(self, index: int, choice: Choice) -> shapes.ChatChoice:
        return {
            "index": index,
            "message": {"role": "assistant", "content": choice.text},
            "logprobs": self._logprobs(_scored(choice)),
            "finish_reason": choice.finish_reason,
        }

    def _chunk_choice(
        self, index: int, text: str, scored: Scored | None, ending: FinishReason | None, first: bool
    ) -> shapes.ChatChunkChoice:
        # The role travels with the first token, so no load tool can time an empty chunk as one.
        return {
            "index": index,
            "delta": {"role": "assistant", "content": text} if first else {"content": text},
            "logprobs": self._logprobs(scored),
            "finish_reason": ending,
        }

    def _logprobs(self, scored: Scored | None) -> shapes.ChatLogprobs | None:
        if scored is None:
            return None
        content: list[shapes.ChosenLogprob] = []
        for token, logprobs in scored:
            top = [self._token(*alternative) for alternative in logprobs.top]
            content.append({**self._token(token, logprobs.chosen), "top_logprobs": top})
        return {"content": content}

    def _token(self, token: int, logprob: float) -> shapes.TokenLogprob:
        return {
            "token": self._tokenizer.token_text(token),
            "logprob": max(LEAST_LOGPROB, logprob),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


class CompletionReply(Reply):
    _WHOLE_OBJECT = _CHUNK_OBJECT = "text_completion"

    def _choice(self, index: int, choice: Choice) -> shapes.TextChoice:
        return self._chunk_choice(index, choice.text, _scored(choice), choice.finish_reason, True)

    def _chunk_choice(
        self, index: int, text: str, scored: Scored | None, ending: FinishReason | None, first: bool
    ) -> shapes.TextChoice:
        logprobs = None if scored is None else self._logprobs(index, scored)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": ending}

    def _logprobs(self, index: int, scored: Scored) -> shapes.TextLogprobs:
        columns = shapes.TextLogprobs(tokens=[], token_logprobs=[], top_logprobs=[], text_offset=[])
        for token, logprobs in scored:
            top: dict[str, float] = {}  # OpenAI lists the chosen token here too, likely or not
            for other, logprob in (*logprobs.top, (token, logprobs.chosen)):
                top.setdefault(self._tokenizer.token_text(other), max(LEAST_LOGPROB, logprob))
            text = self._tokenizer.token_text(token)
            columns["tokens"].append(text)
            columns["token_logprobs"].append(max(LEAST_LOGPROB, logprobs.chosen))
            columns["top_logprobs"].append(top)
            columns["text_offset"].append(self._characters[index])
            self._characters[index] += len(text)
        return columns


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
    }


def _scored(choice: Choice) -> Scored | None:
    return zip(choice.tokens, choice.logprobs, strict=True) if choice.logprobs else None


def _usage(completion: Completion) -> shapes.Usage:
    counts = _counts(completion.prompt_tokens, completion.output_tokens)
    return {**counts, "prompt_tokens_details": {"cached_tokens": completion.cached_tokens}}


def _counts(prompt_tokens: int, output_tokens: int) -> shapes.Usage:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": prompt_tokens + output_tokens,
    }
