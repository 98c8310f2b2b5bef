"""Gives each error the shape that the clients of its route can read.

The path decides, so this also holds for a request that is refused before it reaches its route.
"""

from collections.abc import Mapping
from typing import Protocol

from starlette.responses import Response
from starlette.types import Scope

from paceline.errors import PacelineError, UnknownModel
from paceline.protocols.anthropic import errors as anthropic
from paceline.protocols.anthropic.requests import COUNT_TOKENS, MESSAGES
from paceline.protocols.blocks import named_event
from paceline.protocols.decisions import errors as decisions
from paceline.protocols.ollama import errors as ollama
from paceline.protocols.ollama.replies import line
from paceline.protocols.ollama.requests import PREFIX
from paceline.protocols.openai import errors as openai
from paceline.protocols.responses.replies import error_event
from paceline.protocols.responses.requests import RESPONSES
from paceline.protocols.tgi import errors as tgi
from paceline.protocols.wire import to_json


class ErrorShape(Protocol):
    """What each protocol's `errors` module has."""

    def describe(self, error: PacelineError) -> tuple[int, object]: ...

    def error_reply(self, status: int, message: str) -> object: ...


# Every other path, unless it is Ollama's, gets OpenAI's shape.
_SHAPES: dict[str, ErrorShape] = {
    **dict.fromkeys(("/", "/generate", "/generate_stream", "/info", "/tokenize"), tgi),
    "/v1/systemone": decisions,
    **dict.fromkeys((MESSAGES, COUNT_TOKENS), anthropic),
}
_CHOSEN = "paceline.error_shape"


def use_shape(scope: Scope, shape: ErrorShape) -> None:
    """For a path that two protocols share, once the body has shown which is being spoken."""
    scope[_CHOSEN] = shape


def error_response(scope: Scope, error: PacelineError) -> Response:
    # Only a body that has OpenAI's keys names a model, even on a path that is TGI's too.
    shape = openai if isinstance(error, UnknownModel) and _shape(scope) is tgi else _shape(scope)
    return _response(*shape.describe(error), {})


def stream_ending(scope: Scope, error: PacelineError) -> str:
    """How to end a stream that someone else began."""
    if scope["path"] == RESPONSES:
        return named_event(error_event(error))
    if scope["path"] == MESSAGES:
        return named_event(anthropic.describe(error)[1])
    if _shape(scope) is ollama:
        return line(ollama.describe(error)[1])
    done = "data: [DONE]\n\n" if _shape(scope) is openai else ""
    return f"data: {to_json(_shape(scope).describe(error)[1])}\n\n{done}"


def refusal(
    scope: Scope, status: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    """An error of HTTP itself, whose status is the same in every protocol."""
    if status == 500:  # uvicorn closes the connection after a bug, and a client must not reuse it
        headers = {"Connection": "close"}
    return _response(status, _shape(scope).error_reply(status, message), headers or {})


def _shape(scope: Scope) -> ErrorShape:
    path = scope.get("path", "")
    return scope.get(_CHOSEN) or _SHAPES.get(path, ollama if path.startswith(PREFIX) else openai)


def _response(status: int, body: object, headers: Mapping[str, str]) -> Response:
    retry = {"Retry-After": "1"} if status in (429, 503) else {}
    return Response(to_json(body), status, {**retry, **headers}, "application/json")
