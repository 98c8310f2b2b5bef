"""Ollama's routes, through its own client."""

import json

import numpy as np
import ollama
import pytest

from paceline.errors import Unavailable
from paceline.server.http import responses
from paceline.server.http.failures import stream_ending
from tests.conftest import MINILM, MS_MARCO

HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "num_predict": 12}


def client_of(server, **options):
    return ollama.Client(server.url, trust_env=False, verify=False, **options)


@pytest.fixture
def client(stage):
    return client_of(stage)


def get_weather(city: str, days: int | None = None) -> str:
    """The weather in a city.

    Args:
        city: Its name
    """


@pytest.mark.parametrize(
    ("options", "openais"),
    [
        ({"temperature": 0, "num_ctx": 64}, {"temperature": 0}),
        ({"seed": 5, "top_k": 9, "stop": [" is"]}, {"seed": 5, "top_k": 9, "stop": [" is"]}),
        ({"temperature": 0, "repeat_penalty": 9}, {"temperature": 0, "repetition_penalty": 9}),
        ({"temperature": 0, "repeat_penalty": 9, "repeat_last_n": 0}, {"temperature": 0}),
    ],
)
def test_a_real_model_says_what_it_says_on_openais_route(server, options, openais):
    question, client = "What is the capital of France?", client_of(server)
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 8, **openais}
    expected = server.http.post("/v1/chat/completions", json=body).json()
    (choice,), usage = expected["choices"], expected["usage"]
    options = options | {"num_predict": 8}

    reply = client.chat("any:latest", body["messages"], options=options)
    assert (reply.model, reply.message.content) == ("any:latest", choice["message"]["content"])
    assert (reply.done, reply.done_reason) == (True, choice["finish_reason"])
    assert reply.prompt_eval_count == usage["prompt_tokens"]
    assert reply.eval_count == usage["completion_tokens"]
    assert 1e5 < reply.prompt_eval_duration + reply.eval_duration < reply.total_duration
    lines = list(client.generate("any", question, options=options, stream=True))
    assert "".join(line.response for line in lines) == reply.message.content
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]


def test_a_format_holds_the_answer(server):
    schema = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}
    client, closed = client_of(server), schema | {"additionalProperties": False}
    assert json.loads(client.chat("m", HI, format=closed).message.content) == {"n": 7}
    assert client.generate("m", "Hi", format="json", raw=True, options=GREEDY).response[0] == "{"


def test_a_stream_is_the_default_and_has_thoughts_apart(stage, client):
    stage.will_say("Hé", thought="Hm")
    reply = stage.http.post("/api/chat", json={"messages": HI, "logprobs": True})
    assert reply.headers.get_list("content-type") == ["application/x-ndjson"]
    *pieces, last = map(json.loads, reply.text.removesuffix("\n").split("\n"))
    assert "".join(piece["message"]["content"] for piece in pieces) == "Hé"
    assert "".join(piece["message"].get("thinking", "") for piece in pieces) == "Hm"
    assert sum(len(piece["logprobs"]) for piece in pieces) == last["eval_count"]
    assert last["total_duration"] == round(last["timing"]["total_ms"] * 1e6)

    assert client.chat("m", HI, think=True).message.thinking == "Hm"
    assert client.generate("m", "Hi", think="high").thinking == "Hm"
    stage.will_say("Hé")
    assert client.chat("m", HI, think=False).message.thinking is None
    assert stage.prompt.endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize("stream", [False, True])
def test_tools_there_and_back(stage, client, stream):
    calls = [("get_weather", {"city": "Paris", "days": 2}), ("get_weather", {"city": "Rome"})]
    stage.will_say(calls=calls)
    reply = client.chat("m", HI, tools=[get_weather], stream=stream)
    lines = list(reply) if stream else [reply]
    (message,) = (line.message for line in lines if line.message.tool_calls)
    assert [(it.function.name, it.function.arguments) for it in message.tool_calls] == calls
    assert lines[-1].done_reason == "stop" and "The weather in a city." in stage.prompt

    stage.will_say("Fine.")
    results = [{"role": "tool", "tool_name": "get_weather", "content": it} for it in ("sun", "")]
    assert (
        client.chat("m", [*HI, message, *results], tools=[get_weather]).message.content == "Fine."
    )
    assert '{"city": "Rome"}' in stage.prompt and "tool\nsun<|im_end|>" in stage.prompt


def test_a_call_that_is_cut_short_is_not_given(stage, client):
    stage.will_say(calls=[("get_weather", {"city": "Paris"})])
    reply = client.chat("m", HI, tools=[get_weather], options={"num_predict": 50})
    assert (reply.message.tool_calls, reply.done_reason) == (None, "length")


def test_generate_with_a_system_message_a_context_or_no_template(stage, client):
    stage.will_say("Yes")
    first = client.generate("m", "One", system="Be kind.")
    before = stage.prompt
    assert before.startswith("<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\nOne<")
    client.generate("m", "Two", context=first.context)
    assert stage.prompt.startswith(f"{before}Yes<|im_end|><|im_start|>user\nTwo<")
    assert client.generate("m", "One", raw=True).context is None and stage.prompt == "One"
    client.chat("m", [*HI, {"role": "assistant", "content": "Well,"}])
    assert stage.prompt.endswith("Well,")


