from itertools import pairwise
from statistics import fmean, median, stdev

import pytest

from paceline.capacity.workloads.traffic import Traffic, generate
from paceline.errors import PacelineError


@pytest.mark.parametrize(("arrivals", "spread"), [("constant", 0), ("poisson", 1), ("bursty", 3)])
def test_every_kind_of_arrivals_keeps_the_rate(arrivals, spread):
    calls = generate(Traffic(rate=4, arrivals=arrivals, requests=10_000), seed=0).calls
    pauses = [later.arrival - earlier.arrival for earlier, later in pairwise(calls)]
    assert fmean(pauses) == pytest.approx(0.25, rel=0.1)
    assert stdev(pauses) / fmean(pauses) == pytest.approx(spread, rel=0.1, abs=1e-6)


def prompts(description, **others):
    traffic = Traffic(**{"rate": 1, "requests": 3000, "prompt_tokens": description, **others})
    return [call.prompt_tokens for call in generate(traffic, seed=0).calls]


def test_lengths_follow_their_distribution():
    assert set(prompts(7)) == {7}
    assert set(prompts("3-6")) == {3, 4, 5, 6}
    assert fmean(prompts("exp:100")) == pytest.approx(100, rel=0.1)
    assert median(prompts("lognormal:100:0.8")) == pytest.approx(100, rel=0.1)
    assert min(prompts("exp:1")) == 1


def test_changing_one_quantity_leaves_the_others_as_they_were():
    assert prompts("1-500") == prompts("1-500", rate=9, arrivals="bursty", output_tokens="exp:9")


def test_the_seed_decides_the_draw():
    traffic = Traffic(rate=1, requests=5)
    assert generate(traffic, 1) == generate(traffic, 1) != generate(traffic, 2)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "needs --rate or --clients"),
        ({"rate": 1, "clients": 1}, "not both"),
        ({"rate": 0}, "--rate must be a number from 0.000001"),
        ({"rate": 1, "think_time": "2s"}, "--think-time needs --clients"),
        ({"clients": 1, "prompt_tokens": "9-3"}, "--prompt-tokens must be a length such as"),
        ({"clients": 1, "output_tokens": 0}, "--output-tokens must be a length such as"),
        ({"clients": 1, "arrivals": "steady"}, "must be poisson, bursty or constant"),
    ],
)
def test_a_bad_description_is_named(given, message):
    with pytest.raises(PacelineError, match=message):
        Traffic(**given)
