"""The grammar of a whole reply: a thought, and then text in its format, tool calls, or both."""

import re
from dataclasses import replace

from paceline.engine.decoding.forms.argument_grammar import ArgumentGrammar
from paceline.engine.decoding.forms.branches import SchemaBranches
from paceline.engine.decoding.forms.expected import Expected, Function, Place
from paceline.engine.decoding.forms.families import NAME
from paceline.engine.decoding.forms.markers import lark_piece, literal
from paceline.engine.decoding.forms.rules import ANY_TEXT, Rules
from paceline.engine.decoding.grammar import (
    MAX_GRAMMAR_CHARACTERS,
    Grammar,
    check_length,
    json_rule,
)
from paceline.engine.decoding.schemas import Unenforceable
from paceline.errors import InvalidRequest

_LAYOUT = r"/[ \n]*/"
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] ?|.')
_ANY_OBJECT = Function({"type": "object"}, strict=False)


def reply_grammar(expected: Expected) -> Grammar:
    built = _ReplyGrammar(expected)
    if built.schema_characters > MAX_GRAMMAR_CHARACTERS:  # only a strict tool may fail a request
        loose = {name: f if f.strict else _ANY_OBJECT for name, f in expected.functions.items()}
        built = _ReplyGrammar(replace(expected, functions=loose))
    check_length(built.schema_characters, "tools")
    fields = ["tools"] if expected.calls else []
    fields += [expected.text_format.field] if expected.text_format else []
    return Grammar(built.lark, " or ".join(fields) or "reasoning_effort", expected.free_text)


class _ReplyGrammar:
    def __init__(self, expected: Expected) -> None:
        self._expected = expected
        self._rules = Rules(expected.markers)
        self._marker = expected.markers.lark
        # Whether free text competes with the markers at the start of the reply and of its answer.
        self._among_text = expected.free_text and not expected.text_header
        self.schema_characters = 0  # the rest is bounded by the number of tools
        start = f"start: {self._thought()} {self._answer()}"
        self.lark = "\n".join([start, *self._rules.lines])

    def _thought(self) -> str:
        form, place = self._expected.thought, self._expected.begins_at
        if form is None or place not in (Place.START, Place.THOUGHT):
            return ""
        rest = self._rules.until(form.closing)
        if form.gap and not self._expected.free_text:
            rest += f" {literal(form.gap)}"
        return rest if place is Place.THOUGHT else f"({self._first(form.opening)} {rest})?"

    def _answer(self) -> str:
        expected, rules, form = self._expected, self._rules, self._expected.calls
        has_begun = expected.begins_at is Place.TEXT
        header = "" if has_begun else self._marker(expected.text_header)
        text_format = expected.text_format
        body = text_format.lark.removeprefix("start: ") if text_format else rules.terminal(ANY_TEXT)
        text = f"{header} {rules.rule(body)}"
        if form is None:
            return text
        calls = self._calls()
        if expected.must_call:
            return f"{self._any_of(form.openings)} {calls}"
        if text_format or not form.opening:
            return rules.rule(f"{self._any_of(form.openings)} {calls}", text)
        words = rules.rule(*map(rules.until, form.openings))
        nothing = ""
        if form.may_be_empty:
            nothing = f"({words} {self._any_of(form.list_starts)} {self._marker(form.closing)})*"
        return f"{nothing} {rules.rule(f'{words} {calls}', text)}"

    def _calls(self) -> str:
        """All that follows the opening. Only the end of the turn follows them."""
        expected, form = self._expected, self._expected.calls
        assert form
        call = self._rules.rule(*(self._call(*item) for item in expected.functions.items()))
        more = ""
        if form.separator is not None and expected.parallel_calls:
            more = f"({self._marker(form.separator)} {call})*"
        return f"{self._any_of(form.list_starts)} {call} {more} {self._marker(form.closing)}"

    def _any_of(self, texts: tuple[str, ...]) -> str:
        return self._rules.rule(*map(self._marker, texts)) if any(texts) else ""

    def _call(self, name: str, function: Function) -> str:
        form = self._expected.calls
        assert form
        write = self._marker if form.opening else self._first
        heads = self._rules.rule(*(write(head.replace(NAME, name)) for head in form.heads))
        before = len(self._rules.lines)
        arguments = self._arguments(name, function)
        self.schema_characters += sum(map(len, self._rules.lines[before:]))
        return f"{heads} {arguments} {self._any_of(form.tails)}"

    def _arguments(self, name: str, function: Function) -> str:
        assert self._expected.calls
        notation, lenient = self._expected.calls.arguments, not function.strict
        if notation == "json":
            of = "" if lenient else f"the tool {name}"  # nameless, equal schemas are one rule
            return self._rules.rule(json_rule(function.schema, "tools", lenient, of))
        schema = SchemaBranches(function.schema, lenient)
        try:
            return ArgumentGrammar(self._rules, notation, schema, name).arguments()
        except (Unenforceable, RecursionError) as error:
            if lenient:
                return self._arguments(name, _ANY_OBJECT)
            reason = error if isinstance(error, Unenforceable) else "it is nested too deeply"
            rule = f"tools cannot be enforced: in the tool {name}, {reason}"
            raise InvalidRequest(rule, "tools") from None

    def _first(self, marker: str) -> str:
        """A marker that comes where the answer's text could start instead.

        llguidance's lexer follows the longest match and never goes back. So among free text the
        marker must be lazy, and beside a JSON answer it must be cut into the same lexemes.
        """
        first, *others = self._expected.markers.pieces(marker)
        if isinstance(first, int):
            start = lark_piece(first)
            start = f"{self._rules.terminal(_LAYOUT)} {start}" if self._among_text else start
        elif self._among_text:
            start = self._rules.rule(f"{_LAYOUT} {literal(first)}", lazy=True)
        elif first.startswith("{"):
            start = " ".join(map(literal, _JSON_LEXEME.findall(first)))
        else:
            start = self._rules.rule(literal(first), lazy=True)
        return " ".join([start, *map(lark_piece, others)])
