import random
from itertools import product

import pytest

from paceline.jobs.accuracy import SEPARATE_SCORES, Score, score
from paceline.jobs.rows import JobRow, Result


def noul(probability):
    return {"type": "noul", "noul": probability}


def scored(pairs):
    found = Score()
    for line, (answer, truth) in enumerate(pairs, 1):
        found.add(answer, truth, line)
    return found


def test_a_worked_example():
    odds = [0.9, 0.8, 0.6, 0.7, 0.2, 0.5]
    found = scored(zip(map(noul, odds), [True, "Yes ", 1, "no", False, "maybe"], strict=True))
    assert found.balanced_accuracy == (3 / 3 + 1 / 2) / 2
    assert found.ranking() == pytest.approx((5 / 6, 0.75, (2 / 3 + 1) / 2))
    assert (found.unreadable, found.first_unreadable_line) == (1, 6)


@pytest.mark.parametrize("seed", range(5))
def test_it_agrees_with_the_definitions_when_odds_are_tied(seed):
    draw = random.Random(seed)
    yes, no = ([draw.randint(0, 8) / 8 for _ in range(count)] for count in (7, 19))
    ranking = scored([(noul(p), True) for p in yes] + [(noul(p), False) for p in no]).ranking()

    def accuracy(threshold):
        return (sum(p >= threshold for p in yes) / 7 + sum(p < threshold for p in no) / 19) / 2

    wins = sum((a > b) + (a == b) / 2 for a, b in product(yes, no))
    assert ranking.auc == pytest.approx(wins / 7 / 19)
    assert ranking.best_balanced_accuracy == pytest.approx(max(map(accuracy, yes + no)))
    assert ranking.best_balanced_accuracy == pytest.approx(accuracy(ranking.best_threshold))


def test_rows_that_all_say_yes_get_no_score():
    found = scored([(noul(0.9), True), (noul(0.8), True)])
    assert (found.balanced_accuracy, found.ranking()) == (None, None)


def test_options_and_levels_are_scored_by_their_likeliest():
    choice = {"type": "choice", "probabilities": {"a": 0.2, "b": 0.8}}
    assert scored([(choice, "a"), (choice, "b"), (choice, "b")]).balanced_accuracy == 0.5
    level = {"type": "score", "probabilities": {"0": 1, "1": 0}, "legend": {"0": "1", "1": "2"}}
    assert scored([(level, 1), (level, "2")]).right == {"0": 1, "1": 0}


def test_questions_named_after_their_rows_are_scored_together():
    def answered(n):
        body = {"answers": {f"q{n}": noul(n % 2)}}
        return JobRow(n, n, None, expected={f"q{n}": n % 2}), Result(n, n, None, 200, body)

    [(name, found)] = score(map(answered, range(2 * SEPARATE_SCORES))).items()
    assert (name, found.rows.total(), found.balanced_accuracy) == ("every noul question", 40, 1)
