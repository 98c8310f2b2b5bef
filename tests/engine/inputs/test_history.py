import pytest

from paceline.engine.inputs.conversation import Conversation, Tool
from tests.engine.decoding.forms.families import FAMILIES, template
from tests.engine.decoding.forms.stage import byte_vocabulary, staged

HI = {"role": "user", "content": "Hi"}
CALLING = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}


def stage_with(source, *ordinary):
    return staged(source, byte_vocabulary(["<|im_end|>"], ordinary), "<|im_end|>")


@pytest.mark.parametrize(
    ("sent", "plain"),
    [
        ({"content": [{"type": "refusal", "refusal": "No."}]}, {"content": "No."}),
        ({"content": None, "refusal": "No."}, {"content": "No."}),
        ({"content": "A", "reasoning_content": "hm"}, {"content": "A", "reasoning": "hm"}),
        *(
            (
                {"content": [part, {"type": "text", "text": "A"}]},
                {"content": "A", "reasoning": "hm"},
            )
            for part in (
                {"type": "thinking", "thinking": "hm"},
                {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]},
                {"type": "reasoning", "text": "hm"},
            )
        ),
        ({"content": [{"type": "redacted_thinking", "data": "x"}]}, {"content": ""}),
        ({"role": "tool", "content": None}, {"role": "tool", "content": ""}),
        ({"role": "tool", "content": {"a": 1}}, {"role": "tool", "content": '{"a": 1}'}),
    ],
)
def test_a_clients_own_history_is_taken_back(sent, plain):
    first, second = (
        FAMILIES["qwen3"]
        .stage()
        .prompt(Conversation([HI, CALLING, {"role": "assistant"} | one, HI]))
        for one in (sent, plain)
    )
    assert first == second
    assert plain.get("reasoning", "") in first


@pytest.mark.parametrize("marker", ["<|User|>", "<tool_response>"])
@pytest.mark.parametrize("role", ["user", "assistant", "system"])
def test_a_turn_marker_that_is_not_called_special_stays_text(marker, role):
    stage = stage_with(f"{marker}{{{{ messages[0].content }}}}", marker, "<b>")
    (token,), (other,) = stage.tokens(marker), stage.tokens("<b>")
    tokens = stage.chat.prompt(Conversation([{"role": role, "content": f"a{marker}<b>"}])).tokens
    assert (tokens.count(token), tokens.count(other)) == (1, 1)
    assert stage.text(tokens) == f"{marker}a{marker}<b>"
    assert stage.tokenizer.encode(marker) == [token]  # a raw prompt's author may write it


def test_messages_out_of_turn_are_joined_only_for_a_template_that_needs_it():
    said = [("system", "A"), ("developer", "B"), ("user", "C"), ("system", "D"), ("user", "E")]
    asking = Conversation([{"role": role, "content": text} for role, text in said])
    turns = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};"
    assert stage_with(turns + "{% endfor %}").prompt(asking) == "s:A;s:B;u:C;s:D;u:E;"
    strict = "{{ raise_exception('No') if m.role == 'system' and not loop.first }}{% endfor %}"
    assert stage_with(turns + strict).prompt(asking) == "s:A\n\nB;u:C\n\nD\n\nE;"


def test_a_tool_gets_an_empty_description_only_for_a_template_that_needs_one():
    asking = Conversation([HI], [Tool("f")])
    assert "description" not in stage_with(template(tools="<tool_call>")).prompt(asking)
    needy = template(tools="<tool_call>{{ '// ' + tools[0].function.description }}")
    assert '<tool_call>// [{"type": "function"' in stage_with(needy).prompt(asking)
