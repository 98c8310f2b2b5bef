import random
from dataclasses import replace

import pytest

from paceline.errors import PacelineError
from paceline.records import Draw, Row
from paceline.scheduling import Sparsity, StepCost, Work
from paceline.scheduling.cost import TERMS

TRUE_COST = StepCost(0.001, 0.0002, 0.0008, 0.001, 1e-6, 4e-7, 0.004)
SPARSE = Sparsity(window=300, window_share=0.8, expert_share=0.9, expert_chance=0.1)


def random_work(chance):
    streams = chance.choice([1, 2, 8, 30])
    work = Work().with_decodes(streams, streams * chance.randrange(1000))
    return chance.choice([work, work.with_chunk(chance.randrange(1500), chance.randrange(1, 200))])


@pytest.mark.parametrize(
    ("term", "amount"),
    [
        ("step", 1),
        ("prefill_step", 1),
        ("prompt_token", 3),
        ("decode_token", 1),
        ("context_token", 10 + 20),
        ("attention_pair", (11 + 12 + 13) + 21),
        ("weight_read", 1),
        ("state", 2),
    ],
)
def test_what_each_term_counts(term, amount):
    chunk = Row(0, [], prompt_tokens=50, start=10, count=3, blocks=[], readout=None)
    decode = Row(1, [], prompt_tokens=5, start=20, count=1, blocks=[], readout=Draw())
    assert StepCost.parse(f"{term}=2").seconds(Work.of([chunk, decode])) == 2 * amount


def test_a_draft_token_costs_as_a_decode_does_and_more():
    row = Row(0, [], prompt_tokens=5, start=20, count=1, blocks=[], readout=Draw(), drafts=[1, 2])
    amounts = {"decode_token": 3, "draft_token": 2, "state": 3, "attention_pair": 21 + 22 + 23}
    for term, amount in (amounts | {"context_token": 20}).items():
        assert StepCost.parse(f"{term}=1").seconds(Work.of([row])) == amount


@pytest.mark.parametrize("true_seconds", [0.001, 0.01])
def test_what_a_draft_token_costs_is_learned_within_one_answer(true_seconds):
    chance = random.Random(0)
    cost = StepCost(decode_token=0.012, weight_read=0.06, draft_token=0.005)
    true = replace(cost, draft_token=true_seconds)
    for _ in range(100):
        work = Work().with_decodes(1, 0)
        for _ in range(chance.choice([0, 0, 1, 3])):
            work = work.with_draft(0)
        cost = cost.refined(work, true.seconds(work) * chance.uniform(0.9, 1.1))
    assert cost.draft_token == pytest.approx(true_seconds, abs=0.0015)


def test_sliding_layers_stop_costing_more_past_their_window():
    cost = StepCost.parse("context_token=1,window=100,window_share=0.75")
    assert [cost.seconds(Work().with_decodes(1, n)) for n in (80, 100, 500)] == [80, 100, 200]
    assert StepCost.parse(str(cost)) == cost.scaled(1) == cost


def test_the_first_tokens_hide_behind_reading_the_weights():
    cost = StepCost.parse(" weight_read = 4, decode_token=1,")
    assert [cost.seconds(Work().with_decodes(n, 0)) for n in (1, 4, 6)] == [4, 4, 6]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stepp=1", "did you mean step"),
        ("step", "terms such as"),
        ("step=1,step=2", "twice"),
        ("step=-1", "number of seconds"),
        ("step=nan", "number of seconds"),
        ("step=inf", "number of seconds"),
        ("step=5ms", "number of seconds"),
        ("step=1,window_share=2", "a share from 0 to 1"),
        ("step=0", "above zero"),
        ("", "above zero"),
    ],
)
def test_a_bad_cost_says_what_is_wrong(text, message):
    with pytest.raises(PacelineError, match=message):
        StepCost.parse(text)


def test_the_longest_chunk_fits_and_one_token_more_does_not():
    chance = random.Random(0)
    for _ in range(2000):
        cost = StepCost(*(chance.choice([0, getattr(TRUE_COST, term)]) for term in TERMS))
        cost = replace(
            cost, state=chance.choice([0, 0.001]), sparsity=chance.choice([None, SPARSE])
        )
        work, start, seconds = random_work(chance), chance.randrange(2000), chance.random() ** 3
        scored = chance.random() < 0.3
        count = cost.longest_chunk(work, start, 500, seconds, scored)
        assert count == 0 or cost.seconds(work.with_chunk(start, count, scored)) <= seconds
        assert count == 500 or cost.seconds(work.with_chunk(start, count + 1, scored)) > seconds


def test_refining_finds_the_true_cost_through_noise_and_stalls():
    chance = random.Random(0)
    cost = StepCost(0.003, 0.0002, 0.0003, 0.002, 3e-6, 1e-7, 0.002)

    def mean_error():
        works = [random_work(chance) for _ in range(200)]
        return sum(abs(cost.seconds(w) / TRUE_COST.seconds(w) - 1) for w in works) / len(works)

    assert mean_error() > 0.5
    for index in range(1500):
        work, stall = random_work(chance), 20 if index % 100 == 50 else 1
        cost = cost.refined(work, TRUE_COST.seconds(work) * chance.uniform(0.85, 1.15) * stall)
    assert mean_error() < 0.06


def test_a_matched_cost_takes_as_long_as_the_steps_did_though_the_typical_step_was_quicker():
    chance = random.Random(1)
    works = [random_work(chance) for _ in range(400)]
    slowdowns = {False: [1, 1, 1, 2], True: [1, 1, 2, 2.5]}
    samples = [
        (work, TRUE_COST.seconds(work) * slowdowns[work.prompt_tokens > 0][n % 4])
        for n, work in enumerate(works)
    ]
    cost = TRUE_COST.matched(samples)
    assert cost.step / TRUE_COST.step == pytest.approx(1.25, abs=0.1)
    for has_prompt in (False, True):
        kind = [each for each in samples if (each[0].prompt_tokens > 0) == has_prompt]
        took = sum(seconds for _, seconds in kind)
        assert sum(cost.seconds(work) for work, _ in kind) == pytest.approx(took, rel=0.001)


def test_a_machine_that_slept_through_one_step_is_not_taken_for_a_slow_one():
    work = Work().with_decodes(1, 100)
    samples = [(work, TRUE_COST.seconds(work))] * 200 + [(work, 3600)]
    assert TRUE_COST.matched(samples).seconds(work) < 1.03 * TRUE_COST.seconds(work)
    assert TRUE_COST.matched([]) == TRUE_COST
