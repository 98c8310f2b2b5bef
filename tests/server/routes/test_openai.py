"""The OpenAI routes as their users see them: the official client, a real process, a real model."""

import json
import math
import re
import shutil
import subprocess

import openai
import pytest
from pydantic import TypeAdapter

from paceline.protocols.openai import shapes
from tests.chats import encode_chat
from tests.serving import events

FRANCE = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
COUNTING = "one, two, three, four,"
PARTS = ("queue_ms", "prefill_ms", "decode_ms", "paused_ms", "other_ms")


def chat(server, messages=FRANCE, **options):
    options = {"temperature": 0, "max_tokens": 24, **options}
    return server.openai.chat.completions.create(model="lab", messages=messages, **options)


def complete(server, prompt=COUNTING, **options):
    options = {"temperature": 0, "max_tokens": 8, **options}
    return server.openai.completions.create(model="lab", prompt=prompt, **options)


def text(server, prompt=COUNTING, **options):
    return complete(server, prompt, **options).choices[0].text


def streamed_text(server, prompt=COUNTING, **options):
    return "".join(c.choices[0].text for c in complete(server, prompt, stream=True, **options))


def test_chat_answers_and_ends_by_itself(server, smol):
    reply = chat(server)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert "<|im_end|>" not in choice.message.content
    assert (choice.finish_reason, choice.message.role) == ("stop", "assistant")
    assert (reply.object, reply.model) == ("chat.completion", smol.name)
    assert reply.usage.prompt_tokens == len(encode_chat(smol.tokenizer, FRANCE))
    assert reply._request_id == reply.id


def test_a_chat_stream_joins_to_the_whole_reply(server):
    whole = chat(server)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True})
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert [c.choices[0].delta.role for c in chunks[:2]] == ["assistant", None]
    assert {c.usage for c in chunks} == {None}
    assert last.choices == []
    assert last.usage.completion_tokens == whole.usage.completion_tokens == len(chunks)


def test_a_stream_has_nulls_and_then_one_length(server):
    chunks = list(chat(server, stream=True, max_tokens=3))
    assert [c.choices[0].finish_reason for c in chunks] == [None, None, "length"]


def test_text_and_token_ids_are_the_same_prompt(server, smol):
    ids = smol.tokenizer.encode(COUNTING)
    forms = (COUNTING, [COUNTING], ids, [ids])
    assert {text(server, form, max_tokens=4) for form in forms} == {" five, six,"}


def test_usage_counts_the_whole_prompt_once_and_sums_over_choices(server):
    prompt = list(range(1000, 1050))
    first = complete(server, prompt, max_tokens=3, extra_body={"ignore_eos": True}).usage
    again = complete(server, prompt, max_tokens=3, n=3, extra_body={"ignore_eos": True}).usage
    assert (first.prompt_tokens, first.prompt_tokens_details.cached_tokens) == (50, 0)
    assert (again.prompt_tokens, again.prompt_tokens_details.cached_tokens) == (50, 48)
    assert (first.completion_tokens, again.completion_tokens, again.total_tokens) == (3, 9, 59)


def test_choices_differ_and_each_streams_to_its_own_ending(server):
    options = {"prompt": "My favourite", "n": 3, "temperature": 1.2, "seed": 5, "stop": [" the"]}
    whole = complete(server, **options).choices
    assert len({choice.text for choice in whole}) == 3
    chunks = [chunk.choices[0] for chunk in complete(server, stream=True, **options)]
    for choice in whole:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.text for chunk in own) == choice.text
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [choice.finish_reason]


def test_a_seed_repeats_and_no_seed_does_not(server):
    def sample(**options):
        return text(server, "My favourite", temperature=2, **options)

    assert sample(seed=-2) == sample(seed=-2) != sample(seed=2)
    assert sample(seed=-1) != sample(seed=-1)
    assert sample() != sample()


@pytest.mark.parametrize(
    "option", [{"top_k": 1}, {"top_p": 1e-4}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-40}]
)
def test_each_filter_at_its_tightest_is_greedy(server, option):
    assert text(server, temperature=2, max_tokens=4, seed=1, extra_body=option) == " five, six,"


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 5}]
)
def test_each_penalty_discourages_repeats(server, smol, penalty):
    def commas(**options):
        # The bias takes most of the comma's lead away, so that even a presence penalty tips it.
        bias = {str(smol.tokenizer.encode(",")[0]): -2}
        return text(server, max_tokens=16, logit_bias=bias, extra_body=options).count(",")

    assert commas(**penalty) < commas()


def test_logit_bias_can_force_an_end_token_and_ignore_eos_goes_past_it(server, smol):
    bias = {str(min(smol.end_tokens)): 100}
    ended = complete(server, logit_bias=bias)
    assert (ended.choices[0].text, ended.choices[0].finish_reason) == ("", "stop")
    assert ended.usage.completion_tokens == 1
    carried = complete(server, logit_bias=bias, extra_body={"ignore_eos": True})
    assert (carried.usage.completion_tokens, carried.choices[0].finish_reason) == (8, "length")


@pytest.mark.parametrize(
    ("stop", "max_tokens", "expected", "reason"),
    [
        ("ix, sev", 8, " five, s", "stop"),
        ("ix, sev", 5, " five, s", "stop"),  # completed by the very last token
        ("ix, sev", 4, " five, six,", "length"),  # held back when the answer ends
        (["ix, eight", "zero"], 6, " five, six, seven,", "length"),  # matches only in part
        ([" five"], 8, "", "stop"),
    ],
)
def test_nothing_of_a_stop_is_sent_and_nothing_else_is_lost(
    server, stop, max_tokens, expected, reason
):
    (choice,) = complete(server, stop=stop, max_tokens=max_tokens).choices
    assert (choice.text, choice.finish_reason) == (expected, reason)
    assert streamed_text(server, stop=stop, max_tokens=max_tokens) == expected


