"""What decisions said, and how well that agrees with the true answers that their rows carry."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from paceline.jobs.rows import JobRow, Result
from paceline.jobs.tables.truths import Truths, is_blank
from paceline.protocols.decisions.requests import as_text

SEPARATE_SCORES = 20
"""With more names than this, they are taken for the rows' own ids, and scored together."""


class Figure(NamedTuple):
    value: float
    error: float  # one standard error, from the number of rows


class Ranking(NamedTuple):
    auc: Figure  # the chance that a true yes gets a higher probability than a true no
    best_threshold: float
    best_balanced_accuracy: Figure


@dataclass(slots=True)
class Score:
    """One question's record. It keeps up to sixteen bytes for each row with a true answer."""

    type: str
    said: Counter[str] = field(default_factory=Counter)  # on every row; in the question's order
    confusion: Counter[tuple[str, str]] = field(default_factory=Counter)  # by truth, then answer
    # Of a yes/no, the truth as 0 or 1 and the probability; of a score, the true and expected level.
    truths: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def add(self, answer: Mapping[str, Any], truths: Truths, given: object) -> None:
        self.said.update(dict.fromkeys(truths.answers, 0))
        self.said[said := likeliest(answer)] += 1
        if is_blank(given) or (truth := truths.find(given)) is None:
            return
        self.confusion[truth, said] += 1
        if self.type != "choice":
            self.truths.append(truths.answers.index(truth))
            self.values.append(answer[self.type])

    @property
    def rows(self) -> Counter[str]:
        """By true answer."""
        rows: Counter[str] = Counter()
        for (truth, _), count in self.confusion.items():
            rows[truth] += count
        return rows

    def accuracy(self) -> Figure:
        right = sum(count for (truth, said), count in self.confusion.items() if truth == said)
        return _mean_share([(right, self.confusion.total())])

    def balanced_accuracy(self) -> Figure | None:
        """The mean, over true answers, of the share that was got right. It needs two of them."""
        shares = [(self.confusion[truth, truth], rows) for truth, rows in self.rows.items()]
        return _mean_share(shares) if len(shares) > 1 else None

    def ranking(self) -> Ranking | None:
        """For a yes/no question that has had both answers."""
        if self.type != "noul" or len(self.rows) < 2:
            return None
        values, is_yes = np.array(self.values), np.array(self.truths) == 1
        yes, no = np.sort(values[is_yes]), np.sort(values[~is_yes])
        beaten = no.searchsorted(yes, "left") + no.searchsorted(yes, "right")  # a tie counts half
        auc = float(beaten.mean() / 2 / len(no))
        seen = np.union1d(yes, no)
        thresholds = np.append(seen[0], (seen[1:] + seen[:-1]) / 2)
        yes_right, no_right = len(yes) - yes.searchsorted(thresholds), no.searchsorted(thresholds)
        best = (yes_right / len(yes) + no_right / len(no)).argmax()
        shares = [(int(yes_right[best]), len(yes)), (int(no_right[best]), len(no))]
        error = _auc_error(auc, len(yes), len(no))
        return Ranking(Figure(auc, error), float(thresholds[best]), _mean_share(shares))

    def distance(self) -> Figure | None:
        """For a score: how many levels lie between the expected one and the true one."""
        if self.type != "score" or len(self.values) < 2:
            return None
        distances = np.abs(np.subtract(self.values, self.truths))
        return Figure(float(distances.mean()), distances.std(ddof=1) / math.sqrt(len(distances)))

    def correlation(self) -> Figure | None:
        """For a score: Pearson's, of the expected level with the true one."""
        rows = len(self.values)
        if self.type != "score" or rows < 4 or not (np.ptp(self.values) and np.ptp(self.truths)):
            return None
        r = float(np.corrcoef(self.values, self.truths)[0, 1])
        return Figure(r, (1 - r * r) / math.sqrt(rows - 3))


def likeliest(answer: Mapping[str, Any]) -> str:
    """Yes or no, an option's name, or a level's text."""
    if answer["type"] == "noul":
        return "yes" if answer["noul"] >= 0.5 else "no"
    if answer["type"] == "choice":
        return as_text(answer["choice"])
    levels = answer["probabilities"]
    return as_text(answer["legend"][max(levels, key=levels.__getitem__)])


def score(answered: Iterable[tuple[JobRow, Result]], pool: bool = True) -> dict[str, Score]:
    """By question. Rows that failed count for nothing."""
    scores: dict[str, Score] = {}
    pooled = {kind: Score(kind) for kind in ("noul", "choice", "score")}
    too_many = False
    for row, result in answered:
        for name, answer in {} if result.failed else result.body["answers"].items():
            kind, given = answer["type"], row.expected.get(name)
            truths = Truths(row.body["questions"][name])
            if pool and not is_blank(given):
                pooled[kind].add(answer, truths, given)
            if too_many:
                continue
            if name in scores and scores[name].type != kind:
                name = f"{name} ({kind})"
            scores.setdefault(name, Score(kind)).add(answer, truths, given)
            too_many = pool and len(scores) > SEPARATE_SCORES
    if too_many:
        return {f"every {kind} question": one for kind, one in pooled.items() if one.said}
    return scores


def _mean_share(shares: list[tuple[int, int]]) -> Figure:
    """Of counts of rows, each out of some. One right and one wrong row are added for the error,
    or three right out of three would seem to leave no doubt."""
    variance = sum((right + 1) * (rows - right + 1) / (rows + 2) ** 3 for right, rows in shares)
    mean = sum(right / rows for right, rows in shares) / len(shares)
    return Figure(mean, math.sqrt(variance) / len(shares))


def _auc_error(auc: float, yes: int, no: int) -> float:
    """Hanley and McNeil's (1982), kept from zero as in `_mean_share`."""
    a = (auc * (yes + no) + 1) / (yes + no + 2)
    spread = (
        a * (1 - a) + (yes - 1) * (a / (2 - a) - a * a) + (no - 1) * (2 * a * a / (1 + a) - a * a)
    )
    return math.sqrt(spread / yes / no)
