"""The body of a decision request. All of it can be checked without a model."""

import json
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    field_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from paceline.constraints import at_most
from paceline.errors import InvalidRequest
from paceline.protocols.decisions.errors import NotText, Problems
from paceline.protocols.decisions.shapes import Problem
from paceline.protocols.wire import checked_object, read_object

MAX_STATE_BYTES = 256_000
MAX_QUESTIONS = 1024
MAX_ID_CHARACTERS = 128
MAX_OPTIONS = 255
MAX_LEVELS = 10
MAX_TEXT_CHARACTERS = 8000  # of one instruction, option or level
MAX_DEPTH = 100

# An error must stay small whatever was sent.
_MAX_LISTED_PROBLEMS = 4 * MAX_QUESTIONS
_MAX_QUOTED_CHARACTERS = 500


def as_text(value: object) -> str:
    """A state, an instruction or a criterion as the model reads it."""
    if value is None or isinstance(value, str):
        return (value or "").strip()
    return json.dumps(value, ensure_ascii=False) if value else ""


def _refuse(message: str, kind: str = "value_error") -> PydanticCustomError:
    return PydanticCustomError(kind, "{message}", {"message": message})


def _structured(value: object) -> object:
    if not isinstance(value, str | dict | list):
        raise _refuse("Input should be a string, an object or an array", "string_type")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        nests = [item for item in level if isinstance(item, dict | list)]
        if not nests:
            break
        level = [item for n in nests for item in (n.values() if isinstance(n, dict) else n)]
    else:
        raise _refuse(f"Input should be nested less than {MAX_DEPTH} deep", "recursion_loop")
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise _refuse("Input should hold neither NaN nor infinity") from None
    return value


def _short(value: object) -> object:
    if len(as_text(value)) > MAX_TEXT_CHARACTERS:
        raise _refuse(f"Input should have at most {MAX_TEXT_CHARACTERS} characters")
    return value


Structured = Annotated[
    Any, AfterValidator(_structured), WithJsonSchema({"type": ["string", "object", "array"]})
]
Text = Annotated[Structured, AfterValidator(_short)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class NoulCriteria(_Strict):
    true: Text | None = Field(default=None, description="When the answer is yes.")
    false: Text | None = Field(default=None, description="When the answer is no.")


class NoulQuestion(_Strict):
    """Yes or no?"""

    type: Literal["noul"]
    instructions: Text | None = None
    criteria: NoulCriteria | None = None


class ChoiceQuestion(_Strict):
    """Which one of these?"""

    type: Literal["choice"]
    instructions: Text | None = None
    criteria: dict[str, Text | None] = Field(description="Each option, and what it means.")

    @field_validator("criteria", mode="wrap")
    @classmethod
    def _check_options(cls, given: object, validate: Callable[[object], dict[str, Any]]) -> object:
        _check_count("options", given, MAX_OPTIONS)
        options = validate(given)
        _check_labels("options", [name.strip() for name in options])
        return options


class ScoreQuestion(_Strict):
    """Where on this scale?"""

    type: Literal["score"]
    instructions: Text | None = None
    criteria: list[Text] = Field(description="The levels, lowest first.")

    @field_validator("criteria", mode="wrap")
    @classmethod
    def _check_levels(cls, given: object, validate: Callable[[object], list[Any]]) -> object:
        _check_count("levels", given, MAX_LEVELS)
        levels = validate(given)
        _check_labels("levels", [as_text(level) for level in levels])
        return levels


def _check_count(noun: str, given: object, most: int) -> None:
    """Before any of them is looked at, since there may be a million."""
    if isinstance(given, list | dict) and not 2 <= len(given) <= most:
        raise _refuse(f"There should be 2 to {most} {noun}, not {len(given)}")


def _check_labels(noun: str, labels: list[str]) -> None:
    if not all(0 < len(label) <= MAX_TEXT_CHARACTERS for label in labels):
        raise _refuse(f"The {noun} should each have 1 to {MAX_TEXT_CHARACTERS} characters")
    if len(set(labels)) < len(labels):
        raise _refuse(f"The {noun} should differ from one another")


AnyQuestion = Annotated[NoulQuestion | ChoiceQuestion | ScoreQuestion, Field(discriminator="type")]


class DecisionRequest(_Strict):
    """Named questions about one text."""

    model: str
    state: Structured = Field(description="The text, or any JSON, that the questions are about.")
    questions: Annotated[
        dict[str, AnyQuestion],
        Field(min_length=1, max_length=MAX_QUESTIONS),
        at_most(MAX_QUESTIONS),
    ]

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Raises `InvalidRequest`, with every fault in the body's form at once."""
        return cls._validated(_read(body))

    @classmethod
    def of(cls, body: Mapping[str, Any]) -> Self:
        """Like `parse`, for a body that is Python data. It need not name a model."""
        return cls._validated(checked_object({"model": "jev-latest", **body}))

    @classmethod
    def _validated(cls, body: dict[str, Any]) -> Self:
        try:
            request = cls.model_validate(body)
        except ValidationError as error:
            if error.error_count() > _MAX_LISTED_PROBLEMS:
                raise InvalidRequest(f"the body has {error.error_count()} faults") from None
            raise Problems([_problem(details) for details in error.errors()]) from None
        request._check_limits()
        return request

    def _check_limits(self) -> None:
        if not as_text(self.state):
            raise InvalidRequest("state is empty; give the text to ask about", "state")
        if len(json.dumps(self.state, ensure_ascii=False).encode()) > MAX_STATE_BYTES:
            raise InvalidRequest(f"state is over the limit of {MAX_STATE_BYTES} bytes", "state")
        for name in self.questions:
            if not name.strip() or len(name) > MAX_ID_CHARACTERS:
                rule = f"a question's id needs 1 to {MAX_ID_CHARACTERS} characters, not all blank"
                raise InvalidRequest(f"{rule}; got {reprlib.repr(name)}", "questions")


def _read(body: bytes) -> dict[str, Any]:
    try:
        return read_object(body)
    except InvalidRequest as error:
        message = str(error)
    try:
        body.decode()
    except UnicodeDecodeError as error:
        raise NotText(f"the body is not UTF-8 text, from byte {error.start} on") from None
    place = re.search(r"at line (\d+) column (\d+)$", message)
    if place is None:
        raise InvalidRequest(message)
    rest = body.split(b"\n", int(place[1]) - 1)[-1]
    before = body[: len(body) - len(rest) + max(int(place[2]) - 1, 0)]
    loc: list[str | int] = ["body", len(before.decode(errors="ignore"))]
    problem = Problem(type="json_invalid", loc=loc, msg=message, input={}, ctx={"error": message})
    raise Problems([problem])


def _problem(details: ErrorDetails) -> Problem:
    loc = [
        part[:_MAX_QUOTED_CHARACTERS] if isinstance(part, str) else part for part in details["loc"]
    ]
    problem: Problem = {
        "type": details["type"],
        "loc": ["body", *loc],
        "msg": details["msg"][:_MAX_QUOTED_CHARACTERS],
        "input": _quoted(details["input"]),
    }
    if context := {k: _quoted(v) for k, v in details.get("ctx", {}).items() if k != "message"}:
        problem["ctx"] = context
    return problem


def _quoted(value: object) -> object:
    """The value itself if it is short and valid JSON, else a glimpse of it."""
    try:
        short = len(json.dumps(value, allow_nan=False)) <= _MAX_QUOTED_CHARACTERS
    except ValueError:
        short = False
    return value if short else reprlib.repr(value)
