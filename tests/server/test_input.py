"""Ordinary forms are served, and a client's mistake is a 4xx that names it."""

import gzip
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.protocols.openai.requests import ChatRequest, CompletionRequest, StreamOptions
from paceline.protocols.tgi.requests import Parameters
from paceline.protocols.tokens import TokenizeRequest
from paceline.server.http.body import MAX_BODY_BYTES
from tests.routes import ROUTES, error_message

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "hi"}]
BASE = {CHAT: {"messages": HI, "max_tokens": 2}, TEXT: {"prompt": "hi", "max_tokens": 2}}


def post(server, path, **changes):
    # `json.dumps` writes NaN and lone surrogates, as careless clients do.
    return server.http.post(path, content=json.dumps(BASE[path] | changes))


def refusal(reply, status=400):
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(("path", "schema"), [(CHAT, ChatRequest), (TEXT, CompletionRequest)])
def test_every_optional_field_may_be_null(server, path, schema):
    nulls = dict.fromkeys([*schema.model_fields.keys() - BASE[path].keys(), "tools", "echo"])
    assert post(server, path, **nulls).status_code == 200


def test_parts_and_the_developer_role_give_the_plain_prompt(server):
    def outcome(role, content):
        messages = [{"role": role, "content": content}, *HI]
        return post(server, CHAT, messages=messages, temperature=0, logprobs=True).json()["choices"]

    parts = [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind."}]
    assert outcome("developer", parts) == outcome("system", "Be brief.\nBe kind.")


def test_max_completion_tokens_wins_over_its_older_name(server):
    reply = post(server, CHAT, max_completion_tokens=3, ignore_eos=True)
    assert reply.json()["usage"]["completion_tokens"] == 3


def test_the_servers_own_reply_can_be_sent_back(server):
    create = server.openai.chat.completions.create
    message = create(model="lab", messages=HI, max_tokens=2).choices[0].message
    again = create(
        model="lab", messages=[*HI, message, *HI, message.model_dump(), *HI], max_tokens=1
    )
    assert again.usage.completion_tokens == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_curls_default_content_type_is_served(server, encoding):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    body = json.dumps(BASE[CHAT]).encode(encoding)
    assert server.http.post(CHAT, content=body, headers=form).status_code == 200


PARAMETERS = dict.fromkeys([*Parameters.model_fields, "typical_p", "watermark", "adapter_id"])
NOUL = {"type": "noul", "instructions": None, "criteria": {"true": None, "false": None}}
GENERATION = {
    "inputs": "hi",
    "parameters": PARAMETERS | {"max_new_tokens": 1, "colour": "teal"},
    "stream": None,
    "options": {"wait_for_model": True},
}
ORDINARY = [
    *((path, GENERATION) for path in ("/", "/generate", "/generate_stream", "/tokenize")),
    ("/tokenize", dict.fromkeys(TokenizeRequest.model_fields) | {"messages": HI, "colour": 1}),
    ("/detokenize", {"tokens": [5], "model": None, "colour": "teal"}),
    ("/v1/systemone", {"model": "m", "state": "hi", "questions": {"q": NOUL}, "assets": None}),
]


@pytest.mark.parametrize(("path", "body"), ORDINARY)
def test_the_other_routes_take_nulls_unknown_keys_and_curls_content_type(server, path, body):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    reply = server.http.post(path, content=json.dumps(body).encode("utf-8-sig"), headers=form)
    assert reply.status_code == 200, reply.text


def test_a_batch_takes_them_too(serve, tiny_model, tmp_path):
    http = serve(tiny_model(), data_dir=str(tmp_path)).http
    file = http.post("/v1/files", data={"purpose": "batch"}, files={"file": b"{}"}).json()
    body = dict.fromkeys(("completion_window", "metadata", "output_expires_after"))
    body |= {"input_file_id": file["id"], "endpoint": TEXT, "colour": "teal"}
    assert http.post("/v1/batches", content=json.dumps(body)).status_code == 200


def test_nested_fields_may_be_null(server):
    function = {"name": "f", "description": None, "parameters": None, "strict": None}
    schema = {"name": None, "description": None, "strict": None, "schema": {}}
    call = {"id": None, "type": "function", "function": {"name": "f", "arguments": None}}
    unset = dict.fromkeys(("name", "content", "refusal", "audio", "function_call", "tool_calls"))
    messages = [
        *HI,
        {"role": "assistant", **unset},
        {"role": "assistant", **unset, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": None, "content": [{"type": "text", "text": "7"}]},
    ]
    for changes in (
        {"messages": messages, "tools": [{"type": "function", "function": function}]},
        {"response_format": {"type": "json_schema", "json_schema": schema}},
        {"response_format": {"type": "text", "json_schema": None}},
        {"stream": True, "stream_options": dict.fromkeys(StreamOptions.model_fields)},
    ):
        assert post(server, CHAT, **changes).status_code == 200


def test_an_offer_of_http2_is_passed_over(server):
    offer = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAMAAABk",
    }
    assert server.http.post(CHAT, json=BASE[CHAT], headers=offer).status_code == 200


def test_values_that_ask_for_nothing_are_served(server):
    habits = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "stop": []}
    assert post(server, CHAT, **habits, store=False, top_k=-1, n=1.0, user="").status_code == 200
    assert post(server, TEXT, echo=False, best_of=1, logprobs=False, stop="").status_code == 200


