"""A form's markers, as one vocabulary has them.

A control token adds no text to an answer, so the parser is given a stand-in for it. That is a lone
surrogate, which no decoded text can hold: a model that spells a marker out has not written it.
"""

import json
import re
from collections.abc import Callable, Mapping

from paceline.engine.decoding.forms.families import ID, NAME, CallForm, declared_texts

_FIRST_STAND_IN = 0xD800
_STAND_IN = re.compile("([\ud800-\udbff])")
NAME_PATTERN = "[A-Za-z0-9_.:/-]+"
_ANY_ID = "[0-9A-Za-z]{9}"


class Markers:
    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        """`control_tokens` has their ids by spelling. Those that any form uses get stand-ins."""
        spelled = "\n".join(declared_texts())
        used = [spelling for spelling in control_tokens if spelling in spelled]
        self._by_spelling = {text: chr(_FIRST_STAND_IN + at) for at, text in enumerate(used)}
        self.stand_ins = {control_tokens[text]: one for text, one in self._by_spelling.items()}
        self._ids = {one: token for token, one in self.stand_ins.items()}

    def as_read(self, text: str) -> str:
        """A declared text as the parser will be given it."""
        for spelling, stand_in in self._by_spelling.items():
            text = text.replace(spelling, stand_in)
        return text

    def pieces(self, text: str) -> list[str | int]:
        """A declared text as control tokens, and the runs of text between them."""
        return [self._ids.get(run, run) for run in _STAND_IN.split(self.as_read(text)) if run]

    def lark(self, text: str) -> str:
        """A declared text as a sequence in a Lark rule."""
        return " ".join(map(lark_piece, self.pieces(text)))

    def head_pattern(self, form: CallForm) -> re.Pattern[str]:
        """Finds a call's head in what the parser is given. Its last group is the name."""
        ending = r"(?=\{)" if form.heads[0].endswith(NAME) else ""  # or the name might go on
        heads = (map(pattern, self.as_read(head.lstrip()).split(NAME)) for head in form.heads)
        return re.compile("|".join(f"({NAME_PATTERN})".join(head) + ending for head in heads))


def lark_piece(piece: str | int) -> str:
    if isinstance(piece, int):
        return f"<[{piece}]>"
    if "\n" in piece or ID in piece:
        return "/" + pattern(piece, _escaped_for_lark).replace("/", r"\/") + "/"
    return literal(piece)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def pattern(text: str, escape: Callable[[str], str] = re.escape) -> str:
    """A declared text as a regular expression."""
    lines = (_ANY_ID.join(map(escape, line.split(ID))) for line in text.split("\n"))
    return r"\n?".join(lines)


def without_stand_ins(text: str) -> str:
    return text if text.isascii() else _STAND_IN.sub("", text)


def start_of(marker: str, text: str) -> int:
    """Where the end of `text` could be the start of `marker`, or else the length of `text`."""
    earliest = max(len(text) - len(marker) + 1, 0)
    while (at := text.find(marker[0], earliest)) >= 0:
        if marker.startswith(text[at:]):
            return at
        earliest = at + 1
    return len(text)


def _escaped_for_lark(text: str) -> str:
    """Python escapes more than Rust's expressions allow."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
