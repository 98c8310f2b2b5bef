"""The forms that an answer can be held to, written in llguidance's dialect of Lark.

This is only text. `grammar_matcher` compiles it.
"""

import json
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from paceline.engine.decoding import schemas
from paceline.errors import InvalidRequest

if TYPE_CHECKING:
    from paceline.engine.decoding.thought_limit import ThoughtLimit

MAX_GRAMMAR_CHARACTERS = 262_144
# Compiling takes time in the square of an object's properties, and of a pattern's length.
MAX_SCHEMA_KEYS = 5000
MAX_STRING_CHARACTERS = 16_384
MAX_KEY_PATTERNS = 64  # each is compared with every other, which takes minutes for thousands

# One space after a comma or a colon and none elsewhere, so no answer runs on in whitespace. This
# replaces any options in the schema, some of which would let an invalid answer through.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
# Each schema in a grammar starts with this key, which llguidance ignores. It lets `mended` find the
# schemas again, and says how to treat each.
_ORIGIN = "$comment"
_SCHEMA_START = re.compile(r'%json (\{"\$comment": \{"lenient": (?:true|false), "of": ")')
_DECODER = json.JSONDecoder()


@dataclass(frozen=True, slots=True)
class Grammar:
    lark: str
    field: str  # what an error should call it
    free_text: bool = False  # whether prose that is cut short at any point still fits it
    begun: str = ""  # text that the prompt already has of the answer
    thought_limit: "ThoughtLimit | None" = None


def check_length(characters: int, field: str) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        limit = f"the limit of {MAX_GRAMMAR_CHARACTERS} characters"
        raise InvalidRequest(f"{field} is over {limit}", field)


def json_grammar(schema: object, field: str) -> Grammar:
    """Any JSON value that is valid under a JSON Schema."""
    lark = f"start: {json_rule(schema, field)}"
    check_length(len(lark), field)
    return Grammar(lark, field)


def regex_grammar(pattern: object, field: str) -> Grammar:
    """Any text that a regular expression matches in full."""
    if not isinstance(pattern, str) or not pattern:
        rule = f"{field} must be a regular expression"
        raise InvalidRequest(f"{rule}; got {reprlib.repr(pattern)}", field)
    _check_string(pattern, field)
    # Lark ends a pattern at a slash or with the line. Other escapes pass through as they are.
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n", "\\\r": r"\r"}
    quoted = re.sub(r"\\.|[/\n\r]", lambda m: escapes.get(m[0], m[0]), pattern, flags=re.DOTALL)
    return Grammar(f"start: /{quoted}/", field)


def json_rule(schema: object, field: str, lenient: bool = False, of: str = "") -> str:
    """A JSON Schema as the body of a Lark rule.

    A `lenient` one is held only to what can be enforced. Errors say what it is the schema `of`.
    """
    tidy = tidy_schema(schema, field)
    origin = {"lenient": lenient, "of": of}
    rule = _rule(tidy, origin)
    try:
        _check_size(rule, field)
    except InvalidRequest as error:
        if not lenient:
            raise InvalidRequest(f"{error}, in {of}" if of else str(error), field) from None
        return _rule(schemas.loosest(tidy), origin)
    return rule


def tidy_schema(schema: object, field: str) -> schemas.Schema:
    if not isinstance(schema, Mapping):
        rule = f"{field} must hold a JSON Schema, which is an object"
        raise InvalidRequest(f"{rule}; got {reprlib.repr(schema)}", field)
    try:
        return schemas.tidied(json.loads(json.dumps(dict(schema), allow_nan=False)))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{field} is not valid JSON: {error}", field) from None


def mended(grammar: Grammar, refusal: Callable[[str], str | None]) -> Grammar:
    """The grammar with each of its schemas mended, or else an `InvalidRequest`.

    `refusal` says why llguidance does not take some Lark, if it does not.
    """

    def probe(schema: schemas.Schema) -> str | None:
        return refusal(f"start: {_rule(schema, {})}")

    pieces, done = [], 0
    while found := _SCHEMA_START.search(grammar.lark, done):
        try:
            schema, end = _DECODER.raw_decode(grammar.lark, found.start(1))
            origin = schema.pop(_ORIGIN)
            schema = schemas.mended(schema, probe, origin["lenient"])
        except ValueError:  # only a pattern that looks like a schema
            break
        except schemas.Unenforceable as error:
            place = f"in {origin['of']}, " if origin["of"] else ""
            message = f"{grammar.field} cannot be enforced: {place}{error}"
            raise InvalidRequest(message, grammar.field) from None
        pieces += [grammar.lark[done : found.start()], _rule(schema, origin)]
        done = end
    return replace(grammar, lark="".join(pieces) + grammar.lark[done:])


def _rule(schema: schemas.Schema, origin: dict[str, object]) -> str:
    ours = {_ORIGIN: origin, "x-guidance": _JSON_OPTIONS}
    return f"%json {json.dumps(ours | schema | ours)}"  # first, and with our values


def _check_size(rule: str, field: str) -> None:
    if rule.count('": ') > MAX_SCHEMA_KEYS:
        raise InvalidRequest(f"{field} has a schema of more than {MAX_SCHEMA_KEYS} keys", field)
    _check_string(max(_JSON_STRING.findall(rule), key=len), field)
    if _key_patterns(rule.removeprefix("%json ")) > MAX_KEY_PATTERNS:
        raise InvalidRequest(f"{field} has more than {MAX_KEY_PATTERNS} patternProperties", field)


def _key_patterns(schema_text: str) -> int:
    """How many entries its `patternProperties` have, at any depth."""
    count = 0

    def note(part: dict[str, object]) -> dict[str, object]:
        nonlocal count
        if isinstance(patterns := part.get("patternProperties"), dict):
            count += len(patterns)
        return part

    if '"patternProperties"' in schema_text:
        json.loads(schema_text, object_hook=note)
    return count


def _check_string(text: str, field: str) -> None:
    if len(text) > MAX_STRING_CHARACTERS:
        raise InvalidRequest(
            f"{field} has a string of over {MAX_STRING_CHARACTERS} characters", field
        )