@pytest.mark.parametrize("key", ["user", "cache_salt"])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat", {"messages": [{"role": "user", "content": "c" * 64}]}),
        ("generate", {"prompt": "g" * 64}),
        ("generate", {"prompt": "r" * 64, "raw": True}),
        ("generate", {"prompt": "a", "system": "s" * 64, "context": [77] * 64}),
    ],
)
def test_users_and_salts_share_no_cached_work(stage, key, path, body):
    def is_cached(owner):
        before = stage.engine.stats.cached_tokens
        stage.http.post(f"/api/{path}", json=body | {key: owner}).raise_for_status()
        return stage.engine.stats.cached_tokens > before

    stage.will_say("Yes")
    assert [is_cached(owner) for owner in "aab"] == [False, True, False]


def test_an_empty_request_only_loads(stage, client):
    stage.will_say("Unsaid")
    (loaded,) = client.generate("m", stream=True)
    assert (loaded.response, loaded.done, loaded.done_reason) == ("", True, "load")
    assert client.chat("m").done_reason == "load"


def test_a_waiting_stream_stays_readable_and_ends_with_its_error(stage, client, monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.01)
    stage.gate.hold()
    lines = client.chat("m", HI, stream=True)
    assert (next(lines).message.content, next(lines).done) == ("", False)
    stage.gate.error = RuntimeError("on purpose")
    stage.gate.allow()
    with pytest.raises(ollama.ResponseError, match="step"):
        list(lines)
    stage.gate.error = None
    assert stream_ending({"path": "/api/chat"}, Unavailable("lost")) == '{"error":"lost"}\n'


@pytest.mark.parametrize(
    ("call", "status", "words"),
    [
        (lambda c: c.pull("m"), 501, "paceline models pull"),
        (lambda c: list(c.pull("m", stream=True)), 501, "never starts a download"),
        (lambda c: c.create("m", from_="n"), 501, "no Modelfiles"),
        (lambda c: c.delete("m"), 501, "paceline models rm"),
        (lambda c: c.generate("m", "Hi", images=[b"png"]), 400, "images are not supported"),
        (lambda c: c.chat("m", [HI[0] | {"images": [b"png"]}]), 400, "messages.0: images"),
        (lambda c: c.generate("m", "def", suffix="end"), 400, "suffix is not supported"),
        (lambda c: c.generate("m", keep_alive=0), 400, "cannot unload"),
        (lambda c: c.generate("m", "Hi", context=[10**6]), 400, "context takes token ids"),
        (lambda c: c.generate("m", "a" * 3000), 400, "2048"),
        (lambda c: c.chat("m", HI, options={"top_p": 7}), 400, "options.top_p"),
        (lambda c: c.chat("m", HI, options={"typical_p": 0.5}), 400, "typical_p is not"),
        (lambda c: c.embed("m", "Hi"), 400, "embed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_says_why(client, call, status, words):
    with pytest.raises(ollama.ResponseError) as refusal:
        call(client)
    assert refusal.value.status_code == status and words in refusal.value.error


def test_the_key_is_needed(serve, tiny_model):
    server = serve(tiny_model(), api_key="secret", threads=1)
    with pytest.raises(ollama.ResponseError, match=r"^this server needs its API key.*401"):
        client_of(server).list()
    assert client_of(server, headers={"Authorization": "Bearer secret"}).list().models


def test_embed(application):
    client, texts = client_of(application), ["A cat.", "A dog."]
    expected = application.openai.embeddings.create(model=MINILM, input=texts)
    reply = client.embed(f"{MINILM}:latest", texts)
    assert reply.embeddings == [each.embedding for each in expected.data]
    assert reply.prompt_eval_count == expected.usage.prompt_tokens
    assert client.embeddings(MINILM, texts[0]).embedding == reply.embeddings[0]
    assert np.shape(client.embed(MINILM, "A cat.", dimensions=8).embeddings) == (1, 8)
    assert client.embed(MINILM).embeddings == client.embeddings(MINILM).embedding == []
    with pytest.raises(ollama.ResponseError, match="256"):
        client.embed(MINILM, "word " * 300)
    assert client.embed(MINILM, "word " * 300, truncate=True).prompt_eval_count == 256


def test_list_show_and_ps(application, smol):
    client = client_of(application)
    chat, embedder, _ = listed = client.list().models
    assert [model.model for model in listed] == [smol.name, MINILM, MS_MARCO]
    assert (chat.details.family, chat.details.parameter_size) == ("llama", "134.52M")
    assert chat.size == 2 * smol.description.parameters and chat.digest != embedder.digest

    shown = client.show(MINILM)
    assert shown.capabilities == ["embedding"]
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 256
    assert client.show(smol.name).capabilities == ["completion", "tools"]
    with pytest.raises(ollama.ResponseError, match=f"{MINILM}.*404"):
        client.show("llama3")

    client.generate(smol.name)
    running = {model.model: model for model in client.ps().models}
    assert running[smol.name].size > smol.description.parameters
    assert application.http.get("/api/version").json()["version"].count(".") == 2
