"""What must hold for every family, with our own small templates and with the published ones."""

import json
from dataclasses import replace
from itertools import takewhile

from paceline.engine.decoding.forms.parser import ReplyParser
from tests.engine.decoding.forms.families import ASKING, CALLS, THOUGHT, WORDS
from tests.engine.decoding.forms.stage import gist, parsed_calls, with_turn


def reply_is_read(stage, family, asking=ASKING):
    """Its grammar allows the reply, and the parts are right. Returns the choice."""
    choice = stage.replay(asking, family.reply + stage.end)
    assert choice.finish_reason == "tool_calls"
    assert choice.reasoning == (THOUGHT if THOUGHT in family.reply else None)
    assert choice.text == (WORDS if WORDS in family.reply else "")
    assert parsed_calls(choice) == CALLS[: family.calls]
    return choice


def every_cut_reads_the_same(stage, family, asking=ASKING):
    """Returns how many cuts there were."""
    whole = gist(reply_is_read(stage, family, asking))
    expected, decoder = stage.submission(asking).expected, stage.tokenizer.detokenizer()
    stand_ins = expected.markers.stand_ins
    pieces = [stand_ins.get(token) or decoder.push(token) for token in stage.tokens(family.reply)]
    for cut in range(len(pieces) + 1):
        parser, calls = ReplyParser(expected), {}
        first = parser.push("".join(pieces[:cut]))
        second = parser.push("".join(pieces[cut:]), last=True)
        for piece in first.calls + second.calls:
            name, arguments = calls.get(piece.index, (piece.name, ""))
            calls[piece.index] = name, arguments + piece.arguments
        parts = first.reasoning + second.reasoning, first.text + second.text, [*calls.values()]
        assert parts == whole, f"cut after {cut} tokens"
    return len(pieces) + 1


def round_trip_renders(stage, family, asking=ASKING):
    """The calls, as the next prompt has them, are a reply that reads as the same calls."""
    choice = reply_is_read(stage, family, asking)
    after = with_turn(asking, choice)
    text = stage.prompt(after)
    assert text.count("Sunny") == family.calls
    form, before = stage.chat.traits.calls, text[text.index("Weather?") : text.index("Sunny")]
    start = form.opening or form.heads[0].partition("{name}")[0]
    calls = before[before.index(start, before.rfind("No: a < b.") + 1) :]
    # The turn ends at an end token. Gemma's runs on into the results.
    calls = calls.partition(stage.end)[0].partition("<|tool_response>")[0]
    no_thought = replace(asking, tool_choice="required", reasoning_effort="none")
    again = stage.replay(no_thought, calls + stage.end)
    assert parsed_calls(again) == parsed_calls(choice)


def cached_share(stage, family, asking=ASKING, turns=10):
    """How much of a tool loop's last prompt the turn before it has computed."""
    choice, computed = reply_is_read(stage, family, asking), []
    for turn in range(turns):
        prompt = stage.chat.prompt(asking).tokens
        same = takewhile(lambda pair: pair[0] == pair[1], zip(computed, prompt, strict=False))
        share = len(list(same)) / len(prompt)
        computed = prompt + choice.tokens[:-1]
        asking = with_turn(asking, choice, json.dumps({"sky": "clear", "degrees": turn}))
    return share
