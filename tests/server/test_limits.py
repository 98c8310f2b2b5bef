"""Past a limit comes a refusal that names it and costs little. At the limit a request is served."""

import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest

from paceline.engine.inputs import logprob_limit as room
from paceline.protocols.wire import MAX_NESTING
from paceline.server.http import memory
from paceline.server.http.body import MAX_BODY_BYTES
from tests.serving import PATIENCE_SECONDS, read_reply, wait_until

CHAT, TEXT, DECIDE = "/v1/chat/completions", "/v1/completions", "/v1/systemone"
TGI = ("/", "/generate", "/generate_stream")
JSON_ROUTES = (CHAT, TEXT, DECIDE, *TGI, "/tokenize", "/detokenize", "/v1/batches", "/ui/what-if")
JSON_ROUTES += (
    "/v1/responses",
    "/v1/responses/input_tokens",
    "/v1/messages",
    "/v1/messages/count_tokens",
    *("/api/chat", "/api/generate", "/api/show"),
)
POOLING_ROUTES = ("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/api/embed", "/api/embeddings")
HI = [{"role": "user", "content": "hi"}]
NOUL = {"type": "noul"}

# Several times what the costliest refusal takes, and far less than one that has lost its limit.
CAP_BYTES = 200 * 2**20
CAP_CPU_SECONDS = 3


def refusal(server, path, body, headers=None):
    """The text of a refusal, which must be short, and have kept the server under the caps."""
    data = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":"))
    server.http.get("/info")  # it has finished loading
    process = psutil.Process(server.process.pid)
    peak = before = process.memory_info().rss
    began = sum(process.cpu_times()[:2])
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(server.http.post, path, content=data, headers=headers)
        while wait([sending], 0.005).not_done:
            peak = max(peak, process.memory_info().rss)
    assert peak - before < CAP_BYTES
    assert sum(process.cpu_times()[:2]) - began < CAP_CPU_SECONDS
    reply = sending.result()
    assert reply.status_code in (400, 413, 422), reply.text[:200]
    assert len(reply.text) < 2000
    return reply.text


@pytest.mark.parametrize("path", JSON_ROUTES + POOLING_ROUTES)
def test_every_route_bounds_its_body(request, path):
    server = request.getfixturevalue("application" if path in POOLING_ROUTES else "server")
    bomb = gzip.compress(bytes(2**20)) * 1000
    assert "4 MiB" in refusal(server, path, bomb, {"Content-Encoding": "gzip"})
    assert "4 MiB" in refusal(server, path, bytes(MAX_BODY_BYTES + 1))
    assert "200 deep" in refusal(server, path, b'{"a":' * 10_000 + b"1" + b"}" * 10_000)
    assert "200000 opening" in refusal(server, path, b'{"a":[' + b"[]," * 10**6 + b"0]}")


def test_nesting_ends_exactly_at_its_limit(server):
    def status(levels):
        inner = "[" * (levels - 1) + "0" + "]" * (levels - 1)
        body = f'{{"tokens": [], "deep": {inner}}}'
        return server.http.post("/detokenize", content=body).status_code

    assert (status(MAX_NESTING), status(MAX_NESTING + 1)) == (200, 400)


def test_others_are_served_while_a_body_is_decompressed(serve, tiny_model, monkeypatch):
    began, may_end = threading.Event(), threading.Event()

    def slow(packed, encoding):
        began.set()
        assert may_end.wait(PATIENCE_SECONDS)
        return gzip.decompress(packed)

    monkeypatch.setattr("paceline.server.http.body._decompress", slow)
    server, packed = serve(tiny_model()), gzip.compress(b'{"prompt": "hi"}')
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(
            server.http.post, TEXT, content=packed, headers={"Content-Encoding": "gzip"}
        )
        assert began.wait(PATIENCE_SECONDS)
        assert server.complete("hi").status_code == 200
        may_end.set()
    assert sent.result().status_code == 200


