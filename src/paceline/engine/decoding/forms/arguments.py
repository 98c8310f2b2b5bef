"""Turns a call's arguments into JSON text as they arrive, whatever notation they are written in."""

import json
import re
from typing import Protocol

from pydantic_core import from_json

from paceline.engine.decoding.forms.branches import SchemaBranches, has_type
from paceline.engine.decoding.forms.expected import Expected
from paceline.engine.decoding.forms.families import GEMMA_QUOTE
from paceline.engine.decoding.forms.markers import start_of
from paceline.engine.decoding.schemas import Schema

PARAMETER_END, FUNCTION_END = "</parameter>", "</function>"

_NEXT_PARAMETER = re.compile(f"<parameter=([^>]*)>\n|{FUNCTION_END}")
_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_WORD_END = re.compile(r"[,)\]}]")
_KEY_END = re.compile("[:=]")


class ArgumentReader(Protocol):
    done: bool

    def read(self, text: str) -> tuple[str, str]:
        """The JSON that `text` adds, and what is left of `text`, to be given again with more."""


def argument_reader(expected: Expected, name: str) -> ArgumentReader:
    assert expected.calls
    match expected.calls.arguments:
        case "json":
            return JsonReader()
        case "tags":
            return TagReader(SchemaBranches(expected.functions[name].schema, lenient=True))
        case "gemma":
            return LiteralReader(expected.markers.as_read(GEMMA_QUOTE))
        case "python":
            return LiteralReader(in_call=True)


class JsonReader:
    """The arguments end where their braces balance, not counting those in strings."""

    def __init__(self) -> None:
        self.done = self._in_string = self._escaped = False
        self._depth = 0

    def read(self, text: str) -> tuple[str, str]:
        for at, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self.done = True
                    return text[: at + 1], text[at + 1 :]
        return text, ""


class LiteralReader:
    """Python's literals, or Gemma's: there keys are bare, and strings lie raw between `quote`s."""

    def __init__(self, quote: str | None = None, in_call: bool = False) -> None:
        """`in_call` starts among a Python call's keyword arguments, just after its bracket."""
        self.done = False
        self._raw_quote = quote
        self._open = ["("] if in_call else []  # the brackets that have not been closed
        self._unsent = "{" if in_call else ""
        self._wants_key = in_call
        self._quote: str | None = None  # of the string that is being read

    def read(self, text: str) -> tuple[str, str]:
        written, self._unsent = [self._unsent], ""
        while text and not self.done:
            piece, taken = self._in_string(text) if self._quote else self._between_strings(text)
            if not taken:
                break
            written.append(piece)
            text = text[taken:]
        return "".join(written), text

    def _between_strings(self, text: str) -> tuple[str, int]:
        """The next piece of JSON and how much of `text` it takes: none if more must come first."""
        first = text[0]
        if first in ")]}":
            self._open = self._open[:-1]
            self._wants_key, self.done = False, not self._open
            return "]" if first == "]" else "}", 1
        if first == ",":
            self._wants_key = self._open[-1:] != ["["]
            return ", ", 1
        if first == " ":
            return "", 1
        if self._wants_key and (self._raw_quote or self._open[-1:] == ["("]):
            if not (end := _KEY_END.search(text)):
                return "", 0
            self._wants_key = False
            return f"{_json(text[: end.start()])}: ", end.end()
        if first in ":[{":
            self._open += first.strip(":")
            self._wants_key = first == "{"
            return ": " if first == ":" else first, 1
        for quote in [self._raw_quote] if self._raw_quote else "'\"":
            if text.startswith(quote):
                self._quote = quote
                return '"', len(quote)
        if not (end := _WORD_END.search(text)):
            return "", 0
        word = text[: end.start()]
        return _WORDS.get(word, word), len(word)

    def _in_string(self, text: str) -> tuple[str, int]:
        assert self._quote
        if text.startswith(self._quote):
            taken, self._quote = len(self._quote), None
            return '"', taken
        plain = text.partition(self._quote)[0]
        if self._raw_quote:
            plain = plain if plain != text else text[: start_of(self._quote, text)]
        elif text[0] != "\\":
            plain = plain.partition("\\")[0]
        elif len(text) < 2:
            return "", 0
        elif self._quote == '"':  # the grammar has made it one of JSON's escapes
            return text[:2], 2
        else:
            return _json(_ESCAPES.get(text[1], text[:2]))[1:-1], 2
        return _json(plain)[1:-1], len(plain)


class TagReader:
    """`<parameter=KEY>`, the value and `</parameter>`, each on a line of its own.

    A string has no quotes, so only the schema can tell `"1"` from `1`.
    """

    def __init__(self, schema: SchemaBranches) -> None:
        self.done = False
        self._schema = schema
        self._branches: list[Schema] = []  # of the value that is being read
        self._before_key = "{"
        self._in_string = False

    def read(self, text: str) -> tuple[str, str]:
        written = ""
        while not self.done:
            piece, rest = self._value(text) if self._branches else self._key(text)
            written += piece
            if len(rest) == len(text):
                break
            text = rest
        return written, text

    def _key(self, text: str) -> tuple[str, str]:
        if not (found := _NEXT_PARAMETER.search(text)):
            return "", text
        rest = text[found.end() :]
        if found[0] == FUNCTION_END:
            self.done = True
            return "{}" if self._before_key == "{" else "}", rest
        self._branches = self._schema.of_property(found[1])
        before, self._before_key = self._before_key, ", "
        return f"{before}{_json(found[1])}: ", rest

    def _value(self, text: str) -> tuple[str, str]:
        value, ended, rest = text.partition(PARAMETER_END)
        value = (value if ended else text[: start_of(PARAMETER_END, text)]).removesuffix("\n")
        quoted = _json(value)[1:] if self._in_string else _json(value)
        if ended:
            other = None if self._in_string else _as_json(value, self._branches)
            self._branches, self._in_string = [], False
            return other or quoted, rest
        # A string is sent as it comes. Any other value is short, or of no use until it is whole.
        others = {branch["type"] for branch in self._branches} - {"string"}
        if self._in_string or not others or (others == {"null"} and len(value) > len("null")):
            self._in_string = True
            return quoted[:-1], text[len(value) :]
        return "", text


def _as_json(text: str, branches: list[Schema]) -> str | None:
    """`text` as a value other than a string, if it reads as one that a branch allows."""
    written, rest = LiteralReader().read(f"[{text}]")
    try:
        (value,) = from_json(written, allow_inf_nan=False)
    except ValueError:
        return None
    # The reader passes over spaces, which in a string such as "1 " or " [1]" are part of it.
    if rest or isinstance(value, str) or text != text.strip():
        return None
    fits = (
        has_type(value, [one["type"]]) and value in one.get("enum", [value]) for one in branches
    )
    return written[1:-1] if any(fits) else None


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
