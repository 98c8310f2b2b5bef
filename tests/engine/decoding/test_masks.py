"""A grammar that is slow, or that fails, troubles only its own request."""

import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline import LLM, InvalidRequest, SamplingParams
from paceline.engine.decoding import masks
from paceline.engine.decoding.grammar_matcher import GrammarMatcher
from tests.serving import PATIENCE_SECONDS, events, wait_until

DIGITS = {"type": "json_object", "schema": {"type": "string", "pattern": "^[0-9]{20}$"}}


class Hold:
    """Stands in for a method of `GrammarMatcher`, and lets it run only once it is released."""

    def __init__(self, monkeypatch, name, when=lambda *arguments: True):
        self.reached, self.released = threading.Event(), threading.Event()
        real = getattr(GrammarMatcher, name)

        def held(*arguments):
            if when(*arguments):
                self.reached.set()
                assert self.released.wait(PATIENCE_SECONDS)
            return real(*arguments)

        monkeypatch.setattr(GrammarMatcher, name, held)


@pytest.mark.parametrize("slow", ["start", "advance"])
def test_a_slow_grammar_stalls_nobody_and_changes_nothing(serve, tiny_model, monkeypatch, slow):
    server = serve(tiny_model(), threads=1)

    def digits():
        return server.complete("hi", max_tokens=30, response_format=DIGITS).json()["choices"]

    expected = digits()
    monkeypatch.setattr(masks, "BUDGET_SECONDS", 0)  # so every mask counts as slow
    hold = Hold(monkeypatch, slow, lambda _, argument: argument is not None)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(digits)
        assert hold.reached.wait(PATIENCE_SECONDS)
        long_body = {"metadata": " " * 3000}  # so that it needs the text thread too
        stream = server.complete("hi", max_tokens=8, ignore_eos=True, stream=True, **long_body)
        assert len(events(stream.text)) == 8
        assert not held.done()
        hold.released.set()
        assert held.result() == expected


@pytest.mark.parametrize("budget_seconds", [0, 60], ids=["on the worker", "on the engine's thread"])
def test_a_grammar_that_fails_midway_ends_only_its_request(
    serve, tiny_model, monkeypatch, budget_seconds
):
    monkeypatch.setattr(masks, "BUDGET_SECONDS", budget_seconds)
    server = serve(tiny_model(), threads=1)
    endless = {
        "type": "object",
        "properties": {"a": {"$ref": "#/prefixItems/1"}},
        "required": ["a"],
    }
    schema = {"type": "array", "prefixItems": [{"enum": [1, 2]}, endless], "minItems": 2}
    form = {"type": "json_object", "schema": schema}
    plain = {"max_tokens": 40, "ignore_eos": True}
    alone = server.complete("hi", **plain).json()["choices"]
    server.gate.hold()
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(server.complete, "hi", **plain)
        failing = pool.submit(server.complete, "hi", response_format=form, n=2, stream=True)
        wait_until(lambda: server.engine.open_requests == 2)
        server.gate.allow()
    *chunks, last = events(failing.result().text)
    assert {chunk["choices"][0]["finish_reason"] for chunk in chunks} == {None}
    assert "response_format cannot be enforced" in last["error"]["message"]
    assert beside.result().json()["choices"] == alone
    wait_until(lambda: server.engine.stats.load[:4] == (0, 0, 0, 0))
    assert not server.engine._loop._masks._limited


@pytest.mark.parametrize("policy", ["deadline", "continuous", "static"])
def test_masks_and_prompt_logprobs_survive_chunks_and_preemption(tiny_model, monkeypatch, policy):
    prompts = [[start + at % 9 for at in range(37)] for start in (10, 10, 30, 50)]
    pattern = "[a-c]{30}/[0-9]{30}\n"
    params = SamplingParams(seed=1, n=2, regex=pattern, prompt_logprobs=2, logprobs=0)
    with LLM(tiny_model(), threads=1) as llm:
        alone = [llm.generate(prompt, params).choices for prompt in prompts]
    assert all(re.fullmatch(pattern, choice.text) for pair in alone for choice in pair)
    assert {len(choice.prompt_logprobs) for pair in alone for choice in pair} == {36}
    monkeypatch.setattr(masks, "BUDGET_SECONDS", 0)
    tight = {"kv_cache_tokens": 160, "max_num_batched_tokens": 7, "max_num_seqs": 4}
    with LLM(tiny_model(), threads=1, policy=policy, **tight) as llm:
        crowded = llm.generate(prompts, params)
    assert [completion.choices for completion in crowded] == alone
    assert sum(completion.timing.preemptions for completion in crowded)


def test_python_takes_a_schema_and_refuses_a_bad_one_before_any_work(tiny_model):
    with LLM(tiny_model(), threads=1) as llm:
        assert (
            llm.generate("hi", SamplingParams(json_schema={"const": {"a": 1}})).text == '{"a": 1}'
        )
        with pytest.raises(InvalidRequest, match="regex cannot be enforced: unclosed group"):
            llm.stream("hi", SamplingParams(regex="(a"))
    for bad in ({"regex": 5}, {"json_schema": "{}"}, {"regex": "a", "json_schema": {}}):
        with pytest.raises(InvalidRequest, match=next(iter(bad))):
            SamplingParams(**bad)


def test_the_launch_does_not_load_llguidance():
    code = "import sys, paceline.server.app; sys.exit('llguidance' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
