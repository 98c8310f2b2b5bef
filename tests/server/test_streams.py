"""On every protocol a stream joins to the whole reply, for any text, stop strings and cut.

A script takes the place of the sampler, so the answer is any run of the real vocabulary's tokens.
"""

import json
import shutil
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline import LLM, SamplingParams
from tests.serving import InProcess, events

# Whole characters, characters that take several tokens, and text that could break an event.
PIECES = [
    "a",
    "ab",
    " b",
    "é",
    "𠮷",
    "😀",
    "東京",
    "\n\n",
    "\u2028",
    '"\\',
    "data: [DONE]",
    "\ufffd",
]
END = "<|im_end|>"


class Scripted:
    def __init__(self, runner):
        self._runner = runner
        self.tokens = []

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def run(self, step):
        result = self._runner.run(step)
        for row in step.rows:
            if row.readout:
                position = row.start + row.count - row.prompt_tokens
                result.tokens[row.sequence_id] = [self.tokens[position]]
        return result


@pytest.fixture(scope="module")
def stage(smol, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted") / "model"
    shutil.copytree(tiny_model(vocab_size=smol.description.vocab_size), folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smol.folder / name, folder)
    llm = LLM(folder, threads=1, speculation=False)
    with closing(InProcess(folder, threads=1)) as server, llm:
        for loop in (server.engine._loop, llm._engine._loop):
            loop.runner = Scripted(loop.runner)
        yield server, llm, [server.engine._loop.runner, llm._engine._loop.runner]


@st.composite
def cases(draw, tokenizer):
    """An answer's tokens, with stray bytes among them; stops, mostly from its text; and a cut."""
    pieces = [*map(tokenizer.encode, [*PIECES, "<|im_start|>"])]
    strays = [[token] for token in tokenizer.encode("𠮷😀")]
    runs = draw(st.lists(st.sampled_from(pieces + strays), max_size=8))
    tokens = [token for run in runs for token in run] + tokenizer.encode(END)
    text = decoded(tokenizer, tokens) + "z"
    start = st.integers(0, len(text) - 1)
    part = st.builds(lambda at, size: text[at : at + size], start, st.integers(1, 4))
    stop = st.builds(str.__add__, part, st.sampled_from(["", "", "a"]))
    return tokens, draw(st.lists(stop, max_size=3)), len(tokens) - draw(start) % len(tokens)


def decoded(tokenizer, tokens):
    return b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="replace")


def expected(text, stops):
    """The text up to the stop that ends first, without that stop and with it."""
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, found))], text[:end], True
    return text, text, False


def openai_answers(server, path, body):
    def text_of(choice):
        return choice.get("text", choice.get("message", choice.get("delta", {})).get("content"))

    (whole,) = server.http.post(path, json=body).json()["choices"]
    yield text_of(whole), [whole["finish_reason"]]
    chunks = events(server.http.post(path, json=body | {"stream": True}).text)
    parts = [chunk["choices"][0] for chunk in chunks]
    assert parts[-1]["finish_reason"]
    yield "".join(map(text_of, parts)), [p["finish_reason"] for p in parts if p["finish_reason"]]


def tgi_texts(server, stops, cut):
    body = {"inputs": "x", "parameters": {"stop": stops, "max_new_tokens": cut, "details": True}}
    whole = server.http.post("/generate", json=body).json()
    *frames, _ = server.http.post("/generate_stream", json=body).text.split("\n\n")
    sent = [json.loads(frame.removeprefix("data: ")) for frame in frames]
    assert [event["token"] for event in sent] == whole["details"]["tokens"]
    assert sent[-1]["details"]["finish_reason"] == whole["details"]["finish_reason"]
    joined = "".join(event["token"]["text"] for event in sent if not event["token"]["special"])
    return joined, [event["generated_text"] for event in sent[-1:]], whole["generated_text"]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(data=st.data(), logprobs=st.booleans())
def test_a_stream_joins_to_the_whole_reply(stage, data, logprobs):
    server, llm, runners = stage
    tokenizer = server.engine.model.tokenizer
    tokens, stops, cut = data.draw(cases(tokenizer))
    for runner in runners:
        runner.tokens = tokens
    text, with_stop, stopped = expected(decoded(tokenizer, tokens[:cut]), stops)
    answer = text, ["stop" if stopped or cut == len(tokens) else "length"]

    options = {"stop": stops, "max_tokens": cut}
    chat = {"messages": [{"role": "user", "content": "x"}], "logprobs": logprobs, **options}
    assert [*openai_answers(server, "/v1/chat/completions", chat)] == [answer] * 2
    plain = {"prompt": "x", "logprobs": int(logprobs) or None, **options}
    assert [*openai_answers(server, "/v1/completions", plain)] == [answer] * 2
    assert tgi_texts(server, stops, cut) == (with_stop, [with_stop], with_stop)

    params = SamplingParams(**options)
    (choice,), deltas = llm.generate("x", params).choices, list(llm.stream("x", params))
    endings = [delta.finish_reason for delta in deltas if delta.finish_reason]
    assert (choice.text, [choice.finish_reason]) == answer
    assert ("".join(delta.text for delta in deltas), endings) == answer


def test_half_a_character_before_the_end_token_is_not_lost(stage):
    server, _, (runner, _) = stage
    encode = server.engine.model.tokenizer.encode
    runner.tokens = encode("😀")[:1] + encode(END)
    assert tgi_texts(server, [], 9) == ("\ufffd", ["\ufffd"], "\ufffd")