def test_an_unknown_key_is_ignored_and_logged_once(server):
    for path in (CHAT, TEXT):
        assert post(server, path, **{"favourite\ncolour": "secret teal"}).status_code == 200
    assert server.log.count(r"unknown request key 'favourite\ncolour'") == 1
    assert "teal" not in server.log


BAD_VALUES = [
    ("top_k", 2**40), ("top_k", -2), ("top_k", 1.5), ("top_p", 7), ("top_p", "0.5"),
    ("temperature", float("nan")), ("temperature", float("inf")), ("temperature", -1),
    ("temperature", 10**400), ("temperature", True), ("min_p", 2), ("seed", 2**64), ("seed", "x"),
    ("n", 0), ("n", 10**9), ("max_tokens", 0), ("max_tokens", -5), ("max_tokens", [1]),
    ("stop", 5), ("stop", ["a"] * 1000), ("stop", "a" * 1000), ("presence_penalty", 3),
    ("frequency_penalty", -3), ("repetition_penalty", 0), ("logit_bias", {"49152": 1}),
    ("logit_bias", {"-1": 1}), ("logit_bias", {"5": float("nan")}), ("logit_bias", [5]),
    ("logprobs", 21), ("ignore_eos", "yes"), ("stream", "yes"), ("stream_options", 1),
    ("service_tier", "gold"), ("user", 5), ("model", {}),
    ("min_tokens", 3), ("min_tokens", -1), ("stop_token_ids", [49152]), ("stop_token_ids", 5),
    ("tools", 5), ("tool_choice", "required"), ("tool_choice", "some"), ("echo", "yes"),
    ("response_format", {"type": "json_schema"}), ("chat_template_kwargs", {"messages": []}),
    ("n_predict", "x"), ("repeat_penalty", 0),
    # Known, and not supported:
    ("best_of", 2), ("suffix", "end"), ("guided_json", {}), ("prompt_logprobs", 1),
    ("regex", "a"),
]  # fmt: skip


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_a_bad_value_is_named_and_harms_no_neighbour(server, path):
    def neighbour():
        return server.complete("Once upon a time", max_tokens=24, logprobs=1).json()["choices"]

    with ThreadPoolExecutor() as pool:
        beside = pool.submit(neighbour)
        for field, value in BAD_VALUES:
            error = refusal(post(server, path, **{"stream": True, field: value}))
            assert error["param"] == field
            assert field in error["message"]
    assert beside.result() == neighbour()


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("path", "changes", "field"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": "hi"}, "messages"),
        (CHAT, {"messages": ["hi"]}, "messages[0]"),
        (CHAT, {"messages": [{"role": "robot", "content": "4"}]}, "messages[0].role"),
        (
            CHAT,
            {"messages": [{"role": "assistant", "tool_calls": [5]}]},
            "messages[0].tool_calls[0]",
        ),
        (CHAT, {"echo": True}, "echo"),
        (CHAT, user(None), "messages[0].content"),
        (
            CHAT,
            user([{"type": "image_url", "image_url": {"url": "data:,"}}]),
            "messages[0].content[0]",
        ),
        (CHAT, user("word " * 9000), "messages"),
        (CHAT, user("word " * 700_000), "messages"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT, {"prompt": "hi"}, "prompt"),
        (TEXT, {"max_completion_tokens": 100}, "max_completion_tokens"),
        (TEXT, {"prompt": [1] * 10**6}, "prompt"),
        (TEXT, {"prompt": None}, "prompt"),
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": 5}, "prompt"),
        (TEXT, {"prompt": [1, 49152]}, "prompt"),
        (TEXT, {"prompt": [1, -1]}, "prompt"),
        (TEXT, {"prompt": [1, 2.5]}, "prompt"),
        (TEXT, {"prompt": ["a", ""]}, "prompt"),
        (TEXT, {"prompt": ["a"] * 513, "n": 2}, "prompt"),
        (TEXT, {"max_tokens": 0}, "max_tokens"),
    ],
)
def test_a_bad_prompt_is_named(server, path, changes, field):
    assert refusal(post(server, path, **changes))["param"] == field


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_a_body_that_is_no_json_object_is_refused(server, path):
    deep = b'{"user":' + b"[" * 10_000 + b"]" * 10_000 + b"}"
    wide = b'{"unknown":[' + b"[]," * 10**6 + b"0]}"
    huge_number = b'{"n":' + b"9" * 100_000 + b"}"
    for body in (
        b"",
        b'{"prompt": ',
        b"[]",
        b'{"prompt": "\xff"}',
        deep,
        wide,
        huge_number,
    ):
        assert "JSON" in refusal(server.http.post(path, content=body))["message"]


