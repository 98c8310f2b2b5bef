"""TGI's routes, through Hugging Face's own client where it has a call for them."""

import asyncio
import json
import re

import pytest
from huggingface_hub import AsyncInferenceClient, InferenceClient, constants
from huggingface_hub.errors import GenerationError, OverloadedError, ValidationError

from tests.serving import wait_until

COUNTING = "one, two, three,"
ASKED = "<|im_start|>user\nSay hi.<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


def client_of(server, kind=InferenceClient, **options):
    return kind(server.url, token="lab", **options)  # without a token it would send the user's own


def generate(server, inputs=COUNTING, path="/generate", **parameters):
    return server.http.post(path, json={"inputs": inputs, "parameters": parameters})


def stream_events(reply):
    *frames, rest = reply.text.split("\n\n")
    assert rest == ""
    return [json.loads(frame.removeprefix("data: ")) for frame in frames]


def test_details_agree_with_the_completions_route(server, smol):
    expected = server.complete(COUNTING, max_tokens=4, logprobs=2).json()["choices"][0]
    options = {"max_new_tokens": 4, "details": True, "top_n_tokens": 2}
    output = client_of(server).text_generation(COUNTING, return_full_text=False, **options)
    details = output.details
    assert output.generated_text == expected["text"] == " four, five,"
    assert (details.finish_reason, details.generated_tokens) == ("length", 4)
    assert (details.seed, details.prefill) == (None, [])
    assert [token.id for token in details.tokens] == smol.tokenizer.encode(" four, five,")
    assert [token.text for token in details.tokens] == expected["logprobs"]["tokens"]
    assert [token.logprob for token in details.tokens] == expected["logprobs"]["token_logprobs"]
    tops = [{token["text"]: token["logprob"] for token in top} for top in details.top_tokens]
    assert tops == expected["logprobs"]["top_logprobs"]


def test_prefill_scores_the_prompt(server):
    generated = generate(server, max_new_tokens=2, details=True).json()["details"]["tokens"]
    options = {"max_new_tokens": 1, "details": True, "decoder_input_details": True}
    prefill = client_of(server).text_generation(COUNTING + " four,", **options).details.prefill
    assert "".join(token.text for token in prefill) == COUNTING + " four,"
    assert prefill[0].logprob is None
    assert [t.logprob for t in prefill[-2:]] == pytest.approx([t["logprob"] for t in generated])


@pytest.mark.parametrize(
    ("inputs", "options", "reason", "ending"),
    [
        (COUNTING, {"max_new_tokens": 3}, "length", " four, five"),
        (COUNTING, {"max_new_tokens": 9, "stop": [", fi"]}, "stop_sequence", " four, fi"),
        (COUNTING, {"max_new_tokens": 2, "stop": [","]}, "length", " four,"),
        (ASKED, {"max_new_tokens": 99}, "eos_token", ""),
        ("😀😀😀😀😀😀", {"max_new_tokens": 4}, "length", "😀\ufffd"),
    ],
)
def test_a_stream_says_what_the_whole_reply_does(server, inputs, options, reason, ending):
    client, options = client_of(server), {"details": True, "return_full_text": False, **options}
    whole = client.text_generation(inputs, **options)
    *events, last = client.text_generation(inputs, stream=True, **options)
    tokens = [event.token for event in (*events, last)]
    assert [vars(token) for token in tokens] == [vars(token) for token in whole.details.tokens]
    assert [event.index for event in (*events, last)] == list(range(1, len(tokens) + 1))
    assert all(event.generated_text is None and event.details is None for event in events)
    text = "".join(token.text for token in tokens if not token.special)
    assert text == last.generated_text == whole.generated_text
    assert text.endswith(ending)
    assert last.details.finish_reason == whole.details.finish_reason == reason
    assert last.details.generated_tokens == len(tokens)
    assert (tokens[-1].special and tokens[-1].text == "<|im_end|>") == (reason == "eos_token")


