"""Closes a thought that has used up its tokens, so that the answer follows.

llguidance can bound a rule's tokens itself, but its matcher can then no longer be rolled back.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Self

from paceline.engine.decoding.forms.expected import Place


class ThoughtLimit:
    """Follows one answer. It costs nothing but a list of the tokens until the limit is reached."""

    def __init__(
        self, max_tokens: int, closing: list[int], place_after: Callable[[Sequence[int]], Place]
    ) -> None:
        self._max_tokens = max_tokens
        self._closing = closing
        self._place_after = place_after
        self._tokens: list[int] = []
        self._answered_by: int | None = None  # a count of tokens by which the answer had begun

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._tokens = self._tokens.copy()
        return twin

    def push(self, token: int) -> None:
        self._tokens.append(token)

    def rollback(self, count: int) -> None:
        del self._tokens[len(self._tokens) - count :]
        if self._answered_by is not None and self._answered_by > len(self._tokens):
            self._answered_by = None

    def forced(self) -> list[int]:
        """The tokens that must come next, which are what is left of the closing, or else none."""
        tokens = self._tokens
        if len(tokens) < self._max_tokens or self._answered_by is not None:
            return []
        place = self._place_after(tokens)
        if place is Place.ANSWER:
            self._answered_by = len(tokens)
        if place is not Place.THOUGHT:
            return []
        lengths = range(len(self._closing) - 1, 0, -1)
        return self._closing[next((n for n in lengths if tokens[-n:] == self._closing[:n]), 0) :]
