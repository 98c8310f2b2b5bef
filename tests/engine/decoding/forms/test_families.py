import json
import random
from dataclasses import replace

import jsonschema
import pytest

from paceline.engine.decoding.grammar import json_grammar
from paceline.engine.inputs.conversation import MAX_TOOLS, Conversation, Tool
from paceline.errors import InvalidRequest
from tests.engine.decoding.forms import checks
from tests.engine.decoding.forms.families import ASKING, CITY, FAMILIES, THOUGHT, WEATHER
from tests.engine.decoding.forms.stage import Barred, gist, parsed_calls, with_turn

every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
NOTATIONS = ["qwen2.5", "qwen3.5", "gemma4", "gemma4-gguf", "lfm2"]


@every_family
def test_a_reply_reads_the_same_wherever_it_is_cut(family):
    checks.every_cut_reads_the_same(family.stage(), family)


@every_family
def test_a_reply_that_is_sent_back_renders_and_is_cached(family):
    checks.round_trip_renders(family.stage(), family)
    assert checks.cached_share(family.stage(), family) >= 0.9


@every_family
def test_words_alone_are_an_answer_under_auto(family):
    stage, words = family.stage(), '{"name": "Ann"} <tool is [TOOL'
    header = "<|channel|>final<|message|>" if "<|channel|>" in family.reply else ""
    choice = stage.replay(replace(ASKING, reasoning_effort="none"), header + words + stage.end)
    assert (gist(choice), choice.finish_reason) == (("", words, []), "stop")


@every_family
def test_a_reply_that_is_cut_short_says_so_and_can_be_sent_back(family):
    stage = family.stage()
    cut = stage.replay(ASKING, family.reply[: family.reply.index("Süd")])
    assert cut.finish_reason == "length"
    assert cut.tool_calls[0].arguments.startswith('{"city": "12 ')  # so it came as it was written
    assert "Sunny" in stage.prompt(with_turn(ASKING, cut))


@every_family
def test_another_models_parallel_calls_without_ids_render(family):
    calls = [{"function": {"name": name, "arguments": "{}"}} for name in ("weather", "time")]
    results = [{"role": "tool", "content": text} for text in ("Sunny", "Noon")]
    messages = [*ASKING.messages, {"role": "assistant", "tool_calls": calls}, *results]
    text = family.stage().prompt(replace(ASKING, messages=messages))
    assert (
        text.index("Weather?") < text.rindex("weather") < text.index("Sunny") < text.index("Noon")
    )


@every_family
def test_a_format_under_auto_gives_that_or_calls(family):
    stage, schema = family.stage(), {"properties": {"name": {"type": "string"}}}
    asking = replace(ASKING, response_format=json_grammar(schema, "f"), reasoning_effort="none")
    header = "<|channel|>final<|message|>" if "<|channel|>" in family.reply else ""
    assert stage.replay(asking, header + '{"name": "time"}' + stage.end).text == '{"name": "time"}'
    form = stage.chat.traits.calls
    start = form.opening or ("<|channel|>commentary" if header else "{")
    calls = family.reply[family.reply.index(start, family.reply.find("No: a < b.") + 1) :]
    assert parsed_calls(stage.replay(asking, calls + stage.end))[0][1]["city"] == CITY
    with pytest.raises(Barred):
        stage.replay(asking, header + "Words")


def test_the_most_tools_fit_in_the_form_that_is_longest_to_write():
    many = [Tool(f"mcp__some_server__tool_{n}") for n in range(MAX_TOOLS - 2)]
    family = FAMILIES["gpt-oss"]
    checks.reply_is_read(family.stage(), family, replace(ASKING, tools=[*ASKING.tools, *many]))


def test_only_allowed_tools_are_called_though_all_are_shown():
    family = FAMILIES["qwen2.5"]
    asking = replace(ASKING, allowed_tools=["time"])
    assert family.stage().prompt(asking) == family.stage().prompt(ASKING)
    with pytest.raises(Barred, match="w"):
        family.stage().replay(asking, family.reply)


def test_an_empty_list_is_smollm2s_way_to_call_nothing():
    stage = FAMILIES["smollm2"].stage()
    choice = stage.replay(ASKING, "<tool_call>[]</tool_call>Hello." + stage.end)
    assert (gist(choice), choice.finish_reason) == (("", "Hello.", []), "stop")


def test_granite_may_open_its_calls_with_a_tag_that_its_template_does_not_ask_for():
    family = FAMILIES["granite3"]
    other = replace(family, reply=family.reply.replace("<|tool_call|>", "<tool_call>"))
    checks.every_cut_reads_the_same(family.stage(), other)