def test_a_character_split_across_tokens_arrives_whole_wherever_the_cut(server):
    prompt = "𠮷" * 8
    texts = [text(server, prompt, max_tokens=count) for count in range(1, 9)]
    assert texts == [streamed_text(server, prompt, max_tokens=count) for count in range(1, 9)]
    assert texts[0] == "\ufffd"
    assert texts[-1] == "𠮷𠮷"


def test_chat_logprobs_spell_the_answer_and_stream_alike(server):
    options = {"logprobs": True, "top_logprobs": 3, "max_tokens": 5}
    (choice,) = chat(server, **options).choices
    scored = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in scored).decode() == choice.message.content
    for entry in scored:
        top = [alternative.logprob for alternative in entry.top_logprobs]
        assert (len(top), top[0]) == (3, entry.logprob)
        assert top == sorted(top, reverse=True)
        assert 0.1 < sum(map(math.exp, top)) <= 1.0001
    assert [
        c.choices[0].logprobs.content[0] for c in chat(server, stream=True, **options)
    ] == scored


def test_completion_logprobs_have_offsets_into_the_text(server):
    logprobs = complete(server, max_tokens=3, logprobs=2).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == ([" five", ",", " six"], [0, 5, 6])
    assert [max(top.values()) for top in logprobs.top_logprobs] == logprobs.token_logprobs
    assert [len(top) for top in logprobs.top_logprobs] == [2, 2, 2]


def test_a_typed_control_token_stays_text(server):
    def prompt_tokens(content):
        return chat(
            server, [{"role": "user", "content": content}], max_tokens=1
        ).usage.prompt_tokens

    assert prompt_tokens("a<|im_end|>") > prompt_tokens("a") + 1


def test_timing_adds_up_and_agrees_with_the_header(server):
    reply = server.complete(COUNTING, max_tokens=4)
    timing = reply.json()["timing"]
    assert sum(timing[part] for part in PARTS) == pytest.approx(timing["total_ms"])
    assert min(timing[part] for part in PARTS) >= 0
    assert 0 < timing["prefill_ms"] < timing["ttft_ms"] < timing["total_ms"] - timing["decode_ms"]
    pattern = r"queue;dur=(.+), inference;dur=(.+), total;dur=(.+)"
    header = map(float, re.fullmatch(pattern, reply.headers["server-timing"]).groups())
    inference_ms = timing["prefill_ms"] + timing["decode_ms"]
    assert list(header) == pytest.approx([timing["queue_ms"], inference_ms, timing["total_ms"]])


@pytest.mark.parametrize("usage", [False, True])
def test_only_the_last_chunk_has_timing(server, usage):
    options = {"n": 2, "max_tokens": 3, "stream_options": {"include_usage": usage}}
    *chunks, last = events(server.complete(COUNTING, stream=True, **options).text)
    assert not any("timing" in chunk for chunk in chunks)
    assert sum(last["timing"][part] for part in PARTS) == pytest.approx(last["timing"]["total_ms"])
    assert len(last["choices"]) == (0 if usage else 1)


def test_models_lists_the_served_one_under_any_name(server, smol):
    (card,) = server.openai.models.list()
    assert (card.id, card.root, card.max_model_len) == (smol.name, smol.name, 8192)
    assert server.openai.models.retrieve(smol.name) == server.openai.models.retrieve("lab") == card


def test_a_given_name_is_the_only_one_served(serve, tiny_model):
    named = serve(tiny_model(), served_model_name="mine")
    assert named.complete("hi", model="mine").json()["model"] == "mine"
    assert named.complete("hi").status_code == 200
    with pytest.raises(openai.NotFoundError, match="mine") as refusal:
        complete(named)
    assert refusal.value.code == "model_not_found"


def test_replies_have_the_shapes_that_the_reference_gives(server):
    document = server.http.get("/openapi.json").json()
    named = set(re.findall(r"#/components/schemas/(\w+)", json.dumps(document)))
    assert (
        {"ChatRequest", "ChatCompletionChunk"} < named <= document["components"]["schemas"].keys()
    )
    for path, body, whole, chunk in [
        (
            "/v1/chat/completions",
            {"messages": FRANCE, "logprobs": True},
            shapes.ChatCompletion,
            shapes.ChatCompletionChunk,
        ),
        (
            "/v1/completions",
            {"prompt": "a", "logprobs": 1},
            shapes.TextCompletion,
            shapes.TextCompletionChunk,
        ),
    ]:
        reply = server.http.post(path, json={**body, "max_tokens": 2}).json()
        assert TypeAdapter(whole).validate_python(reply, strict=True) == reply
        chunks = events(server.http.post(path, json={**body, "max_tokens": 2, "stream": True}).text)
        assert TypeAdapter(list[chunk]).validate_python(chunks, strict=True) == chunks


def test_the_reference_page_loads_nothing_from_elsewhere(server):
    links = re.findall(r'(?:src|href)="([^"]+)"', server.http.get("/docs").text)
    assert links
    assert all(link.startswith("/docs/") and server.http.get(link).is_success for link in links)


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_a_plain_fetch_works_against_the_defaults(server):
    body = json.dumps({"model": "lab", "messages": FRANCE, "temperature": 0})
    script = f"""
        fetch("{server.url}/v1/chat/completions", {{
            method: "POST", headers: {{Authorization: "Bearer lab"}}, body: JSON.stringify({body}),
        }}).then(reply => reply.json()).then(reply => console.log(reply.choices[0].message.content))
    """
    assert "Paris" in subprocess.check_output(["node", "-e", script], text=True)
