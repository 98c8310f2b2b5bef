import gc
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import pytest

import paceline
from paceline import LLM, InvalidRequest, PacelineError, SamplingParams
from tests.serving import Gate, wait_until

GREEDY = SamplingParams(temperature=0, max_tokens=4)
ENDLESS = SamplingParams(ignore_eos=True, n=8)
COUNTING = "one, two, three, four,"


def capital_of(country):
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


@pytest.fixture(scope="module")
def llm(smol):
    with LLM(smol.name) as llm:
        yield llm


def test_generate_takes_text_ids_or_a_list_of_either(llm, smol):
    ids = smol.tokenizer.encode(COUNTING)
    one = llm.generate(COUNTING, GREEDY)
    assert (one.text, one.prompt_tokens, one.output_tokens) == (" five, six,", len(ids), 4)
    assert llm.generate(ids, GREEDY).choices == one.choices
    shorter = SamplingParams(temperature=0, max_tokens=1)
    assert [c.text for c in llm.generate([COUNTING, ids], [GREEDY, shorter])] == [one.text, " five"]
    assert llm.generate([]) == []


def test_chat_takes_tools_and_a_stream_adds_up_to_the_same_call(llm):
    parameters = {"properties": {"country": {"enum": ["France", "Japan"]}}, "required": ["country"]}
    tools = [{"type": "function", "function": {"name": "capital", "parameters": parameters}}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    params = SamplingParams(temperature=0, max_tokens=40)
    (choice,) = llm.chat(capital_of("Japan"), params, **options).choices
    (call,) = choice.tool_calls
    assert (choice.text, choice.reasoning, choice.finish_reason) == ("", None, "tool_calls")
    assert (call.name, call.arguments) == ("capital", '{"country": "Japan"}')
    deltas = llm.stream(capital_of("Japan"), params, **options)
    assert "".join(piece.arguments for d in deltas for piece in d.tool_calls) == call.arguments
    result = {"role": "tool", "tool_call_id": call.id, "content": "Tokyo"}
    messages = [*capital_of("Japan"), choice.message, result]
    assert llm.chat(messages, GREEDY, tools=tools).cached_tokens > 100
    with pytest.raises(TypeError, match="no option 'temperature'"):
        llm.chat(capital_of("Japan"), temperature=0)


def test_chat_keeps_the_order_and_agrees_with_the_server(llm, server):
    params = SamplingParams(temperature=0.3, seed=3, max_tokens=12, logprobs=0)
    france, japan = llm.chat([capital_of("France"), capital_of("Japan")], params)
    assert "Paris" in france.text
    assert "Tokyo" in japan.text
    assert llm.chat(capital_of("Japan"), params).choices == japan.choices
    (served,) = server.openai.chat.completions.create(
        model="lab",
        messages=capital_of("Japan"),
        temperature=0.3,
        seed=3,
        max_tokens=12,
        logprobs=True,
    ).choices
    assert [e.logprob for e in served.logprobs.content] == [
        e.chosen for e in japan.choices[0].logprobs
    ]


def test_a_stream_joins_to_the_whole_and_ends_with_its_timing(llm):
    for prompt, whole in [(COUNTING, llm.generate), (capital_of("Peru"), llm.chat)]:
        deltas = list(llm.stream(prompt, GREEDY))
        assert "".join(delta.text for delta in deltas) == whole(prompt, GREEDY).text
        assert [delta.finish_reason for delta in deltas] == [None, None, None, "length"]
        assert [delta.timing is not None for delta in deltas] == [False, False, False, True]


def test_a_static_batch_streams_to_one_ending_too(tiny_model):
    with LLM(tiny_model(), policy="static") as llm:
        deltas = list(llm.stream("hi", SamplingParams(max_tokens=2, n=2, ignore_eos=True)))
    assert Counter((delta.index, delta.finish_reason) for delta in deltas) == dict.fromkeys(
        product((0, 1), (None, "length")), 1
    )
    assert deltas[-1].timing.total_ms > 0


def test_threads_share_one_model(llm):
    with ThreadPoolExecutor(4) as pool:
        texts = set(pool.map(lambda _: llm.generate(COUNTING, GREEDY).text, range(4)))
    assert texts == {" five, six,"}


def test_a_list_longer_than_the_queue_is_served_in_order(tiny_model):
    with LLM(tiny_model(), max_concurrent_requests=3) as llm:
        completions = llm.generate([[5] * length for length in range(1, 41)], GREEDY)
    assert [completion.prompt_tokens for completion in completions] == list(range(1, 41))


def test_dropping_a_stream_frees_its_seat(llm):
    stream = llm.stream("hi", ENDLESS)
    next(stream)
    del stream
    wait_until(lambda: llm._engine.open_requests == 0)
    assert llm._engine.stats.requests["aborted"] == 1


def test_mistakes_are_named_before_any_work(llm, tiny_model):
    before = llm._engine.stats.output_tokens
    odd_call = {"function": {"name": "f", "arguments": {(1, 2): 3}}}
    for call, words in [
        (lambda: llm.generate(["fine", ""]), "item 1 of the list: prompt is empty"),
        (lambda: llm.generate(["a", "b"], [GREEDY]), "1 params were given for 2 prompts"),
        (lambda: llm.generate("a", {"max_tokens": 1}), "must be a SamplingParams"),
        (lambda: llm.generate("a", SamplingParams(top_p=7)), "top_p must be"),
        (lambda: llm.generate(None), "prompt must be"),
        (lambda: llm.chat("hi"), "messages must be a list"),
        (lambda: llm.chat([{"role": "assistant", "tool_calls": [odd_call]}]), "not JSON"),
        (lambda: llm.generate([1, 49152]), "token ids from 0 to 49151"),
        (lambda: llm.stream([1] * 9000), "9000 tokens"),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            call()
    assert llm._engine.stats.output_tokens == before
    with pytest.raises(PacelineError, match="did you mean max_num_seqs"):
        LLM(tiny_model(), max_seqs=2)


def test_closing_ends_calls_under_way_and_refuses_more(tiny_model):
    with LLM(tiny_model()) as llm:
        stream = llm.stream("hi", ENDLESS)
        next(stream)
    with pytest.raises(PacelineError, match="closed"):
        list(stream)
    with pytest.raises(PacelineError, match="closed"):
        llm.generate("hi")
    llm.close()


def test_a_step_that_raises_or_hangs_is_an_error_and_the_next_call_works(tiny_model, monkeypatch):
    with LLM(tiny_model()) as llm:
        gate = llm._engine._loop.runner = Gate(llm._engine._loop.runner)
        gate.error = RuntimeError("broken")
        with pytest.raises(PacelineError, match="step failed"):
            list(llm.stream("hi"))
        gate.error = None
        gate.hold()
        with monkeypatch.context() as patch, pytest.raises(PacelineError, match="no progress"):
            patch.setattr("paceline.engine.watchdog.STALL_SECONDS", 0.01)
            patch.setattr("paceline.engine.watchdog.GIVE_UP_FACTOR", 10**6)
            llm.generate("hi")
        gate.allow()
        assert llm.generate("hi", GREEDY).output_tokens == 4


def test_a_forgotten_model_stops_its_thread(tiny_model):
    before = set(threading.enumerate())
    llm = LLM(tiny_model())
    (thread,) = (it for it in set(threading.enumerate()) - before if it.name == "paceline-engine")
    del llm
    gc.collect()
    assert not thread.is_alive()


def test_every_export_exists():
    assert [getattr(paceline, name).__name__ for name in paceline.__all__] == paceline.__all__


def test_the_examples_in_the_docs_run(smol, capsys):
    page = (Path(__file__).parents[1] / "docs/python.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert "Paris" in capsys.readouterr().out


def test_replicas_are_not_ignored_in_silence(tiny_model, monkeypatch):
    for keyword in ({"replicas": 2}, {"ray_address": "auto"}):
        with pytest.raises(PacelineError, match="LLM runs in this one process"):
            LLM(tiny_model(), **keyword)
    monkeypatch.setenv("PACELINE_REPLICAS", "2")
    with pytest.warns(UserWarning, match="whatever PACELINE_REPLICAS says"):
        LLM(tiny_model()).close()
