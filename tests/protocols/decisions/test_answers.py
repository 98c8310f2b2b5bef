import math
import random

import pytest

from paceline.protocols.decisions import DecisionRequest
from paceline.protocols.decisions.answers import answer
from paceline.protocols.decisions.readers.labels import find_forks, probabilities


def question(kind, criteria):
    body = {"state": "x", "questions": {"q": {"type": kind, "criteria": criteria}}}
    return DecisionRequest.of(body).questions["q"]


@pytest.mark.parametrize(
    ("shares", "choice", "confidence"),
    [([0.7, 0.2, 0.1], "a", 0.55), ([1 / 3] * 3, "a", 0), ([0, 0, 1], "c", 1)],
)
def test_a_choice_is_the_likeliest_option(shares, choice, confidence):
    assert answer(question("choice", dict.fromkeys("abc")), shares) == {
        "type": "choice",
        "choice": choice,
        "probabilities": dict(zip("abc", shares, strict=True)),
        "confidence": pytest.approx(confidence),
    }


@pytest.mark.parametrize(
    ("shares", "score", "confidence"),
    [([0.1, 0.1, 0.8], 1.7, 0.55), ([0, 1, 0], 1, 1), ([0.5, 0, 0.5], 1, 0)],
)
def test_a_score_is_the_expected_level(shares, score, confidence):
    assert answer(question("score", [" low ", {"is": "fair"}, ["high"]]), shares) == {
        "type": "score",
        "score": pytest.approx(score),
        "legend": {"0": " low ", "1": {"is": "fair"}, "2": ["high"]},
        "probabilities": dict(zip("012", shares, strict=True)),
        "confidence": pytest.approx(confidence),
    }


def test_a_tie_is_settled_alike_in_any_order():
    assert answer(question("choice", dict.fromkeys("cba")), [0.4, 0.4, 0.2])["choice"] == "b"


def test_answers_are_read_only_where_they_part():
    forks = find_forks([[9, 1, 5, 2], [9, 7, 7], [9, 1, 5, 3]])
    assert [(fork.path, list(fork.onward)) for fork in forks] == [
        ([9], [1, 7]),
        ([9, 1, 5], [2, 3]),
    ]
    readouts = [map(math.log, (0.3, 0.1)), map(math.log, (0.002, 0.008))]
    assert probabilities(forks, map(list, readouts)) == pytest.approx([0.15, 0.25, 0.6])


def test_an_answer_that_begins_another_gets_what_the_other_leaves():
    (fork,) = find_forks([[1, 2], [1]])
    assert probabilities([fork], iter([[math.log(0.3)]])) == pytest.approx([0.3, 0.7])


@pytest.mark.parametrize("seed", range(20))
def test_the_probabilities_of_any_answers_add_up_to_one(seed):
    rng = random.Random(seed)
    drawn = {tuple(rng.choices((1, 2, 3), k=rng.randrange(1, 5))) for _ in range(26)}
    forks = find_forks([list(tokens) for tokens in drawn])
    readouts = ([rng.uniform(-2000, 0) for _ in fork.onward] for fork in forks)
    shares = probabilities(forks, readouts)
    assert len(forks) < len(drawn) == len(shares)
    assert sum(shares) == pytest.approx(1)
