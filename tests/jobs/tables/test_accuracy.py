import random
import statistics
from itertools import product

import pytest

from paceline.jobs.rows import JobRow, Result
from paceline.jobs.tables.accuracy import SEPARATE_SCORES, score
from paceline.jobs.tables.accuracy_report import accuracy_lines
from paceline.protocols.decisions import DecisionRequest
from paceline.protocols.decisions.answers import answer

NOUL = {"type": "noul"}
CHOICE = {"type": "choice", "criteria": dict.fromkeys(["left", "right"])}


def answered(question, shares, truth, name="q"):
    body = {"state": "x", "questions": {name: question}}
    reply = {"answers": {name: answer(DecisionRequest.of(body).questions[name], shares)}}
    return JobRow(1, 1, None, body=body, expected={name: truth}), Result(1, 1, None, 200, reply)


def scored(question, pairs):
    return score(answered(question, *pair) for pair in pairs)["q"]


def nouls(pairs):
    return scored(NOUL, (([1 - p, p], truth) for p, truth in pairs))


def report(question, pairs):
    return "\n".join(accuracy_lines({"q": scored(question, pairs)}, {}))


def test_a_worked_example():
    odds = [0.9, 0.8, 0.6, 0.7, 0.2, 0.5]
    found = nouls(zip(odds, [True, "Yes ", 1.0, "no", False, " "], strict=True))
    assert found.accuracy().value == 4 / 5
    assert found.balanced_accuracy().value == (3 / 3 + 1 / 2) / 2
    auc, threshold, best = found.ranking()
    assert (auc.value, threshold, best.value) == pytest.approx((5 / 6, 0.75, (2 / 3 + 1) / 2))


@pytest.mark.parametrize("seed", range(5))
def test_it_agrees_with_the_definitions_when_odds_are_tied(seed):
    draw = random.Random(seed)
    yes, no = ([draw.randint(0, 8) / 8 for _ in range(count)] for count in (7, 19))
    auc, threshold, best = nouls([(p, True) for p in yes] + [(p, False) for p in no]).ranking()

    def accuracy(threshold):
        return (sum(p >= threshold for p in yes) / 7 + sum(p < threshold for p in no) / 19) / 2

    wins = sum((a > b) + (a == b) / 2 for a, b in product(yes, no))
    assert auc.value == pytest.approx(wins / 7 / 19)
    assert best.value == pytest.approx(max(map(accuracy, yes + no)))
    assert best.value == pytest.approx(accuracy(threshold))


def test_an_error_is_about_how_far_its_figure_moves_between_samples():
    draw, figures = random.Random(0), []
    for _ in range(60):
        found = nouls((draw.betavariate(2 + n % 2, 3 - n % 2), n % 2) for n in range(40))
        figures.append((found.accuracy(), found.balanced_accuracy(), found.ranking().auc))
    for samples in zip(*figures, strict=True):
        values, errors = zip(*samples, strict=True)
        assert statistics.mean(errors) == pytest.approx(statistics.stdev(values), rel=0.25)


def test_rows_that_all_say_yes_get_no_balanced_score():
    found = nouls([(0.9, True), (0.8, True)])
    assert (found.balanced_accuracy(), found.ranking()) == (None, None)
    assert found.accuracy().error > 0


def test_a_number_is_a_levels_own_text_before_it_is_its_place():
    stars = {"type": "score", "criteria": ["1", "2"]}
    found = scored(stars, [([1, 0], 1), ([1, 0], "2"), ([0, 1], 2.0), ([0.5, 0.5], "1")])
    assert found.confusion == {("1", "1"): 2, ("2", "1"): 1, ("2", "2"): 1}
    assert found.distance().value == 1.5 / 4
    expected = statistics.correlation([0, 1, 1, 0], [0, 0, 1, 0.5])
    assert found.correlation().value == pytest.approx(expected)


def test_the_report_shows_what_was_taken_for_what():
    text = report(CHOICE, [([1, 0], "left"), ([1, 0], "right"), ([1, 0], "right")])
    assert "accuracy           33.3% ± 21.9" in text
    assert "\n".join(text.splitlines()[4:7]) == (
        "  true \\ answered  left  right\n"
        "  left                1      0\n"
        "  right               2      0"
    )


@pytest.mark.parametrize(
    ("left", "truths", "warned"),
    [(26, [None], True), (26, ["left", "right"], True), (26, ["left"], False), (20, [None], False)],
)
def test_one_answer_on_nearly_every_row_is_warned_of_unless_it_is_true(left, truths, warned):
    pairs = [([n < left, n >= left], truths[n % len(truths)]) for n in range(30)]
    assert ("Warning: 26 of 30 rows got the answer 'left'" in report(CHOICE, pairs)) == warned


def test_questions_named_after_their_rows_are_scored_together():
    rows = (answered(NOUL, [1 - n % 2, n % 2], n % 2, f"q{n}") for n in range(2 * SEPARATE_SCORES))
    [(name, found)] = score(rows).items()
    assert (name, found.rows.total(), found.accuracy().value) == ("every noul question", 40, 1)
