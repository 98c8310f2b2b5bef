"""Reads the true answers that rows carry."""

import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Mapping
from typing import Any

from paceline.errors import PacelineError
from paceline.jobs.tables.forms import cell_text
from paceline.protocols.decisions.requests import as_text

_YES_OR_NO = {
    **dict.fromkeys(("yes", "y", "true", "t", "1"), "yes"),
    **dict.fromkeys(("no", "n", "false", "f", "0"), "no"),
}
_WHOLE_NUMBER = re.compile(r"(\d+)[.,]0{1,2}")  # a data frame writes 1 as 1.0


class Truths:
    """What may stand for each answer of a question that has been checked."""

    def __init__(self, question: Mapping[str, Any], first_level: int = 0) -> None:
        self.type = question["type"]
        self.answers = ["no", "yes"]
        self.numbers: dict[str, str] = {}  # the levels that may be given by their places
        spellings = dict(_YES_OR_NO)
        if self.type != "noul":
            self.answers = list(map(as_text, question["criteria"]))
            keys = list(map(plain, self.answers))
            uses = Counter(keys)  # answers that differ only in their case must be given exactly
            spellings = {k: a for k, a in zip(keys, self.answers, strict=True) if uses[k] == 1}
            # On a scale of "1" to "5", a number is a level's text, and 0 is none of them.
            if self.type == "score" and not any(map(str.isdecimal, keys)):
                self.numbers = {str(n): a for n, a in enumerate(self.answers, first_level)}
        self._spellings = spellings | self.numbers

    def find(self, given: object) -> str | None:
        text = cell_text(given).strip()
        return text if text in self.answers else self._spellings.get(plain(text))

    def require(self, given: object, name: str, place: str) -> str:
        if (answer := self.find(given)) is None:
            raise PacelineError(
                f"{place}: question {name!r:.140} cannot have the true answer "
                f"{reprlib.repr(given)}; its answers are {', '.join(self.answers):.300}. "
                "Leave an unknown answer blank"
            )
        return answer


def is_blank(given: object) -> bool:
    return not cell_text(given).strip()


def plain(text: str) -> str:
    """Less what people vary as they type a label."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().replace("_", " ").split())
    text = text.removesuffix(".")
    return found[1] if (found := _WHOLE_NUMBER.fullmatch(text)) else text