def test_a_control_token_that_is_only_spelled_out_is_text():
    stage = FAMILIES["granite3"].stage()
    spelled = stage.tokenizer.encode_plain("<|tool_call|>[")
    assert gist(stage.replay(ASKING, spelled)) == ("", "<|tool_call|>[", [])


def test_a_stop_string_ends_only_the_text():
    family = FAMILIES["qwen3"]
    stage, reply = family.stage(), family.reply + family.stage().end
    assert stage.replay(ASKING, reply, stop=["Perhaps", "days"]).finish_reason == "tool_calls"
    stopped = stage.replay(ASKING, reply, stop=["Perhaps", ", if"])
    assert (gist(stopped), stopped.stop_string) == ((THOUGHT, "Let me see", []), ", if")


NODE = {
    "type": "object",
    "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 1}},
}
SHAPES = [{"properties": {"is": {"const": tag}}, "required": ["is"]} for tag in ("a", "b")]
PROPERTIES = {
    "word": {"type": "string", "minLength": 2, "maxLength": 5},
    "code": {"type": "string", "pattern": "^[a-c]{2}/\\d$"},
    "text": {"type": "string"},
    "day": {"type": "string", "format": "date"},
    "pick": {"enum": ["it's", "1", 2, None, [1, "x"], {"k": False}]},
    "maybe": {"anyOf": [{"type": "string", "maxLength": 6}, {"type": "null"}]},
    "count": {"type": "integer", "minimum": 3, "maximum": 40},
    "pair": {"type": "array", "prefixItems": [{"type": "boolean"}], "minItems": 2, "maxItems": 3},
    "tree": {"$ref": "#/$defs/node"},
    "shape": {"oneOf": SHAPES},
    "map": {"type": "object", "additionalProperties": {"type": "number", "maximum": 9}},
    "free": {},
}


def wander(stage, submission, seed):
    """A reply of random tokens, which leans to those that close something."""
    draw = random.Random(seed)
    closers = [*stage.tokens("\"'}]),:=>\n"), *stage.tokens('<|"|>')[-1:], *stage.end_tokens]
    script, drawn = [], 0

    def pick(allowed):
        nonlocal drawn
        drawn += 1
        if not script and draw.random() < 0.15:
            script.extend(stage.tokens("\n</parameter>"))
        if script and script[0] in allowed:
            return script.pop(0)
        script.clear()
        open_to = [token for token in closers if token in allowed]
        token = int(draw.choice(open_to if open_to and draw.random() < 0.4 else allowed))
        return token if drawn < 600 else None

    return stage.run(submission, pick)


@pytest.mark.parametrize("name", NOTATIONS)
def test_whatever_the_grammar_allows_is_valid_under_the_schema(name):
    stage, seeds = FAMILIES[name].stage(), iter(range(40))
    for required in PROPERTIES:
        schema = {"properties": PROPERTIES, "required": [required], "$defs": {"node": NODE}}
        tools = [Tool("f", None, schema, strict=True)]
        asking = Conversation(ASKING.messages, tools, "required", None, False, None, "none")
        choices = (wander(stage, stage.submission(asking), seed) for seed in seeds)
        ((_, arguments),) = parsed_calls(next(c for c in choices if c.finish_reason != "length"))
        jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize(
    "hard",
    [
        {"type": "string", "pattern": "^(?!x)[a-z]+$"},
        {"type": "array", "uniqueItems": True},
        {"not": {"type": "null"}},
        {"oneOf": [{"type": "string"}, {"maxLength": 3}]},
        {"$ref": "#/nowhere"},
        {"type": "text"},
    ],
    ids=json.dumps,
)
def test_what_cannot_be_enforced_fails_only_a_strict_tool(name, hard):
    family = FAMILIES[name]
    parameters = WEATHER.parameters | {"properties": WEATHER.parameters["properties"] | {"x": hard}}
    tools = [replace(WEATHER, parameters=parameters), Tool("time")]
    checks.reply_is_read(family.stage(), family, replace(ASKING, tools=tools))
    with pytest.raises(Barred):  # the rest of the schema still holds
        reply = family.reply.replace("2,", "0,").replace("2\n<", "0\n<")
        family.stage().replay(replace(ASKING, tools=tools), reply)
    tools[0] = replace(tools[0], strict=True)
    with pytest.raises(InvalidRequest, match=r"the tool weather, .*the property x"):
        family.stage().replay(replace(ASKING, tools=tools), family.reply)


@pytest.mark.parametrize("name", NOTATIONS)
def test_tools_that_are_too_many_to_enforce_fail_no_request(name):
    family = FAMILIES[name]
    many = [
        Tool(f"f{n}", None, {"properties": {"x": {"const": str(n) * 4000}}}) for n in range(10, 50)
    ]
    stage = family.stage()
    checks.reply_is_read(stage, family, replace(ASKING, tools=[*ASKING.tools, *many]))
