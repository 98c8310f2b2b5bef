"""Errors in TGI's shape. Its clients choose the exception to raise by `error_type`."""

from paceline.errors import Aborted, InvalidRequest, Overloaded, PacelineError, Unavailable
from paceline.protocols.tgi.shapes import TgiError

# The first match counts.
_STATUSES: tuple[tuple[type[PacelineError], int], ...] = (
    (InvalidRequest, 422),
    (Overloaded, 429),
    (Aborted, 499),
    (Unavailable, 503),
    (PacelineError, 424),
)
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
    status = next(status for kind, status in _STATUSES if isinstance(error, kind))
    return status, error_reply(status, str(error))


def error_reply(status: int, message: str) -> TgiError:
    kind = _TYPES.get(status, "validation")
    return {"error": _OPENINGS.get(status, "") + message, "error_type": kind}
