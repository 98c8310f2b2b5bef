from dataclasses import replace

import pytest

from paceline.engine.decoding.grammar import json_grammar, regex_grammar
from paceline.engine.inputs.conversation import Conversation
from paceline.errors import InvalidRequest
from tests.engine.decoding.forms.families import ASKING, FAMILIES, THOUGHT, template
from tests.engine.decoding.forms.stage import Barred, byte_vocabulary, gist, staged, with_turn

HI = Conversation([{"role": "user", "content": "Hi"}])
# How each family's reply starts a thought, and gets from there to its text.
THINKERS = {
    "qwen3": ("<think>\n", "\n</think>\n\n"),
    "qwen3.5": ("", "\n</think>\n\n"),
    "r1-distill": ("", "\n</think>\n\n"),
    "gemma4": ("<|channel>thought\n", "<channel|>"),
    "ministral": ("[THINK]", "[/THINK]"),
    "gpt-oss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
}
every_thinker = pytest.mark.parametrize(
    ("stage", "start", "end"),
    [(FAMILIES[name].stage(), *markers) for name, markers in THINKERS.items()],
    ids=THINKERS,
)


def continuing(**last):
    return Conversation([*HI.messages, {"role": "assistant", **last}], continue_last=True)


@every_thinker
def test_a_thought_is_apart_and_counted_and_costs_no_grammar(stage, start, end):
    assert stage.submission(HI).grammar is None
    choice = stage.replay(HI, f"{start}Hm, é.{end}Hello.{stage.end}")
    assert (gist(choice), choice.finish_reason) == (("Hm, é.", "Hello.", []), "stop")
    thought = stage.text(choice.tokens[: choice.reasoning_tokens])
    assert thought == f"{start}Hm, é.{end}".rstrip().removesuffix("<|channel|>final<|message|>")
    cut = stage.replay(HI, f"{start}Hm, a <")
    assert (gist(cut), cut.finish_reason) == (("Hm, a <", "", []), "length")
    assert cut.reasoning_tokens == len(cut.tokens)


@every_thinker
def test_a_format_starts_after_the_thought(stage, start, end):
    asking = replace(HI, response_format=regex_grammar(r"\s[ab]\s", "f"))
    choice = stage.replay(asking, f"{start}Not {{a}}.{end}\na {stage.end}")
    assert (gist(choice), choice.finish_reason) == (("Not {a}.", "\na ", []), "stop")
    with pytest.raises(Barred):
        stage.replay(asking, f"{start}Hm.{end}Hello")


@every_thinker
@pytest.mark.parametrize("word", ["x", "€"])
def test_at_its_bound_a_thought_is_closed_and_the_answer_follows(stage, start, end, word):
    """The model would think for ever, and is never stopped in the middle of a character."""
    wishes = stage.tokens(start + word * 60)
    header = stage.tokens("<|channel|>final<|message|>") if "final" in end else []
    answer = [*header, *stage.tokens("Done." + stage.end)]
    closed = False

    def pick(allowed):
        nonlocal closed
        if len(allowed) == 1 and wishes[0] not in allowed and not (closed and answer[0] in allowed):
            closed = True
            return int(allowed[0])
        return (answer if closed else wishes).pop(0)

    choice = stage.run(stage.submission(replace(HI, thinking_budget=20)), pick)
    assert (choice.text, choice.finish_reason, set(choice.reasoning)) == ("Done.", "stop", {word})
    closing = stage.tokens(end.rstrip().removesuffix("<|channel|>final<|message|>"))
    assert 20 <= choice.reasoning_tokens - len(closing) < 20 + len(word.encode())


@every_thinker
def test_a_bound_leaves_a_short_thoughts_answer_alone(stage, start, end):
    choice = stage.replay(replace(HI, thinking_budget=30), f"{start}Hm.{end}{'a' * 40}{stage.end}")
    assert gist(choice) == ("Hm.", "a" * 40, [])


@every_thinker
def test_with_no_effort_the_prompt_has_closed_the_thought(stage, start, end):
    assert stage.prompt(replace(HI, reasoning_effort="none")).endswith(end)
    assert stage.submission(replace(HI, reasoning_effort="none")).grammar is None


