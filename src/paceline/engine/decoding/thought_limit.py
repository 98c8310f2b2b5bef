"""Closes a thought that has used up its tokens, so that the answer follows.

llguidance can bound a rule's tokens itself, but that slows its parser, and keeps it from merging
the subgrammars of a format and of the tools.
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
        self._is_over = False

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._tokens = self._tokens.copy()
        return twin

    def push(self, token: int) -> None:
        if not self._is_over:
            self._tokens.append(token)

    def forced(self) -> int | None:
        """The next token of the closing, if the thought must close."""
        tokens = self._tokens
        if len(tokens) < self._max_tokens or self._is_over:
            return None
        place = self._place_after(tokens)
        if place is Place.ANSWER:
            self._is_over, self._tokens = True, []
        if place is not Place.THOUGHT:
            return None
        lengths = range(len(self._closing) - 1, 0, -1)
        return self._closing[next((n for n in lengths if tokens[-n:] == self._closing[:n]), 0)]
