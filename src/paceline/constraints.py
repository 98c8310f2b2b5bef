"""The types and ranges of values that users give, and the error for a value that does not fit.

Pydantic does the checking. The error's words are read off the type, so a range is stated once.
"""

import reprlib
from collections.abc import Sized
from functools import cache
from numbers import Real
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError
from pydantic_core import PydanticCustomError, PydanticKnownError

from paceline.errors import InvalidRequest, PacelineError

INT32_MAX = 2**31 - 1
UINT64_MAX = 2**64 - 1

_SHORT = reprlib.Repr()
_SHORT.maxstring = 80


def checked(name: str, kind: Any, value: object) -> Any:
    """`value` as the type `kind`, or a `PacelineError` that calls it `name`."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as errors:
        first = errors.errors()[0]
        rule = first["msg"] if first["type"] == "rule" else f"must be {_expected(kind, first)}"
        raise PacelineError(f"{name} {rule}; got {_SHORT.repr(value)}") from None


def checked_field(name: str, kind: Any, value: object) -> Any:
    """The same for a field of a request, where the error is an `InvalidRequest`."""
    try:
        return checked(name, kind, value)
    except PacelineError as error:
        raise InvalidRequest(str(error), name) from None


def broken_rule(rule: str) -> ValueError:
    """For a validator to raise when it can say more than its type's description does."""
    return PydanticCustomError("rule", "{rule}", {"rule": rule})


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _expected(kind: Any, error: Any) -> str:
    """The type's `description`, or else its choices or its range."""
    whole = _adapter(kind).json_schema()
    schema = whole.get("anyOf", [{}])[0] | whole  # the other member of a union is None
    if "description" in schema:
        return str(schema["description"])
    if choices := schema.get("enum"):
        return f"{', '.join(choices[:-1])} or {choices[-1]}"
    if schema["type"] == "boolean":
        return "true or false"
    noun = "a whole number" if schema["type"] == "integer" else "a number"
    least, most = schema["minimum"], schema.get("maximum")
    if most is None or (most == INT32_MAX and error["type"] != "less_than_equal"):
        return f"{noun} of at least {least}"
    return f"{noun} from {least} to {most}"


def at_most(entries: int) -> BeforeValidator:
    """Counts a list or an object first. Pydantic would report on each of a million bad entries."""

    def check(value: object) -> object:
        if isinstance(value, Sized) and not isinstance(value, str) and len(value) > entries:
            kind = "Dictionary" if isinstance(value, dict) else "List"
            sizes = {"field_type": kind, "max_length": entries, "actual_length": len(value)}
            raise PydanticKnownError("too_long", sizes)
        return value

    return BeforeValidator(check)


# Options, which may be given as text. Validators that run before a type are listed after it.


def _seconds(value: object) -> float:
    text = str(value).strip().lower()
    unit = next((unit for unit in ("ms", "s", "min") if text.endswith(unit)), "")
    number = float(text.removesuffix(unit))
    # Nobody types `--gap 100` for 100 seconds, and nobody types `--ttft 2` for 2 milliseconds.
    if isinstance(value, str) and not unit and 10 <= number < float("inf"):
        raise broken_rule(f"needs a unit, as in {text}ms or {text}s")
    return number / 1000 if unit == "ms" else number * 60 if unit == "min" else number


def _fraction(value: object) -> float:
    text = str(value).strip()
    return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


AS_TEXT = BeforeValidator(lambda value: str(value).strip())  # so that True is not taken for 1
ANY_CASE = BeforeValidator(lambda value: str(value).strip().lower().replace("_", "-"))

Count = Annotated[int, Field(ge=1, le=INT32_MAX), AS_TEXT]
CountOrZero = Annotated[int, Field(ge=0, le=INT32_MAX), AS_TEXT]
Seed = Annotated[int, Field(ge=0, le=UINT64_MAX), AS_TEXT]
Factor = Annotated[  # bounded, so that its products with times and lengths stay usable
    float, Field(ge=1e-6, le=1e6, description="a number from 0.000001 to 1000000"), AS_TEXT
]
Share = Annotated[
    float,
    Field(ge=0, lt=1, description="at least 0 and under 1, as in 0.15 or 15%"),
    BeforeValidator(_fraction),
]
Percentile = Annotated[
    float,
    Field(ge=1, lt=100, description="from 1 to under 100, as in 90 or 99.9"),
    BeforeValidator(lambda value: str(value).lower().strip(" p%")),
]
Duration = Annotated[
    float,
    Field(ge=0, allow_inf_nan=False, description="a duration such as 1s or 100ms"),
    BeforeValidator(_seconds),
]
PositiveDuration = Annotated[
    float,
    Field(gt=0, allow_inf_nan=False, description="a duration above zero, such as 1s or 100ms"),
    BeforeValidator(_seconds),
]


# Sampling values, which are never text. A request and a model's own defaults share these ranges.


def _number(value: object) -> object:
    """Pydantic's strict mode would also refuse NumPy's integers, and the 256.0 of a slider."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError
    return value


def _whole_number(value: object) -> object:
    """Pydantic converts a float only up to 2**63, and a seed may be larger."""
    return int(value) if isinstance(value, float) and value.is_integer() else _number(value)


NUMBER = BeforeValidator(_number)
WHOLE = BeforeValidator(_whole_number)

Temperature = Annotated[float, Field(ge=0, le=100), NUMBER]
TopK = Annotated[int, Field(ge=-1, le=INT32_MAX), WHOLE]
Probability = Annotated[float, Field(ge=0, le=1), NUMBER]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100), NUMBER]
