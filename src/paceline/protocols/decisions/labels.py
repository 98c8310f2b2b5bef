"""Reads the odds of a question's possible answers off the model's logits.

The model is never left to write. Each possible answer is a list of tokens, and all that matters is
where the lists part ways. There the model's odds for the tokens on offer are scaled to add up to 1.
"Yes" and "No" part at once. "refund_full", "refund_part" and "other" part twice, so that question
takes two readouts, and the probability of "refund_full" is the product of its two shares.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Fork:
    path: list[int]  # what the answers that get this far have in common
    answers: dict[int, list[int]]  # for each next token, the indices of the answers that take it


def find_forks(answers: Sequence[list[int]]) -> list[Fork]:
    """Raises `ValueError` if an answer is another one, or the start of it."""
    forks = []
    undecided = [(0, list(range(len(answers))))]
    while undecided:
        depth, group = undecided.pop()
        by_token = defaultdict(list)
        for index in group:
            if depth == len(answers[index]):
                raise ValueError("two answers never part")
            by_token[answers[index][depth]].append(index)
        if len(by_token) > 1:
            forks.append(Fork(answers[group[0]][:depth], dict(by_token)))
        undecided += [(depth + 1, rest) for rest in by_token.values() if len(rest) > 1]
    return forks


def probabilities(forks: Sequence[Fork], readouts: Iterator[Sequence[float]]) -> list[float]:
    """Takes a readout for each fork: the log-probabilities of its tokens, in their order."""
    result: defaultdict[int, float] = defaultdict(lambda: 1.0)
    for fork in forks:
        for share, indices in zip(_softmax(next(readouts)), fork.answers.values(), strict=True):
            for index in indices:
                result[index] *= share
    return [result[index] for index in range(len(result))]


def _softmax(logits: Sequence[float]) -> list[float]:
    highest = max(logits)
    odds = [math.exp(logit - highest) for logit in logits]
    return [each / sum(odds) for each in odds]
