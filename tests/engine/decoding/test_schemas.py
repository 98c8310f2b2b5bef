"""Schemas as clients write them: what each comes to allow, asked of the real matcher."""

import json
from decimal import Decimal
from typing import Annotated, Literal

import llguidance
import pydantic
import pytest

from paceline.engine.decoding.grammar import Grammar, json_rule, regex_grammar
from paceline.engine.decoding.grammar_matcher import GrammarMatcher
from paceline.errors import InvalidRequest

BYTES = llguidance.LLTokenizer("byte")
LOOK_AHEAD = {"type": "string", "pattern": "^(?!x)[a-z]+$"}
SET = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}


def holding(schema, **more):
    return {"type": "object", "properties": {"x": schema}, **more}


def start(schema, lenient=False):
    rule = json_rule(schema, "tools", lenient, of="the tool f")
    return GrammarMatcher.start(Grammar(f"start: {rule}", "tools"), BYTES)


def allows(start, value):
    matcher = start.copy()
    for token in [*json.dumps(value).encode(), BYTES.eos_token]:
        if not matcher.allowed[token // 8] >> token % 8 & 1:
            return False
        if token != BYTES.eos_token:
            matcher.advance(token)
    return True


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


PET = pydantic.TypeAdapter(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]).json_schema()
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
BY_ID = {"$id": "urn:a", "$ref": "urn:b", "$defs": {"b": {"$id": "urn:b", "type": "null"}}}
EITHER = {"anyOf": [{"$ref": "#/$defs/a"}, {"type": "boolean"}], "$defs": {"a": LOOK_AHEAD}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {"x": {"type": "null"}}}, {"x": None}, ""),
        (holding({"properties": {}}), {"x": {}}, {"x": 1}),
        ({"items": {"type": "null"}}, [None], 1),
        ({"type": "object", "propertyNames": {"type": "string", "title": "Key"}}, {"a": 1}, 1),
        (INT64, 9 * 10**18, 2**63),
        (INT64, -9 * 10**18, -(2**63) - 1),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, 10**30, -1),
        ({"type": "string", "format": "path", "maxLength": 2**53}, "/a", 1),
        ({"type": "string", "format": "date"}, "2020-01-31", "today"),
        ({"type": "array", "uniqueItems": False, "maxItems": 2.0}, [1, 1], [1, 1, 1]),
        ({"type": "null", "$id": "Parameters Schema", "$schema": "mine", "then": {}}, None, 1),
        ({"type": "null", "description": "long " * 9000, "required": None}, None, 1),
        ({"properties": {"title": {"const": None}}, "required": ["title"]}, {"title": None}, {}),
        ({"const": {"title": "a"}}, {"title": "a"}, {}),
        (BY_ID, None, 1),
        (holding({"anyOf": [{"type": "number"}, LOOK_AHEAD]}), {"x": 1.5}, {"x": "x"}),
        (pydantic.TypeAdapter(Decimal).json_schema(), 1.5, None),
        (EITHER, True, "x"),
        ({"oneOf": [{"type": "number"}, LOOK_AHEAD]}, 1.5, "x"),
        (PET, {"kind": "cat", "lives": 9}, {"kind": "cat"}),
    ],
    ids=range(20),
)
def test_a_schema_with_one_meaning_is_enforced(schema, good, bad):
    matcher = start(schema)
    assert allows(matcher, good)
    assert not allows(matcher, bad)


OVERLAPPING = {"oneOf": [{"type": "integer"}, {"type": "number"}]}
TREE = {"type": "object", "properties": {"more": {"$ref": "#"}, "x": LOOK_AHEAD}}
UNENFORCEABLE = [
    (holding(LOOK_AHEAD), "the property x: look-around", {"x": "x"}, {"x": 1}),
    (
        holding(holding(SET)),
        "the property x.x: .*uniqueItems",
        {"x": {"x": [1, 1]}},
        {"x": {"x": ["a"]}},
    ),
    (holding({"anyOf": [SET, {"type": "null"}]}), "x: .*uniqueItems", {"x": [1]}, {"x": 1}),
    (holding(OVERLAPPING), "the property x: .*oneOf", {"x": 1}, {"x": "a"}),
    (holding({"$ref": "#/$defs/a"}, **{"$defs": {"a": SET}}), "property x", {"x": [1]}, {"x": 1}),
    (holding({"type": "str"}, required=["x"]), "the property x: .*str", {"x": 1}, {}),
    (holding({"type": "null"}, minProperties=1), "minProperties|min/max", {"x": None}, {"x": 1}),
    (holding({"$ref": "#/gone"}, required=["x"]), "the property x: .*/gone", {"x": 1}, {}),
    (TREE, "the property x", {"more": {"x": "x"}}, {"more": {"x": 1}}),
    (holding({"pattern": "a?" * 9000}), "16384 characters", {"x": 1}, 1),
]


@pytest.mark.parametrize(("schema", "reason", "good", "bad"), UNENFORCEABLE, ids=range(10))
def test_the_rest_is_refused_by_name_unless_it_is_lenient(schema, reason, good, bad):
    with pytest.raises(InvalidRequest, match=reason) as refused:
        start(schema)
    assert "the tool f" in str(refused.value)
    matcher = start(schema, lenient=True)
    assert allows(matcher, good)
    assert not allows(matcher, bad)


def test_each_schema_of_a_grammar_is_mended_by_its_own_rule():
    loose, strict = json_rule(SET, "tools", True), json_rule(EITHER, "tools")
    matcher = GrammarMatcher.start(Grammar(f"start: {loose} | {strict}", "tools"), BYTES)
    assert [allows(matcher, value) for value in ([1, 1], True, "x")] == [True, True, False]


def test_a_pattern_that_looks_like_a_schema_gets_its_own_error():
    with pytest.raises(InvalidRequest, match="cannot be enforced"):
        GrammarMatcher.start(regex_grammar(json_rule({}, "regex")[:50], "regex"), BYTES)
