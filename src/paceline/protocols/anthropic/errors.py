"""Errors in Anthropic's shape."""

from paceline.errors import ContextExceeded, PacelineError
from paceline.protocols.anthropic.shapes import MessagesError
from paceline.protocols.openai import errors as openai_errors

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def describe(error: PacelineError) -> tuple[int, MessagesError]:
    """The status and the body that tell a client of `error`."""
    status, _ = openai_errors.describe(error)
    message = str(error)
    if isinstance(error, ContextExceeded):  # there is no code for this, so clients go by the words
        message = (
            f"prompt is too long: {error.tokens} tokens > {error.limit - 1} maximum; {message}"
        )
    return status, error_reply(status, message)


def error_reply(status: int, message: str) -> MessagesError:
    kind = _TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
