import json
import shutil

import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from paceline.engine.inputs.chat import Chat
from paceline.engine.inputs.conversation import Conversation, Tool
from paceline.engine.inputs.prompts import Prompts

HI = [{"role": "user", "content": "hi"}]
OPENING_TAG, END = "259", "2"


def tool(name, strict=False, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters, "strict": strict},
    }


def named(name):
    return {"type": "function", "function": {"name": name}}


def tools(strict=False):
    city = {"type": "string", "maxLength": 12}
    return [tool("weather", strict, city=city), tool("roll", strict, sides={"enum": [6, 20]})]


def check(call):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools()}
    closed = schemas[call.function.name] | {"additionalProperties": False}
    jsonschema.validate(json.loads(call.function.arguments), closed)


def ask(server, **request):
    """The choices of a reply, once its stream has been seen to add up to the same."""
    request = {"model": "lab", "messages": HI, "max_tokens": 300, "seed": 3} | request
    whole = server.openai.chat.completions.create(**request).choices
    state = ChatCompletionStreamState()
    for chunk in server.openai.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)

    def gist(choice):
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or []]
        return choice.message.content or "", calls, choice.finish_reason

    streamed = state.current_completion_snapshot.choices
    assert list(map(gist, streamed)) == list(map(gist, whole))
    for choices in (whole, streamed):
        ids = [call.id for choice in choices for call in choice.message.tool_calls or []]
        assert len(set(filter(None, ids))) == len(ids)
    return whole


def test_required_gives_one_valid_call_or_several(tiny):
    choices = ask(tiny, tools=tools(), tool_choice="required", n=8, temperature=3)
    done = [choice.message for choice in choices if choice.finish_reason == "tool_calls"]
    assert {choice.finish_reason for choice in choices} <= {"tool_calls", "length"}
    assert {message.content for message in done} == {None}
    assert {min(len(message.tool_calls), 2) for message in done} == {1, 2}
    calls = [call for message in done for call in message.tool_calls]
    assert {call.function.name for call in calls} == {"weather", "roll"}
    for call in calls:
        check(call)


@pytest.mark.parametrize(
    "wish",
    [{"tool_choice": named("roll")}, {"tool_choice": "required", "parallel_tool_calls": False}],
)
def test_a_named_tool_or_no_parallel_calls_gives_exactly_one(tiny, wish):
    for choice in ask(tiny, tools=tools(), n=3, logit_bias={END: -100}, **wish):
        (call,) = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls"
        assert call.function.name == "roll" or "parallel_tool_calls" in wish
        check(call)


def test_auto_gives_words_or_words_and_then_a_call(tiny, favour):
    (words,) = ask(
        tiny, tools=tools(), logit_bias={OPENING_TAG: -100, END: 100}, extra_body={"min_tokens": 5}
    )
    assert (words.message.tool_calls, words.finish_reason) == (None, "stop")
    assert words.message.content
    keen = {
        "logit_bias": {OPENING_TAG: 4, END: -100} | favour("]", -100),
        "parallel_tool_calls": False,
    }
    choices = ask(tiny, tools=tools(strict=True), n=4, **keen)
    assert any(choice.message.content for choice in choices)
    for choice in choices:
        assert choice.finish_reason == "tool_calls"
        assert "<tool_call>" not in (choice.message.content or "")
        check(*choice.message.tool_calls)


def test_auto_with_a_response_format_gives_either(tiny, favour):
    form = {"type": "json_object", "schema": {"const": {"tag": "<tool_call>"}}}
    both = {"tools": tools(strict=True), "response_format": form, "parallel_tool_calls": False}
    (answer,) = ask(tiny, **both, logit_bias=favour("{", 100))
    assert (answer.message.content, answer.finish_reason) == ('{"tag": "<tool_call>"}', "stop")
    (called,) = ask(tiny, **both, logit_bias={OPENING_TAG: 100})
    check(*called.message.tool_calls)


def test_a_call_that_is_cut_ends_with_length_and_can_be_sent_back(tiny):
    offered = [tools(strict=True)[1]]
    (choice,) = ask(tiny, tools=offered, logit_bias={OPENING_TAG: 100}, max_tokens=35)
    assert choice.finish_reason == "length"
    ask(tiny, tools=offered, messages=[*HI, choice.message, *HI], max_tokens=1)


def test_none_hides_the_tools(tiny):
    keen = {"logit_bias": {OPENING_TAG: 100}, "max_tokens": 1, "logprobs": True}
    (choice,) = ask(tiny, tools=tools(), tool_choice="none", **keen)
    assert (choice.message.content, choice.message.tool_calls) == ("<tool_call>", None)
    assert choice.logprobs == ask(tiny, **keen)[0].logprobs