def test_the_routes_that_read_json_are_all_listed_here(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    bodies = {path: paths[path].get("post", {}).get("requestBody", {}) for path in paths}
    documented = {path for path in paths if "application/json" in bodies[path].get("content", ())}
    assert documented == {*JSON_ROUTES, *POOLING_ROUTES} - {"/ui/what-if"}


def keys(count, value=0):
    return dict.fromkeys(map(str, range(count)), value)


def tools(count, name="f"):
    return [{"type": "function", "function": {"name": f"{name}{n}"}} for n in range(count)]


def openai(**fields):
    return [(CHAT, {"messages": HI, **fields}), (TEXT, {"prompt": "hi", **fields})]


def tgi(inputs="hi", **parameters):
    return [(path, {"inputs": inputs, "parameters": parameters}) for path in TGI]


def chat(**fields):
    return [(path, {"messages": HI, **fields}) for path in (CHAT, "/tokenize")]


def agents(said, **fields):
    return to("/v1/responses", input=said, **fields) + to("/v1/messages", messages=said, **fields)


def decide(questions=None, state="x"):
    return [(DECIDE, {"model": "m", "state": state, "questions": questions or {"q": NOUL}})]


def held_to(schema):
    wanted = {"type": "json_schema", "schema": schema}
    return openai(response_format=wanted) + tgi(grammar={"type": "json", "value": schema})


def to(path, **body):
    return [(path, body)]


HUGE = 10**6
TEXT_BLOCK = {"type": "text", "text": "a"}
BATCH = {"input_file_id": "", "endpoint": TEXT}
SCORED = {"echo": True, "logprobs": 20, "max_tokens": 0}
# What the refusal must say, and the requests that get it.
TOO_BIG = {
    "n": ("128", lambda: openai(n=10**9) + tgi(best_of=10**9)),
    "prompts": ("1024", lambda: to(TEXT, prompt=["a"] * HUGE)),
    "listed tokens": ("1048576", lambda: to(TEXT, prompt=[[5] * 8000] * 200)),
    "stops": ("32", lambda: openai(stop=[""] * HUGE) + tgi(stop=[0] * HUGE)),
    "a stop": ("256", lambda: openai(stop="a" * HUGE) + tgi(stop=["a" * HUGE])),
    "stop tokens": ("1024", lambda: openai(stop_token_ids=[0] * HUGE)),
    "biases": ("1024", lambda: openai(logit_bias=keys(20_000))),
    "user": ("1024", lambda: openai(user="a" * HUGE)),
    "logprobs": ("2097152", lambda: to(TEXT, prompt="a", n=128, logprobs=20, max_tokens=999)),
    "scored prompts": ("2097152", lambda: to(TEXT, prompt=[5] * 999, n=128, **SCORED)),
    "full text": ("16777216", lambda: tgi("a" * HUGE, best_of=17, return_full_text=True)),
    "a word": ("8192", lambda: to(TEXT, prompt="a" * 4 * HUGE) + tgi("1" * 4 * HUGE)),
    "a message": ("8192", lambda: chat(messages=[{"role": "user", "content": "1" * 4 * HUGE}])),
    "messages": ("8192", lambda: chat(messages=HI * 100_000)),
    "items": ("8192", lambda: agents(HI * 100_000)),
    "blocks": ("8192", lambda: agents([{"role": "user", "content": [TEXT_BLOCK] * 140_000}])),
    "agents' tools": ("512", lambda: agents(HI, tools=[{"name": "f"}] * 100_000)),
    "template variables": ("8192", lambda: chat(chat_template_kwargs={"a": "1" * HUGE})),
    "tools": ("512", lambda: chat(tools=[0] * HUGE)),
    "a tool's name": ("128", lambda: chat(tools=tools(1, "a" * HUGE))),
    "schema keys": ("5000", lambda: held_to({"properties": keys(50_000, True)})),
    "key patterns": ("64", lambda: held_to({"items": {"patternProperties": keys(3000, True)}})),
    "a schema": ("262144", lambda: held_to({"enum": [0] * 100_000})),
    "a schema as text": ("262144", lambda: tgi(grammar={"type": "json", "value": "0" * HUGE})),
    "a pattern": ("16384", lambda: tgi(grammar={"type": "regex", "value": "a?" * HUGE})),
    "a state": ("256000", lambda: decide(state="a" * 4 * HUGE)),
    "questions": ("1024", lambda: decide(keys(300_000))),
    "options": ("255", lambda: decide({"q": {"type": "choice", "criteria": keys(300_000)}})),
    "levels": ("10", lambda: decide({"q": {"type": "score", "criteria": [0] * 2 * HUGE}})),
    "an instruction": ("8000", lambda: decide({"q": NOUL | {"instructions": "a" * HUGE}})),
    "text to count": ("500000", lambda: to("/tokenize", inputs="a" * HUGE)),
    "tokens": ("500000", lambda: to("/detokenize", tokens=[0] * HUGE)),
    "bad tokens": ("tokens.0", lambda: to("/detokenize", tokens=[""] * 500_000)),
    "metadata": ("16", lambda: to("/v1/batches", **BATCH, metadata=keys(100_000))),
}  # fmt: skip


@pytest.mark.parametrize("what", TOO_BIG)
def test_too_big_is_refused_with_its_limit(server, what):
    limit, requests = TOO_BIG[what]
    for path, body in requests():
        assert limit in refusal(server, path, body)


def test_a_request_at_every_limit_is_served(serve, tiny_model):
    server = serve(tiny_model(vocab_size=2048, max_position_embeddings=16384))
    most = {
        "n": 128,
        "stop": [f"{n:x>256}" for n in range(32)],
        "stop_token_ids": list(range(1024)),
        "logit_bias": keys(1024),
        "user": "u" * 1024,
        "max_tokens": 1,
    }
    assert len(server.complete(["a"] * 8, logprobs=20, **most).json()["choices"]) == 1024
    body = {"messages": HI, "tools": tools(128), "tool_choice": "required", "max_tokens": 1}
    assert server.http.post(CHAT, json=body).status_code == 200
    ((_, body),) = decide(keys(1024, NOUL))
    assert len(server.http.post(DECIDE, json=body).json()["answers"]) == 1024


def test_only_an_open_ended_answer_is_cut_to_the_logprobs_allowed(serve, tiny_model, monkeypatch):
    monkeypatch.setattr(room, "MAX_LOGPROBS_IN_ALL", 120)
    server = serve(tiny_model())

    def lengths(**body):
        reply = server.complete(["ab", "cd"], n=2, logprobs=2, ignore_eos=True, **body).json()
        assert all(choice["finish_reason"] == "length" for choice in reply.get("choices", ()))
        return {len(choice["logprobs"]["tokens"]) for choice in reply.get("choices", ())}

    assert lengths(max_tokens=10) == lengths(max_tokens=HUGE) == {10}
    assert lengths(max_tokens=HUGE, echo=True) == {2 + 8}  # the prompts' own come off
    assert lengths(max_tokens=11) == lengths(max_tokens=HUGE, min_tokens=11) == set()
    assert server.complete([5] * 2040, min_tokens=10**30, max_tokens=10**30).status_code == 200


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b'{"prompt": "hi"}'.ljust(100_000), {}),
        (gzip.compress(b'{"prompt": "hi"}'.ljust(100_000)), {"Content-Encoding": "gzip"}),
        (b'{"prompt": "hi", "n": 50}', {}),
        (json.dumps({"prompt": ["a" * 1200] * 2}).encode(), {}),
    ],
    ids=["plain", "compressed", "choices", "tokens"],
)
def test_large_requests_share_one_bound_on_memory(serve, tiny_model, monkeypatch, body, headers):
    wait_until(lambda: memory._reserved_bytes == 0)
    monkeypatch.setattr(memory, "MAX_RESERVED_BYTES", 250_000)
    server = serve(tiny_model())
    server.gate.hold()
    with ThreadPoolExecutor() as pool:
        queued = [pool.submit(server.http.post, TEXT, content=body, headers=headers) for _ in "ab"]
        wait_until(lambda: server.awaited == 2)
        refused = server.http.post(TEXT, content=body, headers=headers)
        small = server.send("hi")
        wait_until(lambda: server.awaited == 3)
        server.gate.allow()
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert [read_reply(small)[0], *(each.result().status_code for each in queued)] == [200] * 3
    wait_until(lambda: memory._reserved_bytes == 0)


def test_a_generous_limit_is_cut_to_the_room_left_on_every_route(serve, tiny_model):
    server = serve(tiny_model(), max_model_len=64)
    endless = {"ignore_eos": True, "temperature": 0}
    for generous in (HUGE, 2**31, 10**30):
        asked = openai(max_tokens=generous, **endless)
        for path, body in [*asked, openai(max_completion_tokens=generous, **endless)[0]]:
            assert server.http.post(path, json=body).json()["usage"]["total_tokens"] == 64
        endless_text = {"type": "regex", "value": "a{99}"}
        for path, body in tgi(max_new_tokens=generous, truncate=generous, grammar=endless_text):
            assert f'{"a" * 62}"' in server.http.post(path, json=body).text
    assert server.http.get("/run").status_code == server.http.get("/metrics").status_code == 200
