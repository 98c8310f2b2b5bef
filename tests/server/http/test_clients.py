"""What clients rely on from any route: other spellings, dates, keep-alives and a full context."""

import socket
import time
from contextlib import closing
from email.utils import parsedate_to_datetime

import openai
import pytest

from paceline.server.http import responses
from paceline.server.http.body import MAX_BODY_BYTES
from tests.routes import ROUTES, STREAMING, error_message, spelled
from tests.serving import InProcess

HI = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
KEY = {"Authorization": "Bearer lab"}


@pytest.fixture(scope="module")
def keyed(tiny_model):
    with closing(InProcess(tiny_model(), threads=1, api_key="lab", max_model_len=256)) as server:
        yield server


@pytest.mark.parametrize(
    "path",
    [
        "/chat/completions",
        "/v1//chat/completions",
        "//v1/chat/completions/",
        "/v1/v1/chat/completions",
    ],
)
def test_another_spelling_is_the_same_route_behind_the_same_guards(keyed, path):
    url = keyed.url + path
    assert keyed.http.post(url, json=HI, headers=KEY).json()["object"] == "chat.completion"
    assert keyed.http.post(url, json=HI).status_code == 401
    assert keyed.http.post(url, content=bytes(MAX_BODY_BYTES + 1), headers=KEY).status_code == 413


def test_the_list_of_models_is_found_by_any_spelling_and_a_name_keeps_its_slashes(keyed):
    for path in ("/v1/models/", "/models", "/v1//models//"):
        assert keyed.http.get(path, headers=KEY).json()["data"]
        assert keyed.http.get(path).status_code == 401
    head = keyed.http.head("/v1/models", headers=KEY)
    assert (head.status_code, head.content) == (200, b"")
    assert keyed.http.head("/v1/models").status_code == 401
    assert keyed.http.post(f"{keyed.url}//", json={"inputs": "hi"}).status_code == 401


def test_a_models_name_keeps_its_slashes(serve, tiny_model):
    server = serve(tiny_model(), threads=1, served_model_name="/srv//m/")
    assert server.http.get("/models//srv//m/").json()["id"] == "/srv//m/"


def test_every_reply_is_dated(keyed):
    began = time.time()
    for reply in (keyed.http.get("/health"), keyed.http.get("/info")):
        assert began - 1 <= parsedate_to_datetime(reply.headers["date"]).timestamp() <= time.time()
    with socket.create_connection(("127.0.0.1", keyed.port)) as connection:
        connection.sendall(b"not HTTP\r\n\r\n")
        assert b"\r\ndate: " in connection.recv(4096)


@pytest.mark.parametrize("route", STREAMING)
def test_a_stream_that_waits_is_kept_alive(keyed, route, monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.02)
    path, body = spelled(route, "hi", stream=True, max_tokens=2)
    keyed.gate.hold()
    with keyed.http.stream("POST", path, json=body, headers=KEY) as reply:
        pieces = reply.iter_text()
        early = "".join(next(pieces) for _ in range(3))
        keyed.gate.allow()
        assert '"timing"' not in early
        assert '"timing"' in "".join(pieces)


def test_the_sdk_skips_keep_alives(keyed, monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.01)
    keyed.gate.hold()
    stream = keyed.openai.chat.completions.create(model="lab", stream=True, **HI)
    time.sleep(0.1)
    keyed.gate.allow()
    assert [chunk.choices[0].finish_reason for chunk in stream] == ["length"]


WORDS = {
    "tgi": "`inputs` must have less than 256 tokens. Given: ",
    "messages": " tokens > 255 maximum",
    "decision": "tokens",
    "ollama": "256",
}


@pytest.mark.parametrize("length", [300, 100_000])
@pytest.mark.parametrize("route", ROUTES)
def test_a_full_context_is_told_in_each_protocols_own_words(keyed, route, length):
    path, body = spelled(route, "a" * length)
    message = error_message(route, keyed.http.post(path, json=body, headers=KEY).text)
    assert WORDS.get(route, "maximum context length is 256 tokens") in message


@pytest.mark.parametrize("prompt", ["a" * 300, ["a", "a" * 100_000], [5] * 600])
def test_a_full_context_has_openais_code(keyed, prompt):
    with pytest.raises(openai.BadRequestError) as refused:
        keyed.openai.completions.create(model="lab", prompt=prompt)
    assert refused.value.code == "context_length_exceeded"
    assert "context_length_exceeded" in str(refused.value)  # where LangChain looks
