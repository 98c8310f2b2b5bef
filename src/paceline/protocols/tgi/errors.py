"""Errors in TGI's shape. Its clients choose the exception to raise by `error_type`."""

from paceline.errors import ContextExceeded, PacelineError
from paceline.protocols.openai import errors as openai_errors
from paceline.protocols.tgi.shapes import TgiError

# TGI's own statuses, in place of those for a bad request and for a failed step.
_STATUSES = {400: 422, 404: 422, 500: 424}
_TYPES = {
    401: "unauthorized",
    403: "forbidden",
    424: "generation",
    429: "overloaded",
    499: "incomplete_generation",
    500: "incomplete_generation",
    503: "overloaded",
}
_OPENINGS = {
    422: "Input validation error: ",
    424: "Request failed during generation: ",
    429: "Model is overloaded: ",
}


def describe(error: PacelineError) -> tuple[int, TgiError]:
    """The status and the body that tell a client of `error`."""
    usual, _ = openai_errors.describe(error)
    status = _STATUSES.get(usual, usual)
    message = str(error)
    if isinstance(error, ContextExceeded):  # TGI has no code for this, so clients go by its words
        rule = f"`inputs` must have less than {error.limit} tokens. Given: {error.tokens}"
        message = f"{rule}; {message}"
    return status, error_reply(status, message)


def error_reply(status: int, message: str) -> TgiError:
    kind = _TYPES.get(status, "validation")
    return {"error": _OPENINGS.get(status, "") + message, "error_type": kind}