def test_the_clients_other_calls(server, smol):
    client = client_of(server, provider="hf-inference")  # these two calls need it named
    assert client.health_check()
    info = client.get_endpoint_info()
    assert (info["model_id"], info["model_sha"]) == (smol.name, smol.folder.name)
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (8191, 8192)
    client = client_of(server)
    chat = {"messages": [{"role": "user", "content": "The capital of France?"}], "temperature": 0}
    whole = client.chat_completion(max_tokens=12, **chat).choices[0].message.content
    chunks = client.chat_completion(max_tokens=12, stream=True, **chat)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole
    assert "Paris" in whole

    async def streamed():
        async with client_of(server, AsyncInferenceClient) as client:
            pieces = await client.text_generation(COUNTING, max_new_tokens=2, stream=True)
            return [piece async for piece in pieces]

    assert asyncio.run(streamed()) == [" four", ","]


def test_only_the_root_gives_a_list_and_repeats_the_prompt(server):
    (at_root,) = generate(server, path="/", max_new_tokens=1).json()
    assert at_root["generated_text"] == COUNTING + " four"
    plain = generate(server, max_new_tokens=1).json()
    assert (plain["generated_text"], plain.keys()) == (" four", {"generated_text", "timing"})
    reply = generate(server, path="/generate_stream", max_new_tokens=1, return_full_text=True)
    (event,) = stream_events(reply)
    assert (event["generated_text"], event["details"]) == (COUNTING + " four", None)
    assert event["timing"]["total_ms"] > 0
    assert reply.headers["x-compute-characters"] == str(len(COUNTING))


def test_the_timing_headers_are_the_replys_own_timing(server):
    reply = generate(server, "é " + COUNTING, max_new_tokens=4)
    timing, headers = reply.json()["timing"], reply.headers
    inference_ms = timing["prefill_ms"] + timing["decode_ms"] + timing["paused_ms"]
    expected = {
        "x-total-time": timing["total_ms"],
        "x-validation-time": timing["other_ms"],
        "x-queue-time": timing["queue_ms"],
        "x-inference-time": inference_ms,
        "x-time-per-token": inference_ms / 4,
        "x-prompt-tokens": 7,
        "x-generated-tokens": 4,
        "x-compute-characters": 18,
    }
    assert {name: headers[name] for name in expected} == {
        name: str(int(value)) for name, value in expected.items()
    }
    assert float(headers["x-compute-time"]) == pytest.approx(timing["total_ms"] / 1000, abs=1e-6)
    assert headers["server-timing"].startswith("queue;dur=")


@pytest.mark.parametrize(
    "grammar",
    [
        {"type": "json", "value": (SCHEMA := {"enum": [{"n": 4}, {"n": 5}]})},
        {"type": "json", "value": json.dumps(SCHEMA)},
        {"type": "json_schema", "value": {"name": "next", "schema": SCHEMA}},
        {"type": "regex", "value": r'\{"n": [45]\}'},
    ],
)
def test_a_grammar_binds_the_answer(server, grammar):
    options = {"max_new_tokens": 20, "details": True, "return_full_text": False}
    output = client_of(server).text_generation(COUNTING, grammar=grammar, **options)
    assert json.loads(output.generated_text) in SCHEMA["enum"]
    assert output.details.finish_reason == "eos_token"


def test_what_turns_sampling_on_and_how_to_repeat_it(serve, tiny_model):
    server = serve(tiny_model(), max_model_len=32)

    def details(**parameters):
        return generate(server, "hi", details=True, **parameters).json()["details"]

    nulls = dict.fromkeys(("temperature", "top_p", "seed", "stop", "grammar", "typical_p"))
    greedy = details()
    assert greedy["seed"] is None
    assert details(**nulls, watermark=False) == details(temperature=1.0, seed=5) == greedy
    for switch in ({"do_sample": True}, {"temperature": 2}, {"top_k": 99}, {"top_p": 0.99}):
        drawn = details(**switch)
        assert details(**switch, seed=drawn["seed"]) == drawn != greedy
    bare = {
        server.http.post("/generate", json={"inputs": "hi"}).json()["generated_text"] for _ in "abc"
    }
    assert len(bare) > 1
    assert details(max_new_tokens=10**9) == greedy


