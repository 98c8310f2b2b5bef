"""What a decision needs of either way of asking."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

Logprobs = Sequence[Sequence[float]]
"""For each of a question's readouts, those of its labels."""


class Readout(NamedTuple):
    question: str  # its id
    tokens: list[int]  # after the reader's `shared`
    labels: tuple[int, ...]  # the tokens whose odds of coming next are wanted


class Reader(Protocol):
    shared: list[int]
    with_prior: set[str]  # the questions that are also asked about a blank text
    blank: list[int]  # which then takes the place of `shared`

    def readouts(self) -> Iterator[Readout]:
        """Made one at a time, so that a request is refused as soon as it passes a limit."""

    def probabilities(self, name: str, read: Logprobs, prior: Logprobs | None) -> list[float]:
        """Of a question's answers, as `answers.answer` takes them."""


def softmax(scores: Sequence[float]) -> list[float]:
    highest = max(scores)
    weights = [math.exp(score - highest) for score in scores]
    total = math.fsum(weights)  # exact, so the same in any order
    return [weight / total for weight in weights]
