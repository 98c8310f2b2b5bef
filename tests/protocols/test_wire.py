import json
from types import MappingProxyType

import pytest

from paceline.errors import InvalidRequest
from paceline.protocols.wire import MAX_BRACKETS, MAX_NESTING, checked_object, read_object


def nested(depth, value):
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    "value",
    [
        None,
        {"a": None, 1: (2, 3.5), False: "é😀", None: float("inf")},
        MappingProxyType({"a": [MappingProxyType({})]}),
        nested(MAX_NESTING - 1, 1),
        nested(MAX_NESTING - 1, []),
        [[]] * (MAX_BRACKETS - 2),
    ],
)
def test_python_data_becomes_what_its_json_would(value):
    body = {"key": value}
    assert checked_object(body) == read_object(json.dumps(body, default=dict).encode())


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (["a\ud800"], "lone surrogate"),
        ({"\udc00": 1}, "lone surrogate"),
        (nested(MAX_NESTING, 1), "nested over"),
        ([[]] * (MAX_BRACKETS - 1), "opening brackets"),
    ],
)
def test_python_data_is_refused_as_its_json_would_be(value, cause):
    with pytest.raises(InvalidRequest, match=cause):
        checked_object({"key": value})
    with pytest.raises(InvalidRequest, match=cause):
        read_object(json.dumps({"key": value}).encode())
