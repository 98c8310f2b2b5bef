"""Prompt lookup: what followed the latest tokens when they last stood in this same sequence.

It reads no other sequence, so a draft can tell nobody anything about another's text.
"""

import sys
from collections import abc

from paceline.scheduling import Sequence
from paceline.scheduling.speculation import Allowance, Draft, Guess

_LONGEST_MATCH = 12  # a longer one is hardly surer


class Lookup:
    """Keeps each token as one character, so that `str.rfind` does the search with no index."""

    def __init__(self) -> None:
        self._texts: dict[Sequence, str] = {}

    def seconds(self, drafts: list[Draft]) -> float:
        return 0.0

    def propose(
        self, drafts: list[Draft], allowance: Allowance
    ) -> tuple[list[Guess | None], float]:
        return list(map(self._guess, drafts)), 0.0

    def forget(self, sequence: Sequence) -> None:
        self._texts.pop(sequence, None)

    def _guess(self, draft: Draft) -> Guess | None:
        tokens, text = draft.sequence.tokens, self._texts.get(draft.sequence, "")
        text = self._texts[draft.sequence] = text + _as_text(tokens[len(text) :])
        latest = text[-_LONGEST_MATCH:] + _as_text(draft.tokens)
        # A longer match cannot end later than a shorter one, so the text is passed over only once.
        matched, end = 0, len(text) - 1
        for length in range(1, min(_LONGEST_MATCH, len(latest)) + 1):
            if (found := text.rfind(latest[-length:], 0, end)) < 0:
                break
            matched, end = length, found + length
        return Guess(tokens[end], matched / (matched + 3)) if matched else None


def _as_text(tokens: abc.Iterable[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])
