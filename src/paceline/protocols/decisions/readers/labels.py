"""Reads the probabilities of a question's possible answers off the model's logits.

The model is never left to write. Each possible answer is a list of tokens, and all that matters is
where the lists part ways. There the probabilities of the tokens on offer are scaled to add up to 1.
"yes" and "no" part once. "refund all", "refund half" and "keep" part twice, so that question takes
two readouts, and the probability of "refund all" is the product of its two shares.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Fork:
    path: list[int]  # what the answers that get this far have in common
    onward: dict[int, list[int]]  # for each next token, the indices of the answers that take it
    ended: list[int]  # the answer that is complete here, if any, as "refund" beside "refund all"


def find_forks(answers: Sequence[list[int]]) -> list[Fork]:
    """The answers must differ from one another."""
    forks = []
    # Sorted, so that the readouts are the same whatever order the answers are in.
    undecided = [(0, sorted(range(len(answers)), key=answers.__getitem__))]
    while undecided:
        depth, group = undecided.pop()
        onward: defaultdict[int, list[int]] = defaultdict(list)
        ended: list[int] = []
        for index in group:
            tokens = answers[index]
            (onward[tokens[depth]] if depth < len(tokens) else ended).append(index)
        if len(onward) + len(ended) > 1:
            forks.append(Fork(answers[group[0]][:depth], dict(onward), ended))
        undecided += [(depth + 1, rest) for rest in onward.values() if len(rest) > 1]
    return forks


def probabilities(forks: Sequence[Fork], readouts: Iterator[Sequence[float]]) -> list[float]:
    """Takes a readout for each fork: the log-probabilities of its `onward` tokens, in order."""
    result: defaultdict[int, float] = defaultdict(lambda: 1.0)
    for fork in forks:
        groups = [*fork.onward.values(), fork.ended]
        for indices, share in zip(groups, _shares(next(readouts), fork), strict=True):
            for index in indices:
                result[index] *= share
    return [result[index] for index in range(len(result))]


def _shares(logprobs: Sequence[float], fork: Fork) -> list[float]:
    """Of each onward token, and then of ending. Any token that is not on offer would end it."""
    highest = 0.0 if fork.ended else max(logprobs)
    weights = [math.exp(logprob - highest) for logprob in logprobs]
    weights.append(max(1 - sum(weights), 0.0) if fork.ended else 0.0)
    return [each / sum(weights) for each in weights]
