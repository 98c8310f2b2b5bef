"""From a request's body to its reply-to-be, which is written whole or as lines of JSON."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from pydantic_core import from_json

from paceline.engine.engine import Engine
from paceline.engine.inputs.submission import Submission
from paceline.engine.outputs import Choice, Completion, Delta, Event, ToolCall
from paceline.protocols.ollama import shapes
from paceline.protocols.ollama.errors import describe
from paceline.protocols.ollama.requests import (
    OllamaChatRequest,
    OllamaEmbeddingsRequest,
    OllamaEmbedRequest,
    OllamaGenerateRequest,
)
from paceline.protocols.openai.endpoints import served_name
from paceline.protocols.openai.replies import chosen_logprobs, scored, timing_object
from paceline.protocols.wire import to_json


def line(document: object) -> str:
    return to_json(document) + "\n"


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class _GenerationReply(ABC):
    def __init__(
        self, request: OllamaChatRequest | OllamaGenerateRequest, engine: Engine, received: float
    ) -> None:
        self.submission = request.submission(engine, _new_id(), received)
        self._model = _name(engine, request.model)
        self._only_loads = request.only_loads
        self._tokenizer = engine.model.tokenizer

    def whole(self, completion: Completion) -> dict[str, Any]:
        """The body of a reply that is not streamed."""
        if self._only_loads:
            loaded = {"done": True, "done_reason": "load"}
            return self._said() | loaded | _durations(self.submission, completion)
        (choice,) = completion.choices
        said = self._said(choice.text, choice.reasoning or "", choice.tool_calls)
        return said | self._logprobs(choice) | self._ending(completion)

    def event(self, event: Event) -> str:
        """What a stream says of `event`. Ollama sends a tool call only once it is whole."""
        if isinstance(event, Delta):
            if not (event.text or event.reasoning or event.logprobs):
                return ""
            return line(self._said(event.text, event.reasoning) | self._logprobs(event))
        if not isinstance(event, Completion):
            return line(describe(event)[1])
        calls = event.choices[0].tool_calls
        return (line(self._said(calls=calls)) if calls else "") + line(
            self._said() | self._ending(event)
        )

    def keep_alive(self) -> str:
        """Clients parse every line, so this is a piece of the answer with nothing in it."""
        return line(self._said())

    def _said(
        self, text: str = "", thought: str = "", calls: Sequence[ToolCall] = ()
    ) -> dict[str, Any]:
        content = self._content(text, {"thinking": thought} if thought else {}, calls)
        return {"model": self._model, "created_at": timestamp(), **content, "done": False}

    def _logprobs(self, part: Choice | Delta) -> dict[str, Any]:
        tokens = scored(part)
        return {"logprobs": chosen_logprobs(tokens, self._tokenizer)} if tokens else {}

    def _ending(self, completion: Completion) -> dict[str, Any]:
        timing = completion.timing
        return {
            "done": True,
            "done_reason": "length" if completion.choices[0].finish_reason == "length" else "stop",
            "prompt_eval_count": completion.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(timing.prefill_ms),
            "eval_count": completion.output_tokens,
            "eval_duration": max(_nanoseconds(timing.decode_ms), 1),  # clients divide by it
            **_durations(self.submission, completion),
        }

    @abstractmethod
    def _content(
        self, text: str, thinking: dict[str, str], calls: Sequence[ToolCall]
    ) -> dict[str, Any]: ...


class ChatReply(_GenerationReply):
    def __init__(self, given: Mapping[str, Any], engine: Engine, received: float) -> None:
        """Checks and tokenises the request, or raises `InvalidRequest`."""
        super().__init__(OllamaChatRequest.parse(given), engine, received)

    def _content(
        self, text: str, thinking: dict[str, str], calls: Sequence[ToolCall]
    ) -> dict[str, Any]:
        whole = _whole_calls(calls)
        message = {"role": "assistant", "content": text, **thinking}
        return {"message": {**message, "tool_calls": whole} if whole else message}


class GenerateReply(_GenerationReply):
    def __init__(self, given: Mapping[str, Any], engine: Engine, received: float) -> None:
        """Checks and tokenises the request, or raises `InvalidRequest`."""
        request = OllamaGenerateRequest.parse(given)
        super().__init__(request, engine, received)
        self._raw = request.raw

    def _content(
        self, text: str, thinking: dict[str, str], calls: Sequence[ToolCall]
    ) -> dict[str, Any]:
        return {"response": text, **thinking}

    def _ending(self, completion: Completion) -> dict[str, Any]:
        ending = super()._ending(completion)
        context = self.submission.prompt + completion.choices[0].tokens
        return ending if self._raw else ending | {"context": context}


class EmbedReply:
    def __init__(
        self, request: OllamaEmbedRequest | OllamaEmbeddingsRequest, engine: Engine, received: float
    ) -> None:
        self.submission = request.submission(engine, _new_id(), received)
        self._model = _name(engine, request.model)
        self._only_loads = not request.texts
        self._in_older_form = isinstance(request, OllamaEmbeddingsRequest)

    def whole(self, completion: Completion) -> dict[str, Any]:
        vectors = [] if self._only_loads else [vector.tolist() for vector in completion.vectors]
        costs = _durations(self.submission, completion)
        if self._in_older_form:
            return {"embedding": vectors[0] if vectors else [], **costs}
        tokens = 0 if self._only_loads else completion.prompt_tokens
        return {"model": self._model, "embeddings": vectors, "prompt_eval_count": tokens, **costs}


def _name(engine: Engine, asked_for: str | None) -> str:
    """Ollama repeats the name as it was asked for."""
    served = served_name(engine, asked_for)
    return asked_for or served


def _new_id() -> str:
    return f"ollama-{secrets.token_hex(12)}"


def _whole_calls(calls: Sequence[ToolCall]) -> list[shapes.WholeCall]:
    """Arguments are an object here, so a call that `num_predict` cut short cannot be given."""
    whole: list[shapes.WholeCall] = []
    for index, call in enumerate(calls):
        try:
            arguments = from_json(call.arguments)
        except ValueError:
            continue
        function = shapes.CalledFunction(index=index, name=call.name, arguments=arguments)
        whole.append({"id": call.id, "function": function})
    return whole


def _durations(submission: Submission, completion: Completion) -> dict[str, Any]:
    timing = timing_object(completion.timing, submission.received)
    return {
        "total_duration": _nanoseconds(timing["total_ms"]),
        "load_duration": _nanoseconds(completion.timing.load_ms),
        "timing": timing,
    }


def _nanoseconds(milliseconds: float) -> int:
    return round(milliseconds * 1e6)
