"""`response_format`: an answer that ends with `stop` is valid."""

import asyncio
import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

HI = [{"role": "user", "content": "hi"}]


def record(required=None, **properties):
    listed = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": listed}


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


TREE = record(
    ["leaf"], leaf={"type": "boolean"}, children={"type": "array", "items": {"$ref": "#"}}
)
SCHEMAS = [
    {},
    {"type": "object"},
    {"type": "integer", "minimum": -17, "exclusiveMaximum": 230, "multipleOf": 7},
    {"type": "number", "exclusiveMinimum": 0.25, "maximum": 1.5},
    {"type": ["string", "null"], "minLength": 2, "maxLength": 5},
    {"type": "string", "pattern": r"^[A-Z]{2}/\d{3}$"},
    {"type": "string", "format": "uuid"},
    {"type": "string", "format": "ipv4"},
    {"enum": ["größe", 'a "quote"', "line\nbreak", "😀", "<|im_end|>", 1.5, None, [1], {"a": 1}]},
    {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [{"const": "x"}, {"type": "boolean"}], "items": False},
    record(["b"], a={"type": "string"}, b={"type": "integer"}) | {"additionalProperties": False},
    record(**{"ü/ \"key\"": {"type": "null"}}) | {"additionalProperties": {"type": "boolean"}},
    {"type": "object", "patternProperties": {"^x": {"const": 1}}, "additionalProperties": False},
    {"anyOf": [record(a={"type": "null"}), {"type": "array", "maxItems": 1}]},
    {"oneOf": [record(kind={"const": "a"}), record(kind={"const": "b"}, n={"type": "integer"})]},
    {"allOf": [record(a={"type": "integer", "minimum": 5}), record(a={"maximum": 9})]},
    {"$defs": {"bit": {"enum": [0, 1]}}} | record(x={"$ref": "#/$defs/bit"}),
    TREE | {"additionalProperties": False},
]  # fmt: skip


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_every_answer_that_stops_is_valid(tiny, favour, schema):
    # The random model would gladly end at once, or write spaces for ever.
    bias = favour('"]}', 4) | favour(" \n", 3) | {"2": 8}
    choices = tiny.openai.chat.completions.create(
        model="lab", messages=HI, response_format=held_to(schema), n=12, seed=1, max_tokens=80,
        logit_bias=bias,
    ).choices  # fmt: skip
    stopped = [choice.message.content for choice in choices if choice.finish_reason == "stop"]
    assert len(stopped) >= 4
    for text in stopped:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    continent: Literal["Africa", "Asia", "Europe"]
    capital: bool


ASK = {"model": "lab", "temperature": 0, "max_tokens": 60, "response_format": City}
ASK["messages"] = [{"role": "user", "content": "Describe the city of Paris in JSON."}]


def test_the_sdk_parses_a_pydantic_model_whole_and_streamed(server):
    async def streamed():
        http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="lab", http_client=http)
        async with client, client.chat.completions.stream(**ASK) as stream:
            return await stream.get_final_completion()

    city = server.openai.chat.completions.parse(**ASK).choices[0].message.parsed
    assert city.name == "Paris"
    assert asyncio.run(streamed()).choices[0].message.parsed == city


def text_choice(server, response_format, **body):
    reply = server.complete("hi", response_format=response_format, **{"max_tokens": 40} | body)
    return reply.json()["choices"][0]


def test_a_wish_for_spaces_cannot_keep_an_object_open(tiny, favour):
    bias = favour(" \n\t", 100) | favour("}", 50)
    choice = text_choice(tiny, {"type": "json_object"}, logit_bias=bias)
    assert (choice["text"], choice["finish_reason"]) == ("{}", "stop")


@pytest.mark.parametrize("key", ["schema", "value"])
def test_a_schema_is_found_where_other_servers_take_it(tiny, key):
    assert text_choice(tiny, {"type": "json_object", key: {"const": [7]}})["text"] == "[7]"


@pytest.mark.parametrize(
    "form",
    [
        {"type": "json", "value": {"const": [7]}},
        {"type": "json", "value": '{"const": [7]}'},
        {"type": "json_schema", "value": {"name": "seven", "schema": {"const": [7]}}},
        {"type": "regex", "value": r"\[7\]"},
    ],
)
def test_tgis_types_of_response_format_are_served(tiny, form):
    reply = tiny.complete("hi", "chat", response_format=form).json()
    assert reply["choices"][0]["message"]["content"] == "[7]"


@pytest.mark.parametrize("choice", ["second", {"function": {"name": "second"}}])
def test_tgis_ways_to_name_a_tool_are_served(tiny, choice):
    tools = [{"type": "function", "function": {"name": name}} for name in ("first", "second")]
    reply = tiny.complete("hi", "chat", tools=tools, tool_choice=choice, max_tokens=200).json()
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "second"


def test_an_answer_that_is_cut_never_ends_with_stop(tiny, favour):
    pair = held_to({"const": [1, 2]})
    for cut in ({"max_tokens": 2}, {"stop": ","}, {"stop_token_ids": [*map(int, favour(",", 0))]}):
        choice = text_choice(tiny, pair, **cut)
        assert (choice["text"], choice["finish_reason"]) == ("[1", "length")
    assert text_choice(tiny, pair, stop="]!")["finish_reason"] == "stop"


def test_min_tokens_lengthens_an_answer_only_as_far_as_its_grammar_allows(tiny):
    eager = {"logit_bias": {"2": 100}, "min_tokens": 3}
    number = {"type": "integer", "minimum": 1}
    assert len(text_choice(tiny, held_to(number), **eager)["text"]) == 3
    assert text_choice(tiny, held_to({"const": 5}), **eager)["text"] == "5"


def chain(links, depth):
    def nested(schema):
        for _ in range(depth):
            schema = {"additionalProperties": schema}
        return schema

    definitions = {str(at): nested({"$ref": f"#/$defs/{at + 1}"}) for at in range(links)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(links): {"not": {}}}}


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {"type": "null"}, "x-guidance": {"lenient": True}}, '"not"'),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        (record(a=record(b={"type": "array", "uniqueItems": True})), "the property a.b"),
        ({"type": "string", "pattern": "(?=a)"}, "look-"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "minimum (3)"),
        ({"$ref": "#/missing"}, "/missing"),
        ({"$ref": "#"}, "no text can satisfy"),
        ({"maximum": float("inf")}, "not valid JSON"),
        (record(**{f"p{at}": {} for at in range(5001)}), "5000 keys"),
        ({"pattern": "a?" * 9000}, "16384 characters"),
        ({"enum": list(range(50_000))}, "262144 characters"),
        (chain(2400, 0), '"not"'),  # reached only through a recursion as deep as the limits allow
        (chain(95, 50), '"not"'),
    ],
    ids=range(14),
)
def test_a_schema_that_cannot_be_enforced_is_refused_before_the_stream(tiny, schema, reason):
    body = {"messages": HI, "stream": True, "response_format": held_to(schema)}
    reply = tiny.http.post("/v1/chat/completions", content=json.dumps(body))
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, "response_format")
    assert reason in error["message"]
    assert "%json" not in error["message"]


def test_ignore_eos_is_refused_with_a_grammar(tiny):
    reply = tiny.complete("hi", response_format={"type": "json_object"}, ignore_eos=True)
    assert reply.json()["error"]["param"] == "ignore_eos"
