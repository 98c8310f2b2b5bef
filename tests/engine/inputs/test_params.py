import numpy as np
import pytest

from paceline import InvalidRequest, SamplingParams
from paceline.protocols.openai.requests import ChatRequest


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("max_tokens", 256.0, 256),
        ("seed", 1e19, 10**19),
        ("top_k", np.int64(3), 3),
        ("top_p", np.float32(0.5), 0.5),
        ("temperature", 1, 1.0),
        ("stop", "a", ("a",)),
        ("stop", ["a", ""], ("a",)),
        ("stop_token_ids", [np.int32(4)], (4,)),
        ("logit_bias", {"5": -3}, {5: -3.0}),
    ],
)
def test_a_value_becomes_its_plain_type(name, given, value):
    assert repr(getattr(SamplingParams(**{name: given}), name)) == repr(value)


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("top_p", "0.5", "a number from 0 to 1; got '0.5'"),
        ("n", True, "a whole number from 1 to 128"),
        ("n", None, "a whole number from 1 to 128"),
        ("max_tokens", 0, "a whole number of at least 1"),
        ("ignore_eos", 1, "true or false"),
        ("stop", [1], "a string of at most 256 characters, or a list of at most 32"),
        ("stop_token_ids", "12", "a list of at most 1024 token ids"),
        ("logit_bias", {5: 101}, "a map of at most 1024 token ids to numbers from -100 to 100"),
    ],
)
def test_a_refusal_names_the_field_and_what_it_takes(name, given, expected):
    with pytest.raises(InvalidRequest, match=f"^{name} must be {expected}") as caught:
        SamplingParams(**{name: given})
    assert caught.value.field == name


def test_the_api_reference_shows_the_ranges_that_are_checked():
    keys = ChatRequest.model_json_schema()["properties"]
    assert keys["temperature"]["anyOf"][0] == {"type": "number", "minimum": 0, "maximum": 100}
    assert (keys["n"]["minimum"], keys["n"]["maximum"]) == (1, 128)
