"""Errors in jev's shape, which is FastAPI's."""

from paceline.errors import InvalidRequest, PacelineError, UnknownModel
from paceline.protocols.decisions.shapes import DecisionError, Problem
from paceline.protocols.openai import errors as openai_errors


class Problems(InvalidRequest):
    """Everything that is wrong with a body. The message says it all in one line."""

    def __init__(self, problems: list[Problem]) -> None:
        places = [".".join(map(str, problem["loc"][1:])) for problem in problems]
        lines = [
            f"{place}: {problem['msg']}" if place and not place.isdigit() else problem["msg"]
            for place, problem in zip(places, problems, strict=True)
        ]
        super().__init__("; ".join(lines), None if places[0].isdigit() else places[0] or None)
        self.problems = problems


class NotText(InvalidRequest):
    """The body's bytes are not UTF-8."""


def describe(error: PacelineError) -> tuple[int, DecisionError]:
    """The status and the body that tell a client of `error`."""
    if isinstance(error, Problems):
        return 422, {"detail": error.problems}
    if isinstance(error, UnknownModel):
        return 404, {"detail": [bad_value(str(error), "model")]}
    if isinstance(error, InvalidRequest) and not isinstance(error, NotText):
        return 422, {"detail": [bad_value(str(error))]}
    status, _ = openai_errors.describe(error)  # a full queue is a 429 on every route, and so on
    return status, error_reply(status, str(error))


def error_reply(status: int, message: str) -> DecisionError:
    """For an error that concerns no part of the body."""
    return {"detail": "Missing or invalid API key" if status == 401 else message}


def bad_value(message: str, *place: str) -> Problem:
    return {"type": "value_error", "loc": ["body", *place], "msg": message}
