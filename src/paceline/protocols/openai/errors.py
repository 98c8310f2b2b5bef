"""Errors in OpenAI's shape."""

from paceline.errors import (
    Aborted,
    ContextExceeded,
    InvalidRequest,
    Overloaded,
    PacelineError,
    Unavailable,
    UnknownModel,
)
from paceline.protocols.openai.shapes import ErrorReply


class NotFound(InvalidRequest):
    """The request names something that this server does not have."""


class PreviousResponseNotFound(InvalidRequest):
    """The response to go on from has been forgotten, or was never stored."""


# The first match counts.
_KINDS: tuple[tuple[type[PacelineError], int, str | None], ...] = (
    (UnknownModel, 404, "model_not_found"),
    (NotFound, 404, "not_found"),
    (PreviousResponseNotFound, 400, "previous_response_not_found"),
    (ContextExceeded, 400, "context_length_exceeded"),
    (InvalidRequest, 400, None),
    (Overloaded, 429, "queue_full"),
    (Aborted, 499, "aborted"),
    (Unavailable, 503, "unavailable"),
    (PacelineError, 500, None),
)


def describe(error: PacelineError) -> tuple[int, ErrorReply]:
    """The status and the body that tell a client of `error`."""
    status, code = next((status, code) for kind, status, code in _KINDS if isinstance(error, kind))
    field = error.field if isinstance(error, InvalidRequest) else None
    message = str(error)
    if isinstance(error, ContextExceeded):
        # Some clients look for OpenAI's words. LangChain looks for the code, but in the message.
        limit = f"This model's maximum context length is {error.limit} tokens"
        message = f"{limit} ({code}): {message}"
    return status, error_reply(status, message, field, code)


def error_reply(
    status: int, message: str, field: str | None = None, code: str | None = None
) -> ErrorReply:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, kind)
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}
