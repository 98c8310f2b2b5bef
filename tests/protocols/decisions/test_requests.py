import json

import pytest

from paceline.errors import InvalidRequest
from paceline.protocols.decisions import DecisionRequest
from paceline.protocols.decisions.errors import describe

NOUL = {"type": "noul"}
GOOD = {"model": "jev-latest", "state": "text", "questions": {"q": NOUL}}


def refusal(body):
    with pytest.raises(InvalidRequest) as caught:
        DecisionRequest.parse(body if isinstance(body, bytes) else json.dumps(body).encode())
    status, document = describe(caught.value)
    assert len(json.dumps(document, allow_nan=False)) < 4000
    return status, document["detail"]


def problems(body):
    status, detail = refusal(body)
    assert status == 422
    return [(problem["type"], ".".join(map(str, problem["loc"]))) for problem in detail]


def nested(depth):
    return json.loads("[" * depth + "1" + "]" * depth)


def options(count):
    return {f"option {number}": None for number in range(count)}


@pytest.mark.parametrize(
    ("change", "kind", "place"),
    [
        ({"stream": True}, "extra_forbidden", "body.stream"),
        ({"model": 7}, "string_type", "body.model"),
        ({"state": 7}, "string_type", "body.state"),
        ({"state": None}, "missing", "body.state"),
        ({"state": " \n"}, "value_error", "body"),
        ({"state": {}}, "value_error", "body"),
        ({"state": []}, "value_error", "body"),
        ({"state": "é" * 128_000}, "value_error", "body"),
        ({"state": [float("nan")]}, "value_error", "body.state"),
        ({"state": nested(100)}, "recursion_loop", "body.state"),
        ({"questions": {}}, "too_short", "body.questions"),
        ({"questions": [NOUL]}, "dict_type", "body.questions"),
        ({"questions": dict.fromkeys(range(1025), NOUL)}, "too_long", "body.questions"),
        ({"questions": {" ": NOUL}}, "value_error", "body"),
        ({"questions": {"q" * 129: NOUL}}, "value_error", "body"),
        (dict.fromkeys(range(50_000), 1), "value_error", "body"),
    ],
)
def test_a_bad_body_is_a_422_that_says_where(change, kind, place):
    assert problems(GOOD | change) == [(kind, place)]


@pytest.mark.parametrize(
    ("question", "kind", "place"),
    [
        ("Is it?", "model_attributes_type", ""),
        ({}, "union_tag_not_found", ""),
        ({"type": "box" * 9000}, "union_tag_invalid", ""),
        (NOUL | {"hint": 1}, "extra_forbidden", ".noul.hint"),
        (NOUL | {"instructions": 1}, "string_type", ".noul.instructions"),
        (NOUL | {"instructions": "x" * 8001}, "value_error", ".noul.instructions"),
        (NOUL | {"criteria": {"maybe": "x"}}, "extra_forbidden", ".noul.criteria.maybe"),
        ({"type": "choice"}, "missing", ".choice.criteria"),
        ({"type": "choice", "criteria": ["a", "b"]}, "dict_type", ".choice.criteria"),
        ({"type": "choice", "criteria": options(1)}, "value_error", ".choice.criteria"),
        ({"type": "choice", "criteria": options(256)}, "value_error", ".choice.criteria"),
        ({"type": "choice", "criteria": {"a": "", " ": ""}}, "value_error", ".choice.criteria"),
        ({"type": "score", "criteria": options(2)}, "list_type", ".score.criteria"),
        ({"type": "score", "criteria": [*options(11)]}, "value_error", ".score.criteria"),
        ({"type": "score", "criteria": ["a", " a"]}, "value_error", ".score.criteria"),
        ({"type": "score", "criteria": ["a", None]}, "string_type", ".score.criteria.1"),
    ],
)
def test_a_bad_question_is_a_422_that_says_where(question, kind, place):
    assert problems(GOOD | {"questions": {"q": question}}) == [(kind, f"body.questions.q{place}")]


def test_every_fault_is_listed():
    assert problems({}) == [("missing", f"body.{key}") for key in GOOD]


def test_a_body_at_every_limit_is_taken():
    questions = dict.fromkeys(range(1021), NOUL) | {
        "q" * 128: NOUL | {"instructions": "x" * 8000, "criteria": {"true": nested(99)}},
        "choice": {"type": "choice", "instructions": None, "criteria": options(255)},
        "score": {"type": "score", "criteria": [*options(10)]},
    }
    request = DecisionRequest.of({"state": "é" * 127_999, "questions": questions})
    assert list(request.questions) == list(map(str, questions))


def test_bad_json_is_placed_by_its_character():
    text = '{"state": "é",\n "model": ?}'
    assert problems(text.encode()) == [("json_invalid", f"body.{text.index('?')}")]


@pytest.mark.parametrize("body", [b"", b"[]", b"[" * 10_000, b"[" * 300_000])
def test_whatever_is_no_json_object_is_a_422(body):
    assert len(problems(body)) == 1


def test_bytes_that_are_not_text_are_a_400():
    assert refusal(b'{"state": "\xff"}') == (400, "the body is not UTF-8 text, from byte 11 on")


def test_python_data_that_json_cannot_hold_is_named():
    with pytest.raises(InvalidRequest, match="JSON data: a set is not"):
        DecisionRequest.of(GOOD | {"state": [{1}]})