@pytest.mark.parametrize(
    ("escapes", "text"),
    [
        (r"Done \ud83d", "Done \ufffd"),
        (r"\udc00\uD83D\uDE00", "\ufffd😀"),
        (r"\ud800\u0041 \\ud800", "\ufffdA \\ud800"),
    ],
)
def test_half_a_character_is_read_as_the_replacement_character(server, escapes, text):
    body = f'{{"prompt": "{escapes}", "echo": true, "max_tokens": 0}}'
    assert server.http.post(TEXT, content=body).json()["choices"][0]["text"] == text


def test_a_huge_body_is_refused_with_little_memory(server):
    import psutil

    process = psutil.Process(server.process.pid)
    before = process.memory_info().rss
    pieces = [b" " * 2**20] * 100
    for headers in ({"Content-Length": str(100 * 2**20)}, {}):  # declared, and chunked
        error = refusal(server.http.post(CHAT, content=iter(pieces), headers=headers), 413)
        assert "4 MiB" in error["message"]
    packed = gzip.compress(pieces[0]) * 100
    reply = server.http.post(CHAT, content=packed, headers={"Content-Encoding": "gzip"})
    assert "4 MiB" in refusal(reply, 413)["message"]
    assert process.memory_info().rss - before < 30 * 2**20


def test_a_body_at_the_limit_is_served(server):
    body = json.dumps(BASE[TEXT]).encode().ljust(MAX_BODY_BYTES)
    assert server.http.post(TEXT, content=body).status_code == 200
    refusal(server.http.post(TEXT, content=body + b" "), 413)


def test_a_wrong_route_is_an_error_in_the_same_shape(server):
    assert "POST /v1/moderations" in refusal(server.http.post("/v1/moderations"), 404)["message"]
    reply = server.http.get(CHAT)
    refusal(reply, 405)
    assert reply.headers["allow"] == "POST"


def test_a_request_that_can_never_fit_gets_both_numbers(serve, tiny_model):
    small = serve(tiny_model(), kv_cache_tokens=256)
    for length in (300, 257, 256):
        error = refusal(small.complete([5] * length, stream=True))
        assert error["param"] == "prompt"
        assert f"{length} tokens" in error["message"]
        assert "256" in error["message"]
    for route in ROUTES:
        reply = small.complete("x" * 300, route, stream=True)
        assert reply.status_code == (422 if route in ("tgi", "decision") else 400)
        assert re.search(
            r"\b[34]\d\d tokens.* 25[56] \(--kv-cache", error_message(route, reply.text)
        )
        assert small.complete("hi", route, max_tokens=1).status_code == 200
    assert small.complete([5] * 255).json()["usage"]["completion_tokens"] == 1
    generous = small.complete("hi", max_tokens=1_000_000, ignore_eos=True).json()
    assert generous["usage"]["total_tokens"] == 256
    assert generous["choices"][0]["finish_reason"] == "length"