def test_best_of_gives_the_likeliest_draw_first(serve, tiny_model):
    reply = generate(serve(tiny_model()), best_of=5, do_sample=True, details=True, max_new_tokens=6)
    best = reply.json()["details"]
    draws = [best, *best["best_of_sequences"]]
    means = [sum(t["logprob"] for t in draw["tokens"]) / len(draw["tokens"]) for draw in draws]
    assert len(set(means)) == 5
    assert means == sorted(means, reverse=True)
    assert sum(draw["seed"] is not None for draw in draws) == 1


def test_truncate_keeps_the_last_tokens_of_any_text(server, smol):
    text = "internationalization " * 150_000 + COUNTING
    reply = generate(server, text, truncate=40, max_new_tokens=1, decoder_input_details=True)
    kept = [token["id"] for token in reply.json()["details"]["prefill"]]
    assert kept == smol.tokenizer.encode(text[-5000:])[-40:]


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
@pytest.mark.parametrize(
    "parameters",
    [
        {"temperature": 0},
        {"temperature": 1e9},
        {"top_p": 1},
        {"top_k": 0},
        {"top_k": 2**40},
        {"max_new_tokens": 0},
        {"max_new_tokens": "9"},
        {"repetition_penalty": 0},
        {"frequency_penalty": 3},
        {"seed": 2**64},
        {"stop": ["a"] * 33},
        {"truncate": 0},
        {"top_n_tokens": 21},
        {"best_of": 2},
        {"typical_p": 0.5},
        {"watermark": True},
        {"adapter_id": "mine"},
        {"grammar": {"type": "ebnf", "value": "a"}},
        {"grammar": {"type": "regex", "value": "("}},
        {"grammar": {"type": "json", "value": "{broken"}},
    ],
    ids=str,
)
def test_a_bad_parameter_is_named_before_any_stream(server, path, parameters):
    reply = generate(server, path=path, **parameters)
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    assert re.match(f"Input validation error: .*{next(iter(parameters))}", reply.json()["error"])


def test_a_bad_body_is_a_validation_error(server):
    for body in (b"", b"[]", b"{}", b'{"inputs": ""}', b'{"inputs": "a", "parameters": []}'):
        reply = server.http.post("/", content=body)
        assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    assert "8192" in generate(server, "word " * 9000).json()["error"]
    reply = generate(server, path="/generate_stream", decoder_input_details=True)
    assert "decoder_input_details" in reply.json()["error"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_raises_the_exception_for_each_error(serve, tiny_model, stream):
    server = serve(tiny_model(), max_concurrent_requests=1)

    def ask(**options):
        return list(client_of(server).text_generation("hi", stream=stream, **options))

    with pytest.raises(ValidationError, match="top_p"):
        ask(top_p=7)
    server.gate.error = RuntimeError("broken")
    with pytest.raises(GenerationError, match="step failed"):
        ask()
    server.gate.hold()
    with server.send("hi"):
        wait_until(lambda: server.awaited)
        with pytest.raises(OverloadedError):
            ask()
        assert generate(server).headers["retry-after"] == "1"


def test_frequency_penalty_goes_by_a_tokens_share_of_the_text(server):
    """By its count, the comma would lose 2 for each use, and the counting would soon stop."""
    plain, penalised = (
        generate(server, max_new_tokens=10, frequency_penalty=penalty).json()["generated_text"]
        for penalty in (0, 2)
    )
    by_count = server.complete(COUNTING, max_tokens=10, frequency_penalty=2).json()
    assert plain == penalised != by_count["choices"][0]["text"]
