"""What the protocols share: JSON in and out, and the keys that a schema does not have."""

import json
import logging
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import count, islice
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from paceline.errors import InvalidRequest
from paceline.models.tokenizer import whole_characters

MAX_NESTING = 200  # fixed in pydantic's parser
MAX_BRACKETS = 200_000
_MAX_FIELD_CHARACTERS = 200  # a field's path can hold a key that the client chose
MAX_LOGGED_KEYS = 256  # clients choose the keys, so the memory and the log need a bound
_SLICE_ENTRIES = 16

KEEP_ALIVE = ": keep-alive\n\n"  # a comment among server-sent events, which clients skip

# An escaped backslash, a surrogate pair, or else half of a pair.
_ESCAPE = re.compile(rb"\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})")
_TOO_DEEP = f"the body's JSON is nested over {MAX_NESTING} deep"
_TOO_MANY_BRACKETS = f"the body's JSON has more than {MAX_BRACKETS} opening brackets"

_ENCODER = json.JSONEncoder(separators=(",", ":"))

_log = logging.getLogger(__name__)
_logged: set[str] = set()


def to_json(document: object) -> str:
    """Compact, and all ASCII: some clients would take a raw U+2028 for the end of a line."""
    return _ENCODER.encode(document)


def to_json_in_slices(value: object, depth: int) -> str:
    """`to_json` for a document that has long lists of small entries, `depth` levels down.

    One call of the encoder for all of it would hold the GIL, and so every stream, for seconds.
    """
    if depth and isinstance(value, dict):
        pairs = (f"{to_json(str(k))}:{to_json_in_slices(v, depth - 1)}" for k, v in value.items())
        return f"{{{','.join(pairs)}}}"
    if depth == 1 and isinstance(value, list | Iterator):
        entries = iter(value)
        slices = iter(lambda: list(islice(entries, _SLICE_ENTRIES)), [])
        return f"[{','.join(to_json(some)[1:-1] for some in slices)}]"
    if depth and isinstance(value, list) and value and isinstance(value[-1], dict | list):
        return f"[{','.join(to_json_in_slices(item, depth - 1) for item in value)}]"
    return to_json(value)


def read_object(body: bytes) -> dict[str, Any]:
    """The body's keys, less those that are null, which means the same as absent.

    This parser refuses deep nesting; the standard one does not.
    """
    # Parsing holds the GIL, and two bytes of brackets become a list forty times their size.
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise InvalidRequest(_TOO_MANY_BRACKETS)
    try:
        document = _parsed(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise InvalidRequest(_fault_in_json(str(error))) from None
    if not isinstance(document, dict):
        raise InvalidRequest("the body must be a JSON object")
    return without_nulls(document)


def checked_object(body: Mapping[str, Any]) -> dict[str, Any]:
    """Like `read_object`, with the same refusals, for a body that is already Python data."""
    brackets = count(1)

    def copy(value: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise InvalidRequest(_TOO_DEEP)
        if isinstance(value, str):
            return whole_characters(value)
        if value is None or isinstance(value, int | float):
            return value
        if next(brackets) > MAX_BRACKETS:
            raise InvalidRequest(_TOO_MANY_BRACKETS)
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        if isinstance(value, Mapping):
            return {name(key): copy(item, depth + 1) for key, item in value.items()}
        raise InvalidRequest(f"a request must be JSON data: a {type(value).__name__} is not")

    def name(key: Any) -> str:
        key = copy(key, 0)
        return key if isinstance(key, str) else to_json(key)

    return without_nulls(copy(body, 0))


def _parsed(body: bytes) -> Any:
    """Half a character is read as U+FFFD. In a client's history it would fail every turn."""
    try:
        return from_json(body, cache_strings="keys")
    except ValueError as error:
        if "hex escape" not in str(error):
            raise
    mended = _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], body)
    return from_json(mended, cache_strings="keys")


def _fault_in_json(reason: str) -> str:
    """The parser's `reason` ends with the place, and so does this."""
    if reason.startswith("recursion limit"):
        return _TOO_DEEP
    return f"the body is not valid JSON: {reason}"


def without_nulls(given: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if value is not None}


class StrictModel(BaseModel):
    """A request, or a part of one. No value is converted, so "1" is not a number."""

    model_config = ConfigDict(strict=True)

    @classmethod
    def validated(cls, given: Mapping[str, Any], also_known: Iterable[str] = ()) -> Self:
        """Raises an `InvalidRequest` that names the first fault. An unknown key is only logged."""
        request = cls.at("", given)
        log_unknown(given.keys() - {*cls.model_fields, *also_known})
        return request

    @classmethod
    def at(cls, place: str, given: Mapping[str, Any]) -> Self:
        """A part of a request. An `InvalidRequest` names its first fault, from `place` on."""
        try:
            return cls.model_validate(given)
        except ValidationError as errors:
            first = errors.errors()[0]
            field = ".".join(map(str, (place, *first["loc"]))).lstrip(".")[:_MAX_FIELD_CHARACTERS]
            raise InvalidRequest(f"{field}: {first['msg']}", field) from None


class Part(StrictModel):
    """One in which null means absent at any depth. It is built at first use, not at launch."""

    model_config = ConfigDict(defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: object) -> object:
        return without_nulls(given) if isinstance(given, dict) else given


def listed(given: object, where: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a list, each with its place in the request."""
    if not isinstance(given, list):
        raise InvalidRequest(f"{where} must be a list; got {reprlib.repr(given)}", where)
    for at, entry in enumerate(given):
        place = f"{where}.{at}"[-_MAX_FIELD_CHARACTERS:]
        if not isinstance(entry, dict):
            raise InvalidRequest(f"{place} must be an object; got {reprlib.repr(entry)}", place)
        yield place, entry


def refuse_unsupported(given: Mapping[str, Any], harmless: Mapping[str, tuple[Any, ...]]) -> None:
    """Refuse each key of `harmless` unless its value is one of those, which ask for nothing."""
    for key, value in given.items():
        if key in harmless and value not in harmless[key]:
            raise InvalidRequest(f"{key} is not supported; leave it out", key)


def log_unknown(keys: Iterable[str]) -> None:
    """Tell the operator of each key that is being ignored, the first time that it is seen."""
    for key in keys:
        if len(_logged) >= MAX_LOGGED_KEYS:
            return
        shown = reprlib.repr(key)  # short, and with no control characters to forge a log line
        if shown not in _logged:
            _logged.add(shown)
            _log.warning("Ignoring the unknown request key %s.", shown)
