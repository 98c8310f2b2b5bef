"""Below the limits, ten times the request takes about ten times the work and the memory."""

import contextlib
import json
import sys
import tracemalloc
from types import SimpleNamespace

import pytest

from paceline.engine.decoding.answer import Answer
from paceline.engine.launch import launch
from paceline.engine.outputs import Choice, Completion, Delta
from paceline.protocols import tokens
from paceline.protocols.decisions import Decision, DecisionRequest
from paceline.protocols.openai.endpoints import translate
from paceline.protocols.openai.requests import CHAT, COMPLETIONS
from paceline.protocols.tgi.replies import TgiReply
from paceline.protocols.tgi.requests import GenerateRequest
from paceline.protocols.wire import read_object
from paceline.records import Logprobs, Timing
from paceline.settings import Settings


@pytest.fixture(scope="module")
def engine(tiny_model):
    folder = tiny_model(vocab_size=2048, max_position_embeddings=16384 * 8)
    with contextlib.closing(launch(folder, Settings(threads=1))) as launched:
        yield launched


def cost(work):
    """Lines run, and bytes allocated. The bytes show the copying that one line can hide."""
    lines = allocated = level = 0

    def trace(*_):
        nonlocal lines, allocated, level
        now, peak = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        lines, allocated, level = lines + 1, allocated + max(peak - level, 0), now
        return trace

    before = sys.gettrace()
    tracemalloc.start()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
        tracemalloc.stop()
    return SimpleNamespace(lines=lines, allocated_bytes=allocated)


def body(**fields):
    return json.dumps(fields).encode()


def chat(engine, messages=({"role": "user", "content": "hi"},), **fields):
    return translate(CHAT, read_object(body(messages=messages, **fields)), engine, 0)


def text(engine, prompt="hi", **fields):
    return translate(COMPLETIONS, read_object(body(prompt=prompt, **fields)), engine, 0)


def tgi(engine, inputs="hi", **parameters):
    request = GenerateRequest.parse(body(inputs=inputs, parameters=parameters))
    return TgiReply(request, request.submission(engine, 0, False), engine.model, "")


def decide(engine, count=1, state="x"):
    questions = {str(n): {"type": "noul", "instructions": "Why?"} for n in range(count)}
    Decision(DecisionRequest.of({"state": state, "questions": questions}), engine, "id", 0)


def tools(count):
    return [{"type": "function", "function": {"name": f"f{n}"}} for n in range(count)]


def said(role, count):
    return [{"role": role, "content": "some words " * 10}] * count


def calls(engine, count):
    """Writes that many calls, token by token, into a stream."""
    reply = chat(engine, tools=tools(1))
    answer = Answer(0, reply.submission, engine.model)
    text = "<tool_call>[" + '{"name": "f0", "arguments": {"a": 1}}, ' * count
    for token in engine.model.tokenizer.encode_plain(text):
        reply.event(answer.push(token, None))


SCORE = Logprobs(-1.0, ((70, -1.0), (71, -2.0)))
TIMING = Timing(0, 0, 0, 0, 0, 0, 0, 0, None)


def whole(reply, answer, prompt_tokens=0):
    scores = [SCORE] * (prompt_tokens - 1) or None
    choice = Choice(answer, [70] * len(answer), [SCORE] * len(answer), "length", scores)
    reply.whole(Completion([choice], 1, 0, TIMING))


def stream(reply, answer):
    for character in answer:
        reply.event(Delta(0, 70, character, SCORE))


JOBS = {
    "messages": lambda e, n: chat(e, said("user", 10 * n)),
    "tool results": lambda e, n: chat(e, said("tool", 10 * n)),
    "text parts": lambda e, n: chat(
        e, [{"role": "user", "content": [{"type": "text", "text": "a"}] * 50 * n}]
    ),
    "tools": lambda e, n: chat(e, tools=tools(12 * n), tool_choice="required"),
    "prompts": lambda e, n: e.check(text(e, ["hi"] * 20 * n).submission),
    "choices": lambda e, n: e.check(text(e, n=12 * n).submission),
    "biases": lambda e, n: text(e, logit_bias=dict.fromkeys(range(100 * n), 1)),
    "a schema": lambda e, n: text(
        e, response_format={"type": "json_schema", "schema": {"enum": [*map(str, range(99 * n))]}}
    ),
    "a truncated prompt": lambda e, n: tgi(e, "<|im_end|>" * 300 * n, truncate=100 * n),
    "questions": lambda e, n: decide(e, count=5 * n),
    "a state": lambda e, n: decide(e, state=[{"a": "words"}] * 20 * n),
    "tokenising": lambda e, n: list(tokens.token_spans({"inputs": "é<|im_end|>" * 50 * n}, e)),
    "an answer": lambda e, n: whole(chat(e, logprobs=True), "a" * 50 * n),
    "an echo": lambda e, n: whole(text(e, "a" * 50 * n, echo=True, logprobs=2), "a", 50 * n),
    "details": lambda e, n: whole(tgi(e, details=True), "a" * 50 * n),
    "a stream": lambda e, n: stream(text(e, logprobs=2), "a" * 50 * n),
    "a TGI stream": lambda e, n: stream(tgi(e), "a" * 50 * n),
    "streamed calls": lambda e, n: calls(e, 2 * n),
}


@pytest.mark.parametrize("job", JOBS)
def test_ten_times_the_job_costs_about_ten_times_as_much(engine, job):
    JOBS[job](engine, 1)  # fills the caches
    usual, tenfold = (cost(lambda: JOBS[job](engine, size)) for size in (1, 10))  # noqa: B023
    assert tenfold.lines < 13 * usual.lines
    assert tenfold.allocated_bytes < 13 * usual.allocated_bytes