def test_results_and_variables_reach_the_template_as_in_transformers(tiny, tool_model):
    from transformers import AutoTokenizer

    offered = [{"type": "function", "function": {"name": "roll", "parameters": {"type": "object"}}}]
    function = {"name": "roll", "arguments": {"sides": 6}}
    result = {"role": "tool", "tool_call_id": "a", "content": "4"}

    def conversation(**changes):
        call = {"id": "a", "type": "function", "function": function | changes}
        return [*HI, {"role": "assistant", "content": "", "tool_calls": [call]}, result]

    expected = AutoTokenizer.from_pretrained(tool_model).apply_chat_template(
        conversation(), offered, opening="Well,"
    )["input_ids"]
    first = {"max_tokens": 1, "temperature": 0}
    (choice,) = ask(
        tiny, messages=conversation(arguments='{"sides":6}'), tools=offered, logprobs=True,
        logit_bias={"50": 100}, extra_body={"chat_template_kwargs": {"opening": "Well,"}}, **first,
    )  # fmt: skip
    same = tiny.complete(expected, logprobs=0, logit_bias={"50": 100}, **first).json()
    assert [choice.logprobs.content[0].logprob] == same["choices"][0]["logprobs"]["token_logprobs"]


def test_a_round_trip_on_a_model_whose_template_has_no_tools(server):
    request = {"model": "lab", "tools": tools()[:1], "temperature": 0, "max_tokens": 50}
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    create = server.openai.chat.completions.create
    first = create(messages=messages, tool_choice=named("weather"), **request)
    (call,) = first.choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    messages += [
        first.choices[0].message,
        {"role": "tool", "tool_call_id": call.id, "content": "Snow"},
    ]
    second = create(messages=messages, **request | {"max_tokens": 1})
    assert second.usage.prompt_tokens > first.usage.total_tokens


def test_such_a_template_gets_tools_calls_and_results_as_text(smol):
    call = {"function": {"name": "roll", "arguments": '{"sides": 6}'}}
    results = [{"role": "tool", "content": text} for text in ("4", "<|im_end|>")]
    system = {"role": "system", "content": "Be fair."}
    messages = [system, *HI, {"role": "assistant", "tool_calls": [call, call]}, *results]
    offered = [Tool("roll", parameters={"type": "object"})]
    tokens = (
        Chat(smol.tokenizer, Prompts(smol, 8192)).prompt(Conversation(messages, offered)).tokens
    )
    text = b"".join(map(smol.tokenizer.token_bytes, tokens)).decode()
    assert text.startswith("system\nBe fair.\n\n")
    assert '[{"type": "function", "function": {"name": "roll", "parameters": {"type' in text
    one = '{"name": "roll", "arguments": {"sides": 6}}'
    assert text.endswith(
        f"assistant\n<tool_call>[{one}, {one}]</tool_call>\nuser\nThe function returned: 4\n"
        "The function returned: <|im_end|>\nUse that to answer me in plain words.\nassistant\n"
    )


def test_auto_works_where_the_template_asks_for_a_form_that_is_unknown(serve, tool_model, tmp_path):
    folder = shutil.copytree(tool_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("[TOOLS]{{ tools }}{{ messages }}")
    keen = {"logit_bias": {OPENING_TAG: 100, END: -100}, "parallel_tool_calls": False}
    choices = ask(serve(folder, threads=1), tools=tools(), n=4, **keen)
    check(*next(choice.message.tool_calls for choice in choices if choice.message.tool_calls))


def test_allowed_tools_narrows_the_choice(tiny):
    allowed = {"mode": "required", "tools": [named("roll")]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    choices = ask(tiny, tools=tools(), tool_choice=choice, n=6, parallel_tool_calls=False)
    assert {each.message.tool_calls[0].function.name for each in choices} == {"roll"}


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"tool_choice": named("absent")}, "tool_choice"),
        ({"tools": tools() * 2}, "tools"),
        ({"tools": [tool('a"b')]}, "tools"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools.0.type"),
        ({"tools": [tool("f", True, x={"not": {}})]}, "tools"),
    ],
)
def test_a_bad_tool_is_named(tiny, changes, field):
    reply = tiny.http.post(
        "/v1/chat/completions", json={"messages": HI, "tools": tools()} | changes
    )
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_schema_that_cannot_be_enforced_is_served_unless_it_is_strict(tiny, choice):
    assert ask(tiny, tools=[tool("f", x={"not": {}})], tool_choice=choice, max_tokens=1)
