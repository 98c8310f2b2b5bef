import json

import pytest
from openai.types.chat import ChatCompletionChunk

from paceline.engine.inputs.conversation import Conversation
from paceline.protocols.decisions.readers.prompt import Encoder

HI = [{"role": "user", "content": "hi"}]
END, CLOSING = "2", "261"
ROLL = {"name": "roll", "parameters": {"properties": {"sides": {"enum": [6, 20]}}}}
TOOLS = [{"type": "function", "function": ROLL}]


@pytest.fixture
def create(thinker):
    def create(**request):
        defaults = {"model": "lab", "messages": HI, "seed": 1, "max_tokens": 40}
        pondering = {"logit_bias": {END: -100, CLOSING: -100}}
        return thinker.openai.chat.completions.create(**defaults | pondering | request)

    return create


def test_a_thought_comes_apart_under_both_names_and_is_counted(create):
    reply = create(reasoning_effort="low")
    message = reply.choices[0].message
    assert message.reasoning == message.reasoning_content != ""
    assert message.content
    assert 22 <= reply.usage.completion_tokens_details.reasoning_tokens <= 25
    streamed = create(reasoning_effort="low", stream=True, stream_options={"include_usage": True})
    *chunks, last = (ChatCompletionChunk.model_validate(c.model_dump()) for c in streamed)
    for key in ("reasoning", "reasoning_content", "content"):
        pieces = (getattr(chunk.choices[0].delta, key, None) or "" for chunk in chunks)
        assert "".join(pieces) == getattr(message, key)
    assert last.usage.completion_tokens_details == reply.usage.completion_tokens_details


@pytest.mark.parametrize(
    "off",
    [
        {"reasoning_effort": "none"},
        {"thinking_token_budget": 0},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_thinking_can_be_switched_off(create, off):
    assert create().choices[0].message.content == ""
    reply = create(extra_body=off)
    assert reply.choices[0].message.content
    assert reply.usage.completion_tokens_details.reasoning_tokens == 0


def test_each_choice_has_its_own_bound_and_then_its_format(create):
    form = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}
    for choice in create(
        n=3, response_format=form, extra_body={"thinking_token_budget": 9}
    ).choices:
        assert choice.message.reasoning
        assert json.loads(choice.message.content) in ("yes", "no")


def test_a_decision_is_not_read_inside_a_thought(thinker):
    engine = thinker.engine
    decode = engine.model.tokenizer.decode
    assert decode(engine.chat.prompt(Conversation(HI)).tokens).endswith("<think>\n")
    assert decode(Encoder(engine.chat).question("Why?")).endswith("<think>\n\n</think>\n\n")


def test_the_tenth_prompt_of_a_tool_loop_is_cached(create, favour):
    messages = [{"role": "system", "content": "Roll until I say stop. " * 8}, *HI]
    once = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 99}
    for turn in range(10):
        reply = create(
            messages=messages,
            tools=TOOLS,
            logit_bias=favour("abcdef", 50),
            extra_body={"thinking_token_budget": 8},
            **once,
        )
        message = reply.choices[0].message.model_dump()
        message["tool_calls"][0]["id"] = f"the-client's-{turn}"
        result = {"role": "tool", "tool_call_id": f"the-client's-{turn}", "content": "4"}
        messages += [message, result]
    assert reply.usage.prompt_tokens_details.cached_tokens >= 0.9 * reply.usage.prompt_tokens
