"""Native code refuses whatever would make it touch memory that is not its own."""

from dataclasses import replace

import pytest

from paceline.errors import PacelineError
from paceline.models import load_model
from paceline.records import Draw, Row, Step
from paceline.runners.cpu.runner import CpuRunner
from tests.models.shapes import with_blocks, with_description
from tests.models.tiny_families import FAMILIES, SIZES

GOOD = Row(0, list(range(20)), 20, 0, 20, [0, 1], Draw(logprobs=1))


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_model(tiny_model())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks": [0]}, "too few blocks"),
        ({"blocks": [0, 4]}, "outside the cache"),
        ({"blocks": [-1, 1]}, "outside the cache"),
        ({"start": -1}, "past its tokens"),
        ({"count": 21}, "past its tokens"),
        ({"count": 0, "readout": None}, "at least one token"),
        ({"tokens": [320] * 20}, "outside the vocabulary"),
        ({"tokens": [2**40] * 20}, "a token has the wrong type or is out of range"),
        ({"readout": Draw(logit_bias={-1: 1.0})}, "outside the vocabulary"),
        ({"readout": Draw(labels=(320,))}, "outside the vocabulary"),
        ({"readout": Draw(top_k=2**40)}, "top_k"),
        ({"readout": Draw(temperature=float("nan"))}, "temperature"),
        ({"allowed": b"\xff"}, "a bit for every token"),
    ],
)
def test_a_bad_row_is_refused_and_harms_nothing(model, change, message):
    runner = CpuRunner(model, "int8", 64, threads=2)
    before = runner.run(Step([GOOD]))
    with pytest.raises(ValueError, match=message):
        runner.run(Step([replace(GOOD, **change)]))
    assert runner.run(Step([GOOD])) == before


def test_a_copy_must_stay_in_the_cache(model):
    with pytest.raises(ValueError, match="a copy names a block outside"):
        CpuRunner(model, "int8", 64, threads=1).run(Step([], copies=[(0, 4)]))


def test_weights_must_fit_the_description(model):
    wider = with_blocks(model, "mixer", heads=8)
    with pytest.raises(ValueError, match="does not have the shape"):
        CpuRunner(wider, "int8", 64, threads=1)
    shorter = with_description(model, vocab_size=319)
    with pytest.raises(ValueError, match="the embedding does not have the shape"):
        CpuRunner(shorter, "int8", 64, threads=1)


@pytest.mark.parametrize("count", [0, 8])
def test_a_token_must_take_experts_that_exist(tiny_model, count):
    model = load_model(tiny_model(**SIZES, **FAMILIES["granitemoe"]))
    with pytest.raises(ValueError, match="from one to all of the experts"):
        CpuRunner(with_blocks(model, "feed_forward", experts_per_token=count), "int8", 64, 1)


def test_an_impossible_cache_or_instruction_set_is_named(model, monkeypatch):
    with pytest.raises(PacelineError, match="--kv-cache-tokens"):
        CpuRunner(model, "int8", 2**50, threads=1)
    monkeypatch.setenv("PACELINE_INSTRUCTION_SET", "mmx")
    with pytest.raises(PacelineError, match=r"'mmx', but this CPU has only .*portable"):
        CpuRunner(model, "int8", 64, threads=1)
