"""How well decisions agree with the true answers that their rows carry."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from paceline.jobs.rows import JobRow, Result

SEPARATE_SCORES = 20
"""With more names than this, they are taken for the rows' own ids, and scored together."""

_YES_OR_NO = {
    **dict.fromkeys(("yes", "y", "true", "t", "1", "1.0"), True),
    **dict.fromkeys(("no", "n", "false", "f", "0", "0.0"), False),
}


class Ranking(NamedTuple):
    auc: float  # the chance that a true yes gets a higher probability than a true no
    best_threshold: float
    best_balanced_accuracy: float


@dataclass(slots=True)
class Score:
    """One question's record. It keeps eight bytes for each yes/no row."""

    rows: Counter[object] = field(default_factory=Counter)  # by true answer
    right: Counter[object] = field(default_factory=Counter)
    unreadable: int = 0  # true answers that the question cannot have
    first_unreadable_line: int | None = None
    probabilities: defaultdict[object, "array[float]"] = field(  # of yes, by true answer
        default_factory=lambda: defaultdict(lambda: array("d"))
    )

    def add(self, answer: Mapping[str, Any], given: object, line: int) -> None:
        truth, guess = _truth_and_guess(answer, str(given).strip())
        if truth is None:
            self.unreadable += 1
            self.first_unreadable_line = self.first_unreadable_line or line
            return
        self.rows[truth] += 1
        self.right[truth] += truth == guess
        if answer["type"] == "noul":
            self.probabilities[truth].append(answer["noul"])

    @property
    def balanced_accuracy(self) -> float | None:
        """The mean, over true answers, of the share that was got right. It needs two of them."""
        shares = [self.right[truth] / count for truth, count in self.rows.items()]
        return sum(shares) / len(shares) if len(shares) > 1 else None

    def ranking(self) -> Ranking | None:
        """For a yes/no question that has had both answers."""
        if len(self.probabilities) < 2:
            return None
        yes, no = np.sort(self.probabilities[True]), np.sort(self.probabilities[False])
        beaten = no.searchsorted(yes, "left") + no.searchsorted(yes, "right")  # a tie counts half
        seen = np.union1d(yes, no)
        thresholds = np.append(seen[0], (seen[1:] + seen[:-1]) / 2)
        yes_right = 1 - yes.searchsorted(thresholds) / len(yes)
        accuracies = (yes_right + no.searchsorted(thresholds) / len(no)) / 2
        best = accuracies.argmax()
        auc = beaten.mean() / 2 / len(no)
        return Ranking(float(auc), float(thresholds[best]), float(accuracies[best]))


def score(answered: Iterable[tuple[JobRow, Result]]) -> dict[str, Score]:
    """By question. Rows that failed, or that carry no true answer, count for nothing."""
    scores: defaultdict[str, Score] = defaultdict(Score)
    pooled: defaultdict[str, Score] = defaultdict(Score)
    for row, result in answered:
        for name, given in row.expected.items():
            if result.failed or given is None or not str(given).strip():
                continue
            answer = result.body["answers"][name]
            pooled[f"every {answer['type']} question"].add(answer, given, row.line)
            if len(scores) <= SEPARATE_SCORES:
                scores[name].add(answer, given, row.line)
    return dict(scores if len(scores) <= SEPARATE_SCORES else pooled)


def _truth_and_guess(answer: Mapping[str, Any], given: str) -> tuple[object, object]:
    if answer["type"] == "noul":
        return _YES_OR_NO.get(given.casefold()), answer["noul"] >= 0.5
    options = answer["probabilities"]  # by an option's name, or by a level's number
    names = {str(text).strip(): level for level, text in answer.get("legend", {}).items()}
    # A level's own text comes first: on a scale of 1 to 5, "1" is not the level numbered 1.
    truth = names.get(given, given)
    return truth if truth in options else None, max(options, key=options.__getitem__)