def test_a_model_that_thinks_though_its_template_does_not_say_so_is_stopped_at_once():
    stage = staged(
        template(), byte_vocabulary(["<|im_end|>"], ["<think>", "</think>"]), "<|im_end|>"
    )
    off = replace(HI, reasoning_effort="none")
    assert stage.prompt(off) == stage.prompt(HI)
    assert gist(stage.replay(off, "<think>\n</think>\n\nHello")) == ("", "Hello", [])
    with pytest.raises(Barred):
        stage.replay(off, "<think>\nHm")


def test_an_effort_leaves_half_of_the_tokens_to_the_answer_and_reaches_harmonys_template():
    low = replace(HI, reasoning_effort="low")
    assert [low.max_thought_tokens(most) for most in (None, 100, 9000)] == [1024, 50, 1024]
    assert replace(HI, reasoning_effort="high").max_thought_tokens(100) is None
    assert "<|message|>high" in FAMILIES["gpt-oss"].stage().prompt(
        replace(HI, reasoning_effort="max")
    )


def test_a_model_that_cannot_think_pays_nothing_for_an_effort():
    submission = FAMILIES["qwen2.5"].stage().submission(replace(HI, reasoning_effort="low"))
    assert (submission.grammar, submission.expected) == (None, None)


@pytest.mark.parametrize("name", [*THINKERS.keys() - {"r1-distill"}, "smollm3", "lfm2.5"])
def test_a_thought_is_taken_back(name):
    stage = FAMILIES[name].stage()
    after = with_turn(ASKING, stage.replay(ASKING, FAMILIES[name].reply + stage.end))
    assert stage.prompt(after).count(THOUGHT) == 1


def test_words_beside_calls_stay_in_their_turn_where_a_template_would_put_them_later():
    late = "{% for m in messages if m.tool_calls %}{{ m.content }}{% endfor %}"
    family = FAMILIES["gemma4"]
    source = (
        family.template.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}") + late
    )
    stage = replace(family, template=source).stage()
    text = stage.prompt(with_turn(ASKING, stage.replay(ASKING, family.reply + stage.end)))
    assert text.index("Let me see") < text.index("call:weather")


@every_thinker
def test_a_continued_message_is_past_its_thought(stage, start, end):
    asking = continuing(content="One, two, ", reasoning="Count.")
    assert stage.prompt(asking) == f"{stage.prompt(HI)}{start}Count.{end}One, two, "
    assert gist(stage.replay(asking, " three")) == ("", " three", [])


def test_a_thought_can_be_continued():
    stage = FAMILIES["qwen3"].stage()
    for asking in (continuing(content="<think>\nSo "), continuing(reasoning="So ")):
        assert stage.prompt(asking) == stage.prompt(HI) + "<think>\nSo "
        assert gist(stage.replay(asking, "yes\n</think>\n\nYes")) == ("yes", "Yes", [])


def test_a_format_holds_for_the_whole_of_a_continued_message():
    stage = FAMILIES["qwen2.5"].stage()
    numbers = json_grammar({"items": {"type": "integer"}}, "response_format")
    asking = replace(continuing(content="[1, "), response_format=numbers)
    assert stage.replay(asking, "2]" + stage.end).finish_reason == "stop"
    with pytest.raises(InvalidRequest, match="does not fit response_format"):
        stage.replay(replace(continuing(content="Well"), response_format=numbers), "2]")


def test_a_continued_message_cannot_make_control_tokens():
    stage = FAMILIES["qwen2.5"].stage()
    ends = [
        stage.chat.prompt(c).tokens.count(*stage.end_tokens)
        for c in (HI, continuing(content=stage.end))
    ]
    assert ends == [1, 1]


@pytest.mark.parametrize(
    "messages",
    [HI.messages, [{"role": "assistant", "content": "Hi"}]],
    ids=["a user's", "the only one"],
)
def test_what_cannot_be_continued_is_refused(messages):
    with pytest.raises(InvalidRequest, match="can be continued"):
        FAMILIES["qwen3"].stage().prompt(Conversation(messages, continue_last=True))
